"""Graphs on each GPU, with no fallback. Most are of a kind that some GPU runtime gets wrong when left to itself."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import webnn_native as webnn
from webnn_native.ops import OPERATORS
from webnn_native.tools.parity import cases

from .conftest import needs_gpu
from .graphs import assert_as_reference, built, framed, noise, small_network


def test_convolution_pooling_and_matmul_run_on_the_gpu(gpu, gpu_backend):
    graph = assert_as_reference(gpu, small_network, x=noise(1, 3, 8, 8))
    assert gpu.accelerated
    assert {(record.backend, record.device) for record in graph.placement} == {(gpu_backend, "gpu")}


def _attention(b, x):
    heads = b.transpose(b.reshape(x, [1, 5, 3, 3]), permutation=[0, 2, 1, 3])
    scores = b.matmul(heads, b.transpose(heads, permutation=[0, 1, 3, 2]))
    mask = b.constant(np.triu(np.full((5, 5), -np.inf, np.float32), 1))
    mixed = b.matmul(b.softmax(scores + mask, 3), heads)
    return b.layer_normalization(b.gelu(b.reshape(mixed, [1, 5, 9])), axes=[2])


_WINDOW = {"window_dimensions": [3, 3], "strides": [2, 2]}
_CASES = {
    "attention with an infinite mask": ((1, 5, 9), _attention),
    "constant matrix added": ((3, 5), lambda b, x: x + b.constant(noise(3, 5, seed=1))),
    "column broadcast": ((3, 3, 5), lambda b, x: x * b.constant(noise(3, 1, seed=1))),
    "expand to a higher rank": ((3, 1), lambda b, x: b.expand(x, [2, 3, 5])),
    "square of negatives": ((7,), lambda b, x: b.pow(x, b.constant(2.0))),
    "slope above 1": ((7,), lambda b, x: b.leaky_relu(x, alpha=3)),
    "slope below 0": ((7,), lambda b, x: b.leaky_relu(x, alpha=-2)),
    "pad at rank 3": ((2, 3, 5), lambda b, x: b.pad(x, [1, 0, 2], [0, 1, 1], value=4)),
    "padded average": ((1, 3, 7, 7), lambda b, x: b.average_pool2d(x, padding=[1, 0, 0, 1], **_WINDOW)),
    "zeros before an average": ((1, 3, 7, 7), lambda b, x: b.average_pool2d(framed(b, x, value=0), **_WINDOW)),
    "zeros before a maximum": ((1, 3, 7, 7), lambda b, x: b.max_pool2d(framed(b, -b.abs(x), value=0), **_WINDOW)),
    "twos before a convolution": (
        (1, 3, 7, 7),
        lambda b, x: b.conv2d(framed(b, x, value=2), b.constant(noise(1, 3, 3, 3))),
    ),
    "product of two results": ((3, 5), lambda b, x: b.matmul(x, b.transpose(b.relu(x)))),
    "constant with a larger batch": ((5,), lambda b, x: b.constant(noise(3, 1, 3, 5)) - x),
    "constant matrix on the left": ((5, 7), lambda b, x: b.constant(noise(3, 5)) @ x),
    "softmax of a vector": ((7,), lambda b, x: b.softmax(x, 0)),
    "joined to itself": ((3, 5), lambda b, x: b.concat([x, x, x], 1)),
    "less itself": ((3, 5), lambda b, x: x - x),
    "parts in another order": ((3, 9), lambda b, x: b.concat(b.split(x, 3, axis=1)[::-1], 1)),
    "sine of large angles": ((99,), lambda b, x: b.sin(x * 4096)),
    "cosine of large angles": ((99,), lambda b, x: b.cos(x * 4096)),
    "filter too large to fold": ((1, 191, 3, 3), lambda b, x: b.conv2d(x, b.constant(noise(191, 191, 3, 3) / 99))),
    "channels in threes": ((1, 9, 5, 5), lambda b, x: b.conv2d(x, b.constant(noise(4, 9, 3, 3)))),
    "joined to nothing": ((3, 5), lambda b, x: b.concat([x], 1)),
    "product of reciprocals": ((7, 9), lambda b, x: 1 / (b.abs(x) + 1) @ noise(9, 3)),
    "product of logarithms": ((7, 1), lambda b, x: b.log(b.abs(x)) @ noise(1, 3)),
    "gemm with a scalar c": ((3, 5), lambda b, x: b.gemm(x, b.constant(noise(5, 7)), c=b.constant(2.0))),
    "many parts": ((21, 3), lambda b, x: b.concat(b.split(x, 21)[::-1], 0)),
    "gemm and an activation": ((3, 5), lambda b, x: b.relu(b.gemm(x, b.constant(noise(5, 7))))),
    "gemm with a full c": ((3, 5), lambda b, x: b.gemm(x, b.constant(noise(5, 7)), c=b.constant(noise(3, 7)))),
}


@pytest.mark.parametrize("case", _CASES)
def test_agrees_with_the_reference(gpu, case):
    shape, write = _CASES[case]
    assert_as_reference(gpu, write, x=noise(*shape))


@pytest.mark.parametrize("index_type", ["int32", "uint32", "int64"])
def test_embeddings_are_looked_up_on_the_gpu(gpu, gpu_backend, index_type):
    if gpu_backend == "tflite":
        pytest.skip("LiteRT's GPU has no gather")
    ids = np.array([[0, 8, 3, np.iinfo(index_type).max, np.iinfo(index_type).min]], index_type)
    assert_as_reference(gpu, lambda b, ids: b.gather(b.constant(noise(9, 5)), ids), ids=ids)


def test_a_diagonal_far_outside_the_matrix(gpu, gpu_backend):
    if gpu_backend == "tflite":
        pytest.skip("LiteRT's GPU has no triangular")
    assert_as_reference(gpu, lambda b, x: b.triangular(x, upper=False, diagonal=2**31 - 1), x=noise(7, 3))


def test_integers_from_floats_wrap_into_bytes(gpu, gpu_backend):
    if gpu_backend == "tflite":
        pytest.skip("LiteRT's GPU has only float32")
    assert_as_reference(gpu, lambda b, x: b.cast(b.cast(x, "int32"), "uint8"), x=np.float32([-2, 7, 300]))


@pytest.mark.filterwarnings("ignore::webnn_native.FallbackWarning")
@pytest.mark.parametrize(("op", "channels", "taps"), [("conv2d", 3, 1), ("conv_transpose2d", 6, 3)])
def test_groups_with_one_channel_on_one_side(gpu_backend, op, channels, taps):
    def write(b, x):
        return getattr(b, op)(x, b.constant(noise(6, 1, taps, taps)), groups=3)

    assert_as_reference(webnn.create_context(backend=gpu_backend, device="gpu"), write, x=noise(1, channels, 5, 5))


def test_an_image_is_cast_to_bytes_on_the_gpu(gpu, gpu_backend):
    if gpu_backend == "tflite":
        pytest.skip("LiteRT's GPU has only float32")
    image = np.arange(75, dtype=np.float32).reshape(1, 3, 5, 5)
    assert_as_reference(gpu, lambda b, x: b.cast(b.conv2d(x, b.constant(np.ones((3, 3, 1, 1)))), "uint8"), x=image)


def test_an_output_that_is_read_again_keeps_its_value(gpu):
    builder = webnn.MLGraphBuilder(gpu)
    product = builder.input("x", [3, 5]) @ noise(5, 7)
    results = gpu.compute(builder.build({"once": product, "twice": product * 2}), {"x": noise(3, 5)})
    np.testing.assert_allclose([results["once"], results["twice"] / 2], [noise(3, 5) @ noise(5, 7)] * 2, atol=1e-5)


def test_each_claimed_operator_on_litert():
    """The other GPU backends claim many more types, and take minutes: `webnn-native parity` checks those."""
    context = webnn.create_context(backend=needs_gpu("tflite"), device="gpu", fallback=False)
    limits = context.op_support_limits()
    for op in OPERATORS:
        for data_type in cases.claimed_types(op, limits):
            assert cases.check(context, cases.samples(op, data_type, limits), half=False) is None


def test_what_the_gpu_lacks_falls_back_and_says_so(gpu_backend):
    if gpu_backend == "directml":
        pytest.skip("DirectML has every operator")

    def write(b, x, counts):
        return b.relu(x) + b.cast(b.mul(counts, counts), "float32")

    feeds = {"x": noise(3), "counts": np.array([1, 2**20, 3], np.int64)}
    with pytest.warns(webnn.FallbackWarning, match="mul"):
        graph = assert_as_reference(webnn.create_context(backend=gpu_backend, device="gpu"), write, **feeds)
    assert {record.op: record.device for record in graph.placement}.items() >= {("relu", "gpu"), ("mul", "cpu")}
    with pytest.raises(webnn.NotSupportedError, match="mul"):
        built(webnn.create_context(backend=gpu_backend, device="gpu", fallback=False), write, **feeds)


def test_dispatch_writes_into_tensors(gpu):
    graph = built(gpu, lambda b, x: b.neg(x), x=noise(7))
    x, y = gpu.create_tensor([7], "float32", writable=True), gpu.create_tensor([7], "float32", readable=True)
    gpu.write_tensor(x, noise(7))
    gpu.dispatch(graph, {"x": x}, {"y": y})
    np.testing.assert_array_equal(gpu.read_tensor(y), -noise(7))


def test_threads_build_run_and_drop_graphs_at_once(gpu):
    shared = built(gpu, lambda b, x: b.neg(x), x=noise(33))

    def work(seed):
        x = noise(33, seed=seed)
        own = built(gpu, lambda b, x: b.abs(x), x=x)
        for _ in range(10):
            np.testing.assert_array_equal(gpu.compute(shared, {"x": x})["y"], -x)
            np.testing.assert_array_equal(gpu.compute(own, {"x": x})["y"], abs(x))

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, range(9)))


def test_a_software_gpu_needs_permission(gpu_backend, monkeypatch):
    monkeypatch.delenv("WEBNN_NATIVE_ALLOW_SOFTWARE_GPU", raising=False)
    try:
        webnn.create_context(backend=gpu_backend, device="gpu", fallback=False)
    except webnn.NotSupportedError as error:
        assert "WEBNN_NATIVE_ALLOW_SOFTWARE_GPU=1" in str(error)
        assert not webnn.create_context().accelerated
    else:
        pytest.skip("this GPU is a real one")


def test_auto_takes_the_gpu(gpu_backend):
    context = webnn.create_context()
    graph = assert_as_reference(context, small_network, x=noise(1, 3, 8, 8))
    assert context.accelerated
    if graph.placement[0].backend != "coreml":
        assert {record.device for record in graph.placement} == {"gpu"}
