import numpy as np
import pytest

from webnn_native.cli import main

from ..helpers import noise, save_small_model


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs in a folder that has `m.onnx` and `in.npz`, and returns the exit status and what was printed."""
    (folder := tmp_path / "dossier à 模型").mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setattr("platformdirs.user_cache_path", lambda *_, **__: folder / "cache")
    save_small_model(folder / "m.onnx")
    np.savez("in.npz", x=noise(3, 4).astype(np.float64))

    def run(line):
        try:
            status = main(line.split())
        except SystemExit as exit:
            status = exit.code
        return status, "".join(capsys.readouterr())

    return run
