"""`precision="float16"` on TFLite's CPU, which is float16 only where the processor has it. `.ci/arm` emulates one."""

import numpy as np
import pytest

import webnn_native as webnn
from webnn_native.machine import has_float16_arithmetic

from ..helpers import needs, noise


def dense(b, x):
    return b.gelu(x @ noise(64, 32) + noise(32))


def convolved(b, x):
    image = b.reshape(x, [x.shape[0], 4, 4, 4])
    return b.relu(b.conv2d(image, b.constant(noise(8, 4, 3, 3)), padding=[1, 1, 1, 1]))


def masked(b, x):
    return b.softmax(x + (1 - b.clamp(x * 1000, min_value=0, max_value=1)) * np.finfo(np.float32).min, 1)


def normalized(b, x):
    """Rows that start below 0 become constant, so they need the epsilon."""
    return b.layer_normalization(x * b.relu(b.sign(b.slice(x, [0, 0], [x.shape[0], 1]))), axes=[1], epsilon=1e-12)


def roots_and_logarithms(b, x):
    return b.sqrt(b.abs(x)) + b.log(b.exp(x) + 1)


@pytest.mark.parametrize("batch", [3, "batch"])
@pytest.mark.parametrize("layer", [dense, convolved, masked, normalized, roots_and_logarithms])
def test_the_answer_is_as_exact_as_the_placement_says(layer, batch):
    def run(context):
        b = webnn.MLGraphBuilder(context)
        graph = b.build({"y": layer(b, b.input("x", [batch, 64]))})
        return context.compute(graph, {"x": noise(3, 64)})["y"], graph.placement[-1].data_type

    (found, data_type), (exact, _) = run(needs("tflite", precision="float16")), run(needs("reference"))
    error = np.linalg.norm(found - exact) / np.linalg.norm(exact)
    assert data_type == ("float16" if has_float16_arithmetic() else "float32")
    assert 1e-5 < error < 0.01 if data_type == "float16" else error < 1e-5
