"""Small graphs and models, for tests that state their own right answer."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

import webnn_native as webnn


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


def save_model(path, nodes, inputs, outputs, constants=(), opset=21):
    """`inputs` and `outputs` map names to float32 shapes."""

    def described(shapes):
        return [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape) for name, shape in shapes.items()]

    initializers = [numpy_helper.from_array(array, name) for name, array in dict(constants).items()]
    graph = helper.make_graph(nodes, "test", described(inputs), described(outputs), initializers)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10), path)
    return path
