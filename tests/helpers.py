"""Small graphs and models, for tests that state their own right answer."""

import importlib.util
import subprocess
import sys
import textwrap
from dataclasses import replace

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import webnn_native as webnn
from webnn_native.compile.pipeline import lower


def build(context, function, *arrays):
    """`function(builder, *operands)` with every array as an input, so that nothing is folded."""
    builder = webnn.MLGraphBuilder(context)
    feeds = {f"x{index}": np.asarray(array) for index, array in enumerate(arrays)}
    result = function(builder, *(builder.input(name, array.shape, array.dtype) for name, array in feeds.items()))
    return builder.build({"y": result}), feeds


def run(context, function, *arrays):
    return context.compute(*build(context, function, *arrays))["y"]


def assert_same(actual, expected, data_type=None):
    np.testing.assert_array_equal(actual, np.array(expected, data_type or actual.dtype), strict=True)


def floats(values):
    return np.array(values, np.float32)


def noise(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def lowered_ops(graph):
    """The operators that the graph's first backend is handed."""
    backend = graph._context._candidates.first
    return [node.op for node in lower(graph._live().source.graph, backend.target, backend.precision).graph.nodes]


def assert_as_reference(context, function, *arrays, atol=2e-5):
    """Returns the graph, for a look at what became of it."""
    graph, feeds = build(context, function, *arrays)
    expected = run(webnn.create_context(backend="reference"), function, *arrays)
    np.testing.assert_allclose(context.compute(graph, feeds)["y"], expected, 1e-4, atol, strict=True)
    return graph


RUNTIME_MODULES = {"coreai": "coreai", "onnxruntime": "onnxruntime", "openvino": "openvino", "tflite": "ai_edge_litert"}


def require_installed(backend):
    """Skips the test if the backend's runtime is absent. One that is there and does not work fails it."""
    if (module := RUNTIME_MODULES.get(backend)) and importlib.util.find_spec(module) is None:
        pytest.skip(f"{module} is not installed")


def needs(backend, **options):
    """A context on the CPU."""
    require_installed(backend)
    return webnn.create_context(backend=backend, device="cpu", **{"threads": 2, **options})


def change_kernels(backend, change):
    """Gives one backend `change(kernels)` for its table."""
    backend.target = replace(backend.target, kernels=change(backend.target.kernels))


def in_new_process(code, *arguments, **options):
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def save_small_model(path):
    """`y = relu(x @ w)`, from `["batch", 4]` to `["batch", 40]`. Returns `w`."""
    nodes = [helper.make_node("MatMul", ["x", "w"], ["h"], "product"), helper.make_node("Relu", ["h"], ["y"], "relu")]
    save_model(path, nodes, {"x": ["batch", 4]}, {"y": ["batch", 40]}, {"w": noise(4, 40)})
    return noise(4, 40)


def save_model(path, nodes, inputs, outputs, constants=(), opset=21):
    """`inputs` and `outputs` map names to float32 shapes."""

    def described(shapes):
        return [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape) for name, shape in shapes.items()]

    initializers = [numpy_helper.from_array(array, name) for name, array in dict(constants).items()]
    graph = helper.make_graph(nodes, "test", described(inputs), described(outputs), initializers)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10), path)
    return path


def save_sentence_encoder(path):
    """A stand-in for MiniLM, with its inputs and its output."""
    text = """<ir_version: 10, opset_import: ["": 21]>
        g (int64[batch, length] input_ids, int64[batch, length] attention_mask, int64[batch, length] token_type_ids)
        => (float[batch, length, 32] last_hidden_state) {
            rows = Gather(table, input_ids) last_hidden_state = MatMul(rows, w)
        }"""
    model = onnx.parser.parse_model(text)
    weights = {"table": noise(8000, 16), "w": noise(16, 32)}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in weights.items())
    onnx.save(model, path)
    return path
