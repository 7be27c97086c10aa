import numpy as np
import pytest

import webnn_native as webnn

from ..helpers import assert_as_reference, needs, noise, run
from .misread_graphs import MISREAD

pytestmark = pytest.mark.filterwarnings("ignore::webnn_native.FallbackWarning")


@pytest.mark.parametrize("case", MISREAD)
def test_with_fixed_shapes(backend, case):
    x, write = MISREAD[case]
    assert_as_reference(needs(backend, threads=1), write, x)


@pytest.mark.parametrize("case", [case for case, (x, _) in MISREAD.items() if x.ndim])
def test_with_a_named_batch(backend, case):
    (x, write), context = MISREAD[case], needs(backend, threads=1)
    b = webnn.MLGraphBuilder(context)
    graph = b.build({"y": write(b, b.input("x", ["batch", *x.shape[1:]], x.dtype))})
    expected = run(needs("reference"), write, x)
    np.testing.assert_allclose(context.compute(graph, {"x": x})["y"], expected, 1e-4, 2e-5, strict=True)


def test_a_scalar_input_beside_a_named_one(backend):
    context = needs(backend, threads=1)
    b = webnn.MLGraphBuilder(context)
    graph = b.build({"y": b.input("factor", []) * b.input("x", ["rows", 3])})
    for rows in (2, 5):
        feeds = {"factor": np.array(2, np.float32), "x": np.ones((rows, 3), np.float32)}
        np.testing.assert_array_equal(context.compute(graph, feeds)["y"], np.full((rows, 3), 2))


def test_a_channels_last_image_that_is_also_reshaped_into_an_output(backend):
    def results(context):
        b = webnn.MLGraphBuilder(context)
        image = b.tanh(b.input("x", [7, 3, 3, 3]))
        convolved = b.conv2d(image, b.constant(noise(8, 3, 3, 3)), padding=[1] * 4, input_layout="nhwc")
        graph = b.build({"convolved": convolved, "view": b.reshape(image, [3, 7, 3, 3])})
        return context.compute(graph, {"x": noise(7, 3, 3, 3)})

    found = results(needs(backend, threads=1))
    for name, expected in results(needs("reference")).items():
        np.testing.assert_allclose(found[name], expected, 1e-4, 2e-5)


@pytest.mark.parametrize("name", ["onnxruntime", "tflite"])
@pytest.mark.parametrize("write", [lambda b, x: b.exp(x), lambda b, x: b.reduce_log_sum_exp(x, axes=[1])])
def test_an_exponential_keeps_nan_on_the_default_backends(name, write):
    x = noise(2, 40)
    x[0, 3] = np.nan
    assert_as_reference(needs(name, threads=1), write, x)
