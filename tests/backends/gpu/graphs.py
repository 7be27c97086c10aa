import numpy as np

import webnn_native as webnn


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def built(context, write, **feeds):
    builder = webnn.MLGraphBuilder(context)
    operands = {name: builder.input(name, array.shape, array.dtype) for name, array in feeds.items()}
    return builder.build({"y": write(builder, **operands)})


def assert_as_reference(context, write, **feeds):
    """Returns the graph, for a look at its placement."""
    reference = webnn.create_context(backend="reference")
    expected = reference.compute(built(reference, write, **feeds), feeds)["y"]
    graph = built(context, write, **feeds)
    actual = context.compute(graph, feeds)["y"]
    if expected.dtype.kind == "f":
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5, strict=True)
    else:
        np.testing.assert_array_equal(actual, expected, strict=True)
    return graph


def small_network(b, x):
    features = b.relu(b.conv2d(x, b.constant(noise(5, 3, 3, 3)), bias=b.constant(noise(5)), padding=[1, 1, 1, 1]))
    pooled = b.max_pool2d(features, window_dimensions=[2, 2], strides=[2, 2])
    return b.matmul(b.reshape(pooled, [1, 80]), b.constant(noise(80, 7) / 9))


def framed(b, x, **options):
    return b.pad(x, [0, 0, 1, 1], [0, 0, 1, 1], **options)
