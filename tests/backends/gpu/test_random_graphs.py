"""Random graphs of float32 images. GPU compilers merge neighbours, and go wrong on graphs that are right in parts."""

import random

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import webnn_native as webnn
from webnn_native.backends.gpu import software_allowed

from .graphs import framed, noise

_SHAPES = [(1, 4, 4, 4), (2, 3, 3, 3), (1, 6, 6, 6)]


def _weights(b, *shape):
    return b.constant(noise(*shape, seed=len(shape)) / shape[-1])


def _halves(b, x, axis):
    return b.split(x, [1, x.shape[axis] - 1], axis=axis)


# Each keeps the shape. `n` is the size of the last three axes, and `axis` one of those.
_STEPS = {
    "sigmoid": lambda b, x, y, n, axis: b.sigmoid(x),
    "tanh": lambda b, x, y, n, axis: b.tanh(x),
    "relu": lambda b, x, y, n, axis: b.relu(x),
    "relu6": lambda b, x, y, n, axis: b.clamp(x, min_value=0, max_value=6),
    "gelu": lambda b, x, y, n, axis: b.gelu(x),
    "one minus": lambda b, x, y, n, axis: 1 - x,
    "halved": lambda b, x, y, n, axis: x * 0.5,
    "bias": lambda b, x, y, n, axis: x + _weights(b, n, *[1] * (3 - axis)),
    "scale": lambda b, x, y, n, axis: _weights(b, n, *[1] * (3 - axis)) * x,
    "whole constant": lambda b, x, y, n, axis: _weights(b, *x.shape) - x,
    "add": lambda b, x, y, n, axis: x + y,
    "sub": lambda b, x, y, n, axis: x - y,
    "gate": lambda b, x, y, n, axis: x * b.sigmoid(y),
    "mul": lambda b, x, y, n, axis: b.tanh(x * y),
    "max": lambda b, x, y, n, axis: b.max(x, y),
    "centred": lambda b, x, y, n, axis: x - b.reduce_mean(y, axes=[axis], keep_dimensions=True),
    "spread": lambda b, x, y, n, axis: b.expand(b.reduce_max(x, axes=[axis], keep_dimensions=True), x.shape),
    "softmax": lambda b, x, y, n, axis: b.softmax(x, axis),
    "layer norm": lambda b, x, y, n, axis: b.layer_normalization(x, axes=[axis], epsilon=0.1),
    "dense": lambda b, x, y, n, axis: x @ _weights(b, n, n),
    "dense from the left": lambda b, x, y, n, axis: _weights(b, n, n) @ x,
    "matmul": lambda b, x, y, n, axis: b.tanh(x @ y),
    "pointwise": lambda b, x, y, n, axis: b.conv2d(x, _weights(b, n, n, 1, 1) / n, bias=_weights(b, n)),
    "convolution": lambda b, x, y, n, axis: b.conv2d(x, _weights(b, n, n, 3, 3) / n, padding=[1] * 4),
    "depthwise": lambda b, x, y, n, axis: b.conv2d(framed(b, x), _weights(b, n, 1, 3, 3), groups=n),
    "average": lambda b, x, y, n, axis: b.average_pool2d(framed(b, x, mode="reflection"), window_dimensions=[3, 3]),
    "maximum": lambda b, x, y, n, axis: b.max_pool2d(x, window_dimensions=[3, 3], padding=[1] * 4),
    "transpose": lambda b, x, y, n, axis: b.transpose(x, permutation=[0, *np.roll([1, 2, 3], axis).tolist()]),
    "flat and back": lambda b, x, y, n, axis: b.reshape(b.reshape(x, [x.shape[0] * n, n * n]), x.shape),
    "rotated": lambda b, x, y, n, axis: b.concat(_halves(b, x, axis)[::-1], axis),
    "spliced": lambda b, x, y, n, axis: b.concat([_halves(b, x, axis)[0], _halves(b, y, axis)[1]], axis),
    "joined": lambda b, x, y, n, axis: b.split(b.concat([x, y], axis), [1, n, n - 1], axis=axis)[1],
}


def _results(context, shape, program, outputs):
    b = webnn.MLGraphBuilder(context)
    values = [b.input(name, shape) for name in "xy"]
    for step, first, second, axis in program:
        values.append(_STEPS[step](b, values[first], values[second], shape[-1], axis))
    with b.build({f"v{index}": values[index] for index in outputs}) as graph:
        feeds = {name: noise(*shape, seed=ord(name)) for name in graph.inputs}
        return _dispatched(context, graph, feeds, shape) if len(program) % 2 else context.compute(graph, feeds)


def _dispatched(context, graph, feeds, shape):
    inputs = {name: context.create_tensor(shape, "float32", writable=True) for name in graph.inputs}
    outputs = {name: context.create_tensor(shape, "float32", readable=True) for name in graph.outputs}
    for name, tensor in inputs.items():
        context.write_tensor(tensor, feeds[name])
    context.dispatch(graph, inputs, outputs)
    return {name: context.read_tensor(tensor) for name, tensor in outputs.items()}


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(seed=st.integers(0, 2**32))
def test_a_random_graph_agrees_with_the_reference(gpu, gpu_backend, seed):
    if gpu_backend == "directml" and software_allowed():
        pytest.skip("on a software adapter each of DirectML's sessions takes seconds")
    draw = random.Random(seed)

    def recent(count):
        return max(0, count - 1 - int(draw.expovariate(0.5)))

    counts = range(2, 2 + draw.randint(2, 10))
    program = [(draw.choice(list(_STEPS)), recent(count), recent(count), draw.randint(1, 3)) for count in counts]
    case = draw.choice(_SHAPES), program, {counts[-1], *draw.sample(counts, draw.randint(0, 2))}
    expected = _results(webnn.create_context(backend="reference"), *case)
    for name, actual in _results(gpu, *case).items():
        np.testing.assert_allclose(actual, expected[name], rtol=1e-4, atol=1e-4, err_msg=f"{name} of {case}")
