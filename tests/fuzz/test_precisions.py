"""Random networks at each precision stay near the exact answer, and give the same through tensors."""

import random

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import webnn_native as webnn

from ..helpers import needs, noise

# Of the output's norm. A layer of random weights is off by about 0.003, 0.01 and 0.1.
ALLOWED = {"float16": 0.01, "bfloat16": 0.03, "int8": 0.06, "int4": 0.35}


def product(b, x, choose):
    depth, columns = x.shape[-1], choose([8, 17, 32, 96])
    form = choose(["plain", "transposed", "gemm"])
    if form == "gemm" and len(x.shape) == 2:
        return b.gemm(x, b.constant(noise(columns, depth)), c=b.constant(noise(columns)), b_transpose=True)
    return x @ (b.transpose(b.constant(noise(columns, depth))) if form == "transposed" else noise(depth, columns))


def convolution(b, x, choose):
    channels, size = x.shape[-1], choose([1, 3])
    groups = choose([1, 1, 2]) if channels % 2 == 0 else 1
    filter, options = b.constant(noise(16, size, size, channels // groups)), {"padding": [size // 2] * 4}
    options |= {"strides": [choose([1, 2])] * 2, "bias": choose([None, b.constant(noise(16))])}
    return b.conv2d(x, filter, groups=groups, input_layout="nhwc", filter_layout="ohwi", **options)


def network(context, seed):
    choose = random.Random(seed).choice
    shape = [*(choose([2, 3, 6]) for _ in range(choose([1, 2, 3, 3]))), choose([8, 16, 33, 64])]
    b = webnn.MLGraphBuilder(context)
    x = b.input("x", [choose([shape[0], "n"]), *shape[1:]])
    for _ in range(choose([1, 2, 3])):
        x = choose([product, convolution] if len(shape) == 4 else [product])(b, x, choose)
        x = choose([b.identity, b.leaky_relu, b.abs])(x * 0.2)
    return b.build({"y": x}), noise(*shape, seed=seed)


@pytest.mark.parametrize("precision", ALLOWED)
@settings(
    suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=max(10, settings().max_examples // 6)
)
@given(seed=st.integers(0, 2**32))
def test_the_answer_is_near_the_exact_one(backend, precision, seed):
    context, reference = needs(backend, precision=precision, threads=1, fallback=False), needs("reference")
    graph, x = network(context, seed)
    found, expected = (
        context.compute(graph, {"x": x})["y"],
        reference.compute(network(reference, seed)[0], {"x": x})["y"],
    )
    assert np.linalg.norm(found - expected) <= ALLOWED[precision] * np.linalg.norm(expected)
    source, result = (context.create_tensor(a.shape, "float32", readable=True, writable=True) for a in (x, found))
    context.write_tensor(source, x)
    context.dispatch(graph, {"x": source}, {"y": result})
    np.testing.assert_array_equal(context.read_tensor(result), found)
