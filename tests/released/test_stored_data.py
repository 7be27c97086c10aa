"""What release 0.1 stored still opens, and saved results keep its keys."""

import json
import pickle
from pathlib import Path

import numpy as np
import onnx
import pytest
import xxhash

import webnn_native as webnn
from webnn_native.cli import main

from ..helpers import needs, save_small_model
from ..importers.onnx.models import save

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
    assert saved["format_version"] >= 1 and set(released.split()) <= keys(saved)


@pytest.mark.parametrize(
    "path", sorted(HERE.glob("results-*/*.json")), ids=lambda path: f"{path.parent.name}-{path.stem}"
)
def test_a_released_result_opens_in_compare_and_report(path, tmp_path, capsys):
    assert main(["report", str(path), "--output", str(tmp_path / "page.md")]) == 0
    page = (tmp_path / "page.md").read_text()
    assert "AMD EPYC" in page and ("onnxruntime" in page or path.stem == "optimize")
    is_compared = path.stem in ("bench", "parity", "parity-suite")
    assert main(["compare", str(path), str(path)]) == (0 if is_compared else 2)
    assert ("onnxruntime" in capsys.readouterr().out) == is_compared


def test_a_released_cache_is_listed_and_cleared(tmp_path, capsys):
    (entry := tmp_path / "webnn-native-1" / f"tflite-{'0' * 32}").mkdir(parents=True)
    (entry / "model.tflite").write_bytes(b"model")
    files = {"model.tflite": xxhash.xxh3_128_hexdigest(b"model")}
    (entry / "manifest.json").write_text(json.dumps({"format_version": 1, "files": files}))
    assert main(["cache", "--cache-dir", str(tmp_path)]) == 0 and "tflite" in capsys.readouterr().out
    assert main(["cache", "clear", "--cache-dir", str(tmp_path)]) == 0 and not entry.exists()


def test_a_model_that_was_saved_without_its_report_keeps_its_kernels(tmp_path):
    steps = np.arange(32 * 32).reshape(32, 32).astype(np.int8) // 2
    text = "g (float[4, 32] x) => (float[4, 32] y) { w = DequantizeLinear(steps, scales, zeros) y = MatMul(x, w) }"
    written = onnx.load(save(tmp_path, text, steps=steps, scales=np.ones(32, "f"), zeros=np.zeros(32, np.int8)))
    record = {"format_version": 1, "precisions": {"y": "int8"}, "backend": "tflite", "processor": "another"}
    onnx.helper.set_model_props(written, {"webnn_native.optimization": json.dumps(record)})
    model = webnn.load(written, needs("tflite"))
    np.testing.assert_allclose(model.run({"x": np.eye(4, 32)})["y"], steps[:4], atol=1e-3)
    assert model.placement[-1].data_type == "int8" and model.optimization is None


def test_a_released_pickle_opens(tmp_path):
    save_small_model(tmp_path / "m.onnx")
    arguments = pickle.dumps(("token", str(tmp_path / "m.onnx"), {"batch": 1}, None, {"backend": "reference"}), 0)
    model = pickle.loads(b"cwebnn_native.model\n_unpickle\n" + arguments[:-1] + b"R.")
    assert isinstance(model, webnn.Model) and model.run({"x": [[1, 2, 3, 4]]})["y"].shape == (1, 40)
