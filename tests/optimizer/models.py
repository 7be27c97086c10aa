"""Small models with the traits that make quantisation hard, and examples for them."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

WIDTH = 64


class Sketch:
    def __init__(self):
        self.nodes, self.initializers, self.random = [], [], np.random.default_rng(0)

    def constant(self, array):
        array = np.asarray(array)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        self.initializers.append(numpy_helper.from_array(array, f"c{len(self.initializers)}"))
        return self.initializers[-1].name

    def weights(self, *shape, depth=None):
        return self.random.standard_normal(shape) / np.sqrt(depth or np.prod(shape[1:]))

    def __call__(self, op, *inputs, name=None, **attributes):
        name = name or f"{op}{len(self.nodes)}"
        inputs = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        self.nodes.append(helper.make_node(op, inputs, [name], name, **attributes))
        return name

    def linear(self, x, depth, columns, name=None):
        product = self("MatMul", x, self.weights(depth, columns, depth=depth), name=name)
        return self("Add", product, self.weights(columns, depth=100))

    def conv(self, x, *shape, **attributes):
        return self("Conv", x, self.weights(*shape), self.weights(shape[0], depth=100), **attributes)

    def model(self, inputs, outputs, opset=20):
        """Each input and output is a shape, or a type and a shape."""

        def described(values):
            typed = {name: v if isinstance(v, tuple) else (TensorProto.FLOAT, v) for name, v in values.items()}
            return [helper.make_tensor_value_info(name, *v) for name, v in typed.items()]

        graph = helper.make_graph(self.nodes, "sketch", described(inputs), described(outputs), self.initializers)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=9)
        helper.set_model_props(model, {"license": "MIT"})
        onnx.checker.check_model(model)
        return model


def encoder(opset=20):
    """Embeddings and two layers. One channel of the normalised values is an outlier, and so is one of `"fragile"`."""
    s, loud = Sketch(), np.r_[60.0, np.ones(WIDTH - 1)]
    x = s("Gather", s.weights(1024, WIDTH, depth=1), "ids", name="table")
    normal = s("LayerNormalization", x, loud, loud / 2) if opset >= 17 else s("Add", s("Mul", x, loud), loud / 2)
    wide = s("Relu", s("MatMul", normal, s.weights(WIDTH, 128, depth=WIDTH) / loud[:, None], name="first"))
    x = s("Add", x, s.linear(wide, 128, WIDTH, "second"))
    fragile = s("MatMul", s("Abs", s("Mul", x, loud)), s.weights(WIDTH, WIDTH) / loud[:, None], name="fragile")
    s("Add", s.linear(s("Tanh", x), WIDTH, WIDTH, "third"), fragile, name="y")
    return s.model({"ids": (TensorProto.INT64, ["batch", "length"])}, {"y": ["batch", "length", WIDTH]}, opset)


def sentences(seed, count=8):
    random = np.random.default_rng(seed)
    return [{"ids": random.integers(0, 1024, (1, 24))} for _ in range(count)]


def picture_classifier():
    """The operators of mobile networks."""
    s = Sketch()
    x = s("MaxPool", s("Relu", s.conv("x", 16, 3, 3, 3, pads=[1] * 4)), kernel_shape=[2, 2], strides=[2, 2])
    y = s("Clip", s.conv(x, 16, 1, 3, 3, group=16, pads=[1] * 4), 0.0, 6.0)
    statistics = [1 + s.weights(16, depth=100), s.weights(16, depth=100), s.weights(16, depth=100), np.full(16, 0.9)]
    y = s("BatchNormalization", s("Conv", y, s.weights(16, 16, 1, 1)), *statistics)
    y = s("Mul", y, s("Sigmoid", s.conv(s("GlobalAveragePool", y), 16, 16, 1, 1)))
    gated = s("HardSwish", s("Mul", y, s("HardSigmoid", s("LeakyRelu", s("Tanh", y), alpha=0.1))))
    x = s("Concat", s("Relu", s("Add", x, y)), gated, s("Relu", s.conv(x, 8, 16, 1, 1)), axis=1)
    x = s("AveragePool", s("Pad", x, [0, 0, 1, 1, 0, 0, 1, 1]), kernel_shape=[2, 2], strides=[2, 2])
    x = s("Relu", s("Gemm", s("Flatten", x), s.weights(32, 1000), s.weights(32, depth=100), transB=1))
    s("Softmax", s.linear(x, 32, 10), name="y")
    return s.model({"x": [1, 3, 16, 16]}, {"y": [1, 10]})


def sound_encoder(opset=20):
    s = Sketch()
    x = s("Relu", s.conv("x", 16, 8, 3, pads=[1, 1]))
    s("Identity", s.linear(s("Transpose", s.conv(x, 32, 16, 3, strides=[2]), perm=[0, 2, 1]), 32, 16), name="y")
    return s.model({"x": [1, 8, 33]}, {"y": [1, 16, 16]}, opset)


def noise_for(model, seed, count=8):
    random = np.random.default_rng(seed)
    (name, found), *_ = model.inputs.items()
    return [{name: random.standard_normal(found.shape, np.float32)} for _ in range(count)]


def run_in_baseline(path, inputs):
    session = pytest.importorskip("onnxruntime").InferenceSession(path, providers=["CPUExecutionProvider"])
    return dict(zip((output.name for output in session.get_outputs()), session.run(None, inputs)))
