"""Exported files, in the baseline runtimes."""

import json

import numpy as np
import onnx
import pytest

import webnn_native as webnn

from ..helpers import assert_same, build, noise
from .baselines import baseline, require_format


@pytest.fixture(params=[".onnx", ".tflite", ".aimodel"])
def path(request, tmp_path):
    require_format(request.param)
    (tmp_path / "模型").mkdir()
    return tmp_path / "模型" / f"modèle{request.param}"


def test_the_baseline_runtime_gives_the_same_answers_by_the_same_names(context, path):
    b = webnn.MLGraphBuilder(context)
    image, ids = b.input("image:0", [1, 3, 8, 8]), b.input("ids", [2], "int64")
    features = b.gelu(b.conv2d(image, b.constant(noise(6, 3, 3, 3)), padding=[1, 1, 1, 1]))
    rows = b.layer_normalization(b.gather(b.constant(noise(9, 40)), ids))
    graph = b.build({"z/features": features, "rows": rows, "again": rows, "best": b.arg_max(rows, 1)})
    feeds = {"image:0": noise(1, 3, 8, 8), "ids": np.array([8, -2])}
    graph.export(path)
    found, expected = baseline(path, feeds), context.compute(graph, feeds)
    assert found.keys() == expected.keys()
    for name, array in expected.items():
        np.testing.assert_allclose(found[name], array, atol=2e-5, strict=True)


def test_an_output_named_as_an_input_is_recorded(tmp_path):
    b = webnn.MLGraphBuilder(webnn.create_context(backend="reference"))
    b.build({"state": b.input("state", [2]) + 1}).export(tmp_path / "m.onnx")
    metadata = {entry.key: json.loads(entry.value) for entry in onnx.load(tmp_path / "m.onnx").metadata_props}
    name = metadata["webnn_native.renamed_outputs"]["state"]
    assert_same(baseline(tmp_path / "m.onnx", {"state": np.zeros(2, np.float32)})[name], [1, 1])


def test_a_failed_export_keeps_the_old_file(path, monkeypatch):
    graph, _ = build(webnn.create_context(backend="reference"), lambda b, x: x + noise(64), noise(64))
    path.write_text("old")

    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("webnn_native.formats.onnx.file.write_model", full)
    if path.suffix == ".aimodel":
        monkeypatch.setattr("webnn_native.formats.coreai.asset._module", full)
    if path.suffix == ".tflite":
        monkeypatch.setattr("webnn_native.formats.tflite.flatbuffer._write_weights", full)
    with pytest.raises(webnn.OperationError, match="No space"):
        graph.export(path)
    assert [file.read_text() for file in path.parent.iterdir()] == ["old"]


def test_one_path_takes_models_with_and_without_weights_in_turn(tmp_path):
    for size, files in ((64, ["m.onnx", "m.onnx.data"]), (2, ["m.onnx"]), (80, ["m.onnx", "m.onnx.data"])) * 2:
        graph, feeds = build(webnn.create_context(backend="reference"), lambda b, x: x + noise(*x.shape), noise(size))
        graph.export(tmp_path / "m.onnx")
        assert sorted(file.name for file in tmp_path.iterdir()) == files
        assert_same(baseline(tmp_path / "m.onnx", feeds)["y"], 2 * noise(size))


def _steps(b, rank):
    return b.constant(np.full((1,) * rank, 1 / 16, np.float32)), b.constant(np.full((1,) * rank, 3, np.int8))


def _channels_last_convolution(b, x):
    kernel = b.dequantize_linear(b.constant((noise(2, 1, 1, 3) * 9).astype(np.int8)), *_steps(b, 4))
    y = b.conv2d(b.dequantize_linear(x, *_steps(b, 4)), kernel, input_layout="nhwc", filter_layout="ohwi")
    return b.quantize_linear(y, *_steps(b, 4))


@pytest.mark.parametrize(
    "write",
    [
        _channels_last_convolution,
        lambda b, x: -b.reshape(b.dequantize_linear(x, *_steps(b, 4)), [48]),
        lambda b, x: b.quantize_linear(b.transpose(b.cast(x, "float32") / 4), *_steps(b, 4)),
    ],
)
def test_onnx_runtime_loads_int8_that_is_moved(tmp_path, write):
    context = webnn.create_context(backend="reference")
    graph, feeds = build(context, write, np.arange(-120, 120, 5, dtype=np.int8).reshape(1, 4, 4, 3))
    graph.export(tmp_path / "m.onnx")
    np.testing.assert_array_equal(
        baseline(tmp_path / "m.onnx", feeds)["y"], context.compute(graph, feeds)["y"], strict=True
    )


def test_bad_paths(tmp_path):
    graph, _ = build(webnn.create_context(backend="reference"), lambda b, x: -x, noise(2))
    with pytest.raises(TypeError, match=r"\.onnx, \.tflite or \.mlpackage"):
        graph.export(tmp_path / "m.pt")
    with pytest.raises(webnn.OperationError, match="cannot write"):
        graph.export(tmp_path / "missing" / "m.onnx")
