"""Small ONNX files made on the spot, and their answers on ONNX Runtime."""

import os

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import webnn_native as webnn

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


def floats(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def integers(low, high, *shape, dtype=np.int64):
    return np.random.default_rng(shape).integers(low, high, shape).astype(dtype)


def parse(text, opset=21, **weights):
    """A model from ONNX's text syntax, less its header."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1, "local": 1]>'
    model = onnx.parser.parse_model(f"{header}\n{text}")
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(a), name) for name, a in weights.items())
    return model


def save(folder, text, opset=21, **weights):
    onnx.save(parse(text, opset, **weights), folder / "model.onnx")
    return folder / "model.onnx"


def one_node(folder, op, inputs, fed=(0,), outputs=1, opset=21, attributes=None, **more):
    """The path and the feeds of a model of one node. Inputs that are not `fed` are weights, and None is left out."""
    domain, _, op_type = op.rpartition(".")
    arrays = {f"in{index}": np.asarray(array) for index, array in enumerate(inputs) if array is not None}
    feeds = {name: array for name, array in arrays.items() if int(name[2:]) in fed}
    names = [f"out{index}" for index in range(outputs)] if isinstance(outputs, int) else outputs
    given = ["" if array is None else f"in{index}" for index, array in enumerate(inputs)]
    graph = helper.make_graph(
        [helper.make_node(op_type, given, names, name="the node", domain=domain, **attributes or {}, **more)],
        "test",
        [helper.make_tensor_value_info(k, helper.np_dtype_to_tensor_dtype(a.dtype), a.shape) for k, a in feeds.items()],
        [onnx.ValueInfoProto(name=name) for name in names if name],
        [numpy_helper.from_array(array, name) for name, array in arrays.items() if name not in feeds],
    )
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), folder / "model.onnx")
    return folder / "model.onnx", feeds


def baseline(path, feeds):
    runtime = pytest.importorskip("onnxruntime")
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = runtime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return dict(zip([output.name for output in session.get_outputs()], session.run(None, feeds)))


def assert_same(found, expected, atol=2e-5):
    assert list(found) == list(expected)
    for name, array in expected.items():
        assert (found[name].dtype, found[name].shape) == (array.dtype, array.shape), name
        np.testing.assert_allclose(found[name].astype(float), array.astype(float), 1e-4, atol, err_msg=name)


def assert_matches_baseline(context, path, *feeds, atol=2e-5):
    model = webnn.load_onnx(path, context)
    for given in feeds:
        assert_same(model.run(given), baseline(path, given), atol)
    return model


def is_built_for_each_shape(model):
    return any("built for each shape" in record.reason for record in model.placement)
