"""`Model.save` on models as they were loaded."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto

import webnn_native as webnn
from webnn_native.importers.onnx import editable

from ..helpers import needs, noise
from ..optimizer.models import Sketch, run_in_baseline


def masked_product():
    s = Sketch()
    s("Greater", s("Where", "keep", s.linear("x", 32, 16, "product"), 0.0, name="y"), 0.0, name="positive")
    flags = (TensorProto.BOOL, ["rows", 16])
    return s.model({"x": ["rows", 32], "keep": flags}, {"y": ["rows", 16], "positive": flags})


INPUTS = {"x": noise(3, 32), "keep": noise(3, 16) > 0}


def check_same(path, model, inputs):
    onnx.checker.check_model(path)
    again, expected = webnn.load(path, needs("reference")), model.run(inputs)
    assert (again.inputs, again.outputs, again.metadata) == (model.inputs, model.outputs, model.metadata)
    for name, found in run_in_baseline(path, inputs).items():
        np.testing.assert_allclose(found, expected[name], atol=1e-5, strict=True)


@pytest.mark.parametrize("options", [{}, {"dims": {"rows": 3}}, {"outputs": ["product"]}])
def test_a_saved_model_has_the_same_interface(options, tmp_path):
    model = webnn.load(masked_product(), needs("reference"), **options)
    model.save(tmp_path / "saved.onnx")
    check_same(tmp_path / "saved.onnx", model, {name: INPUTS[name] for name in model.inputs})
    assert [path.name for path in tmp_path.iterdir()] == ["saved.onnx"]


def test_weights_past_the_limit_go_beside_the_file(tmp_path, monkeypatch):
    monkeypatch.setattr(editable, "MAX_INLINE_BYTES", 100)
    model = webnn.load(masked_product(), needs("reference"))
    model.save(tmp_path / "saved.onnx")
    check_same(tmp_path / "saved.onnx", model, INPUTS)
    assert (tmp_path / "saved.onnx.data").stat().st_size == 32 * 16 * 4


def test_a_tflite_model_is_saved_as_onnx(tmp_path):
    context = needs("tflite")
    webnn.load(masked_product(), context, dims={"rows": 3}, outputs=["product"]).build().export(tmp_path / "m.tflite")
    model = webnn.load(tmp_path / "m.tflite", context)
    model.save(tmp_path / "saved.onnx")
    check_same(tmp_path / "saved.onnx", model, {"x": INPUTS["x"]})


def test_a_model_is_not_saved_over_its_own_file_or_as_another_format(tmp_path):
    onnx.save(masked_product(), path := tmp_path / "model.onnx")
    model = webnn.load(path, needs("reference"))
    with pytest.raises(webnn.OperationError, match="is read as an input"):
        model.save(path)
    with pytest.raises(TypeError, match=r"must end in \.onnx"):
        model.save(tmp_path / "model.tflite")
