"""Random models go through `optimize`, `skip_padding`, `save` and `load`, and are judged on unseen inputs."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto

import webnn_native as webnn

from ..helpers import needs
from .models import Sketch, run_in_baseline
from .test_optimize import error_of, speeds  # noqa: F401


def random_encoder(random):
    s, width = Sketch(), int(random.choice([32, 64]))
    s.random = random
    keep = s("Cast", "attention_mask", to=TensorProto.FLOAT)
    mask = s("Unsqueeze", s("Mul", s("Sub", keep, 1.0), 1e9), [1])
    x = s("Gather", s.weights(1024, width, depth=1), "input_ids")
    for kind in random.choice(["attention", "gate", "layers"], 3):
        loud = np.where(random.random(width) < 0.04, 8.0, 1.0)
        normal = s("LayerNormalization", x, loud, *[loud / 3] * random.integers(2))
        if kind == "attention":
            query, key, value = (s.linear(normal, width, width) for _ in range(3))
            scores = s("Mul", s("MatMul", query, s("Transpose", key, perm=[0, 2, 1])), 0.02)
            inner = s("MatMul", s("Softmax", s("Add", scores, mask)), value)
        elif kind == "gate":
            inner = s("Mul", s("Sigmoid", s.linear(normal, width, width)), s("MatMul", normal, s.weights(width, width)))
        else:
            inner = s(str(random.choice(["Relu", "Gelu", "Tanh"])), s.linear(normal, width, width))
        x = s("Add", x, s.linear(inner, width, width))
    s("Identity", x, name="y")
    tokens = (TensorProto.INT64, ["batch", "length"])

    def example():
        visible = np.arange(20) < np.r_[20, random.integers(2, 12, 3)][:, None]
        return {"input_ids": random.integers(1, 1024, visible.shape) * visible, "attention_mask": 1 * visible}

    return s.model({"input_ids": tokens, "attention_mask": tokens}, {"y": ["batch", "length", width]}), example


def random_convolutions(random):
    s, rank = Sketch(), int(random.integers(1, 3))
    s.random, window = random, {"pads": [1] * 2 * rank}
    x = s("Relu", s.conv("x", 16, 8, *[3] * rank, **window))
    for kind in random.choice(["shortcut", "depthwise", "norm", "pool"], 3):
        if kind == "shortcut":
            x = s("Add", x, s.conv(s("Relu", s.conv(x, 16, 16, *[3] * rank, **window)), 16, 16, *[1] * rank))
        elif kind == "depthwise":
            x = s("LeakyRelu", s.conv(x, 16, 16 // (groups := int(random.choice([2, 16]))), *[1] * rank, group=groups))
        elif kind == "norm":
            statistics = np.geomspace(0.2, 5, 16), s.weights(16, depth=9), s.weights(16, depth=9), np.ones(16)
            x = s("Relu", s("BatchNormalization", s("Conv", x, s.weights(16, 16, *[1] * rank)), *statistics))
        else:
            x = s("MaxPool", x, kernel_shape=[3] * rank, **window)
    s("Transpose", s.conv(x, 8, 16, *[1] * rank), perm=[0, *range(2, rank + 2), 1], name="y")
    sides = [12] * rank
    model = s.model({"x": ["batch", 8, *sides]}, {"y": ["batch", *sides, 8]})
    return model, lambda: {"x": random.standard_normal((2, 8, *sides), np.float32)}


WITH_LONG_TAILS, WITH_FLOATS_BETWEEN_INTEGERS = (1063, 1171, 1179), (5103, 5187)


@pytest.mark.parametrize("seed", [*range(12), *WITH_LONG_TAILS, *WITH_FLOATS_BETWEEN_INTEGERS])
def test_the_verdict_holds_on_unseen_inputs_and_after_saving(seed, tmp_path):
    random, is_encoder = np.random.default_rng(seed), seed % 2 == 0
    written, example = (random_encoder if is_encoder else random_convolutions)(random)
    onnx.save(written, original := tmp_path / "model.onnx")
    backend = "tflite" if seed < 8 or seed in WITH_FLOATS_BETWEEN_INTEGERS else "onnxruntime"
    max_error = random.choice([0.02, 0.05, 0.1])
    is_dynamic = seed % 4 < 2 and (is_encoder or backend == "tflite")  # ONNX Runtime has no such convolution.
    precision = "int8" if is_dynamic else "int4" if is_encoder else "int8-static"
    context = needs(backend, skip_padding=is_encoder)
    options = {"precisions": [precision], "backends": [backend], "max_error": max_error * (1 + (precision == "int4"))}
    fast = webnn.optimize(webnn.load(original, context), [example() for _ in range(12)], **options)
    fast.save(saved := tmp_path / "fast.onnx")
    onnx.checker.check_model(saved, full_check=True)
    loaded, unseen = webnn.load(saved, context), [example() for _ in range(6 if is_encoder else 40)]

    def error(run, other):
        return error_of(
            [{"y": f(x)["y"][x["attention_mask"] == 1] if is_encoder else f(x)["y"]} for f in (run, other)]
            for x in unseen
        )

    def exact(inputs):
        return run_in_baseline(original, inputs)

    assert fast.optimization._precisions and loaded.optimization.error == fast.optimization.error
    assert error(fast.run, exact) <= 1.1 * options["max_error"]
    assert error(lambda inputs: run_in_baseline(saved, inputs), exact) <= 1.1 * options["max_error"]
    assert error(loaded.run, fast.run) < 1e-5
