"""What release 0.1 stored still opens, and saved results keep its keys."""

import json
import pickle
from pathlib import Path

import pytest
import xxhash

import webnn_native as webnn
from webnn_native.cli import main

from ..helpers import save_small_model

HERE = Path(__file__).parent


def keys(value, prefix=""):
    if isinstance(value, list):
        return {key for item in value for key in keys(item, prefix)}
    items = value.items() if isinstance(value, dict) else ()
    return {key for name, item in items for key in {prefix + name} | keys(item, f"{prefix}{name}.")}


@pytest.mark.parametrize(
    ("command", "released"), json.loads((HERE / "result_keys.json").read_text()).items(), ids=range(4)
)
def test_saved_results_keep_their_keys(tmp_path, monkeypatch, command, released):
    monkeypatch.chdir(tmp_path)
    save_small_model("m.onnx")
    assert main([*command.split(), "--json", "saved.json"]) == 0
    saved = json.loads(Path("saved.json").read_text())
    assert saved["format_version"] == 1 and set(released.split()) <= keys(saved)


def test_a_released_cache_is_listed_and_cleared(tmp_path, capsys):
    (entry := tmp_path / "webnn-native-1" / f"tflite-{'0' * 32}").mkdir(parents=True)
    (entry / "model.tflite").write_bytes(b"model")
    files = {"model.tflite": xxhash.xxh3_128_hexdigest(b"model")}
    (entry / "manifest.json").write_text(json.dumps({"format_version": 1, "files": files}))
    assert main(["cache", "--cache-dir", str(tmp_path)]) == 0 and "tflite" in capsys.readouterr().out
    assert main(["cache", "clear", "--cache-dir", str(tmp_path)]) == 0 and not entry.exists()


def test_a_released_pickle_opens(tmp_path):
    save_small_model(tmp_path / "m.onnx")
    arguments = pickle.dumps(("token", str(tmp_path / "m.onnx"), {"batch": 1}, None, {"backend": "reference"}), 0)
    model = pickle.loads(b"cwebnn_native.model\n_unpickle\n" + arguments[:-1] + b"R.")
    assert isinstance(model, webnn.Model) and model.run({"x": [[1, 2, 3, 4]]})["y"].shape == (1, 40)
