"""Each place where a bare runtime crashes, raises or is silently wrong. Every backend gives the right answer there."""

import math

import numpy as np
import pytest

import webnn_native as webnn

from ..helpers import assert_same, build, floats, lowered_ops, needs, run

INF, NAN, LARGEST = math.inf, math.nan, float(np.finfo(np.float32).max)
_BINARY = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
    "equal": np.equal,
    "not_equal": np.not_equal,
    "greater": np.greater,
    "greater_or_equal": np.greater_equal,
    "lesser": np.less,
    "lesser_or_equal": np.less_equal,
}


@pytest.fixture
def forgiving(backend):
    """For what a backend may refuse, and then has to hand to another."""
    with webnn.create_context(backend=backend, device="cpu", threads=1) as context:
        yield context


@pytest.mark.parametrize("data_type", ["int8", "uint8", "uint32", "uint64"])
@pytest.mark.parametrize("op", _BINARY)
def test_integers_without_quantisation(context, op, data_type):
    info = np.iinfo(data_type)
    a, b = np.array([[info.min, info.max, 100, 3, 7], [1, info.max, 100, info.max - 1, 2]], data_type)
    assert_same(run(context, lambda builder, *x: getattr(builder, op)(*x), a, b), _BINARY[op](a, b))


def test_bytes_in_division_relu_and_reduction(context):
    assert_same(run(context, lambda b, x, y: x / y, np.int8([-128, 127, -7]), np.int8([3, -2, 2])), [-42, -63, -3])
    assert_same(run(context, lambda b, x, y: x / y, np.uint8([255, 7]), np.uint8([2, 200])), [127, 0])
    assert_same(run(context, lambda b, x: b.reduce_max(x), np.uint8([3, 255, 128])), 255, "uint8")
    assert_same(run(context, lambda b, x: b.reduce_sum(b.cast(x, "int32")), np.int8([127, 127, -1])), 253)
    with pytest.raises(TypeError, match="int8"):
        run(context, lambda b, x: b.reduce_sum(x), np.int8([1, 2]))


@pytest.mark.parametrize("data_type", ["int8", "int32", "int64"])
def test_integer_relu_abs_and_sign(context, data_type):
    top = np.iinfo(data_type).max
    values = np.array([-top, -1, 0, top], data_type)
    for op, expected in (("relu", [0, 0, 0, top]), ("abs", [top, 1, 0, top]), ("sign", [-1, -1, 0, 1])):
        assert_same(run(context, lambda b, x, op=op: getattr(b, op)(x), values), expected, data_type)


def test_transposing_a_scalar(context):
    assert_same(run(context, lambda b, x: b.transpose(x), floats(3)), 3)


@pytest.mark.filterwarnings("ignore::webnn_native.FallbackWarning")
@pytest.mark.parametrize("data_type", ["int32", "int64"])
def test_integer_division_never_traps(forgiving, data_type):
    lowest = np.iinfo(data_type).min
    a, b = np.array([[lowest, 5, -7, 7], [-1, 0, 2, -2]], data_type)
    assert_same(run(forgiving, lambda _, x, y: x / y, a, b), [lowest, 0, -3, -3], data_type)
    assert_same(run(forgiving, lambda _, x: x / b, a), [lowest, 0, -3, -3], data_type)
    assert_same(run(forgiving, lambda _, x, y: x - x / y * y, a, b), [0, 5, -1, 1], data_type)


@pytest.mark.filterwarnings("ignore::webnn_native.FallbackWarning")
def test_int64_power_and_arg_max(forgiving):
    assert_same(run(forgiving, lambda b, x, y: b.pow(x, y), np.int64([3, -2]), np.int64([39, 3])), [3**39, -8])
    assert_same(run(forgiving, lambda b, x: b.arg_max(x, 0), np.int64([2**53, 2**53 + 1, 5])), 1)


@pytest.mark.parametrize("rank", range(1, 9))
@pytest.mark.parametrize("op", ["add", "sub", "mul", "div"])
def test_arithmetic_keeps_infinity(context, op, rank):
    a = floats([INF, -INF]).reshape([2] + [1] * (rank - 1))
    b = np.full([1] + [2] * (rank - 1), 2, np.float32)
    assert_same(run(context, lambda builder, *x: getattr(builder, op)(*x), a, b), np.broadcast_to(a, [2] * rank))


@pytest.mark.parametrize("mask", [-INF, -LARGEST])
def test_a_mask_hides_its_position_from_a_softmax(context, mask):
    result = run(context, lambda b, x, m: b.softmax(x + m, 1), floats([[1, 5, 1]]), floats([0, mask, 0]))
    np.testing.assert_allclose(result, [[0.5, 0, 0.5]], atol=1e-7)


def test_the_reciprocal_root_of_zero(context):
    for function in (
        lambda b, x: b.reciprocal(b.sqrt(x)),
        lambda b, x: 1 / b.sqrt(x),
        lambda b, x: b.pow(x, x * 0 - 0.5),
    ):
        np.testing.assert_allclose(run(context, function, floats([0, 4])), [INF, 0.5], rtol=1e-6)


@pytest.mark.parametrize(
    ("op", "values"),
    [
        ("sigmoid", [-LARGEST, -1e27, 1e27, LARGEST]),
        ("sqrt", [0, 1e-37, 1, 9e37, LARGEST]),
        ("log", [1e-37, 1, 2.5e38, LARGEST]),
        ("exp", [-LARGEST, 0, 88.5, 88.7]),
        ("sin", [1e7, 1e10, -1e30, LARGEST]),
        ("cos", [1e7, 1e10, -1e30, LARGEST]),
        ("tanh", [-LARGEST, LARGEST]),
    ],
)
def test_the_ends_of_float32(context, op, values):
    x = floats(values)
    exact = (lambda x: (np.tanh(x / 2) + 1) / 2) if op == "sigmoid" else getattr(np, op)
    result = run(context, lambda b, x: getattr(b, op)(x), x)
    np.testing.assert_allclose(result, exact(x.astype(np.float64)), rtol=1e-5, atol=1e-30)


def test_a_scatter_does_not_add_up_duplicates(context):
    result = run(context, lambda b, *x: b.scatter_nd(*x), floats([1, 2]), np.int32([[1], [1]]), floats([10, 20]))
    assert result.tolist() in ([1, 10], [1, 20])


def test_a_scatter_replaces_what_is_not_finite(context):
    result = run(context, lambda b, *x: b.scatter_nd(*x), floats([INF, NAN, -INF]), np.int32([[1]]), floats([5]))
    assert_same(result, [INF, 5, -INF])


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda b, x: b.pow(x, b.abs(x)), [4, -1, 0.5**0.5, 27]),
        (lambda b, x: b.sign(x), [-1, -1, 1, 1]),
        (lambda b, x: b.prelu(x, x), [4, 1, 0.5, 3]),
        (lambda b, x: b.reduce_product(x), 3),
        (lambda b, x: b.scatter_nd(x, b.constant([[1]]), b.slice(x, [3], [1])), [-2, 3, 0.5, 3]),
        (lambda b, x: b.cumulative_sum(x, 0), [-2, -3, -2.5, 0.5]),
        (lambda b, x: b.arg_max(x, 0), 3),
        (lambda b, x: b.max_pool2d(b.reshape(x, [1, 2, 1, 2])), [[[[-1]], [[3]]]]),
    ],
)
def test_operators_without_a_float16_kernel(context, function, expected):
    np.testing.assert_allclose(run(context, function, np.float16([-2, -1, 0.5, 3])), expected, rtol=1e-3)


@pytest.mark.parametrize("rank", [6, 7, 8])
def test_ranks_beyond_the_kernels(context, rank):
    x = np.random.default_rng(rank).normal(size=[2] * rank).astype(np.float32)
    for function, expected in (
        (lambda b, x: b.pad(x, [1] * rank, [0] * rank, value=2), np.pad(x, [(1, 0)] * rank, constant_values=2)),
        (lambda b, x: b.softmax(x, 2), np.exp(x) / np.exp(x).sum(2, keepdims=True)),
        (lambda b, x: b.reduce_sum(x, axes=[0, 3]), x.sum((0, 3))),
        (lambda b, x: b.concat([x, x], 4), np.concatenate([x, x], 4)),
        (lambda b, x: x @ x, x @ x),
    ):
        np.testing.assert_allclose(run(context, function, x), expected, atol=1e-5)


def test_operators_that_tflite_lacks(context):
    x = floats([[-1.5, 0.25, 1]])
    np.testing.assert_allclose(run(context, lambda b, x: b.erf(x), x), np.vectorize(math.erf)(x), atol=1e-6)
    np.testing.assert_allclose(run(context, lambda b, x: b.tan(x), x), np.tan(x), rtol=1e-5)
    normalized = run(context, lambda b, x: b.layer_normalization(x, epsilon=0), x)
    np.testing.assert_allclose(normalized, (x - x.mean()) / x.std(), atol=1e-5)
    assert_same(run(context, lambda b, x, i: b.gather_elements(x, i, axis=1), x, np.int32([[2, 0]])), [[1, -1.5]])


def test_forms_that_the_kernels_do_not_take(context):
    x = floats(range(24)).reshape(1, 2, 3, 4)
    assert_same(run(context, lambda b, x: b.conv2d(x, b.constant(np.ones((1, 2, 1, 1)))), x), x.sum(1, keepdims=True))
    assert_same(run(context, lambda b, x: b.reverse(x, axes=[1, 3]), x), x[:, ::-1, :, ::-1])
    assert_same(run(context, lambda b, x: b.expand(x, [2, 3]), np.int32([1, 2, 3])), [[1, 2, 3]] * 2)


def test_zeros_from_a_pad_count_in_the_pool_after_it(context):
    def pooled(op):
        return lambda b, x: getattr(b, op)(b.pad(x, [0, 0, 0, 1], [0, 0, 0, 1]), window_dimensions=[1, 2])

    x = floats([[[[-2, -4]]]])
    assert_same(run(context, pooled("max_pool2d"), x).ravel(), [0, -2, 0])
    assert_same(run(context, pooled("average_pool2d"), x).ravel(), [-1, -3, -2])


def test_an_optimiser_keeps_each_rounding(context):
    def requantized(b, x):
        for step in (0.5, 0.0625):
            parameters = b.constant([step]), b.constant([0], "int8")
            x = b.dequantize_linear(b.quantize_linear(x, *parameters), *parameters)
        return x

    assert_same(run(context, requantized, floats([4.8, -0.3])), [5, -0.5])
    assert_same(run(context, lambda b, x, y: 1 / x * y, np.int32([2, 1]), np.int32([8, 8])), [0, 8])
    assert_same(run(context, lambda b, x: b.cast(b.cast(x, "float16"), "float32"), floats([2049])), [2048])
    assert_same(run(context, lambda b, x: b.cast(b.cast(x, "int32"), "float32"), floats([2.5])), [2])


@pytest.mark.parametrize("image_type", ["uint8", "int8"])
def test_integer_products_do_not_saturate(context, image_type):
    top = np.iinfo(image_type).max

    def dequantized(b, x, zero_point=0):
        ones = [1] * len(x.shape)
        return b.dequantize_linear(x, b.constant(np.ones(ones)), b.constant(np.full(ones, zero_point), x.data_type))

    def product(b, x):
        return dequantized(b, x, top - 255) @ dequantized(b, b.constant(np.full((64, 4), 127, np.int8)))

    def convolution(b, x):
        y = b.conv2d(dequantized(b, x, top - 255), dequantized(b, b.constant(np.full((4, 64, 1, 1), 127, np.int8))))
        return b.quantize_linear(y, b.constant([[[[255.0 * 127]]]]), b.constant([[[[0]]]], image_type))

    assert_same(run(context, product, np.full((2, 64), top, image_type)), np.full((2, 4), 64 * 255 * 127))
    assert_same(run(context, convolution, np.full((1, 64, 2, 2), top, image_type)), np.full((1, 4, 2, 2), 64))


def test_four_bits_after_a_convolution(context):
    def function(b, x):
        return b.cast(b.conv2d(x, b.constant(np.eye(2).reshape(2, 2, 1, 1))), "int4")

    x = floats(range(-6, 6)).reshape(1, 2, 2, 3)
    assert_same(run(context, function, x), x, "int8")


@pytest.mark.parametrize("data_type", ["float32", "float16"])
def test_operators_newer_than_the_conformance_vectors(context, data_type):
    largest, tiny = np.finfo(data_type).max, np.finfo(data_type).smallest_subnormal
    # Long enough for a kernel's vector loop, and odd enough for its tail.
    x = np.tile(np.array([NAN, -NAN, INF, -INF, largest, -largest, tiny, 0, -0.0], data_type), 7)
    assert_same(run(context, lambda b, x: b.is_nan(x), x), [1, 1, 0, 0, 0, 0, 0, 0, 0] * 7, "uint8")
    assert_same(run(context, lambda b, x: b.is_infinite(x), x), [0, 0, 1, 1, 0, 0, 0, 0, 0] * 7, "uint8")
    below_half = np.nextafter(np.array(0.5, data_type), np.array(0, data_type))
    odd = 2 ** np.finfo(data_type).nmant + 1
    halves = np.array([-2.5, -1.5, -0.5, 0.5, 1.5, 2.5, 2.75, below_half, odd, largest, -INF] * 7, data_type)
    assert_same(run(context, lambda b, x: b.round_even(x), halves), [-2, -2, 0, 0, 2, 2, 3, 0, odd, largest, -INF] * 7)


@pytest.mark.parametrize("data_type", ["int32", "int64", "uint64"])
def test_arithmetic_on_a_view_leaves_the_viewed_value_alone(context, data_type):
    def write(b, x, y):
        total = b.transpose(x) + y
        return b.max(b.reshape(b.reshape(total, [4, 16]) + b.reshape(y, [4, 16]), [8, 8]), x) - total

    x = np.arange(64, dtype=data_type).reshape(8, 8)
    assert_same(run(context, write, x, x + 1), np.maximum(x.T + 2 * (x + 1), x) - (x.T + x + 1))


def test_a_reciprocal_keeps_the_axes_of_its_one(context):
    result = run(context, lambda b, x, y: b.constant(np.ones((1, 1, 1))) / x * y, floats([2, 4]), floats([6, 2]))
    assert_same(result, [[[3, 0.5]]])


def test_a_dilated_average_between_quantised_values(context):
    def write(b, x):
        scale, zero = b.constant(np.full((1, 1, 1, 1), 0.5)), b.constant(np.zeros((1, 1, 1, 1), np.int8))
        average = b.average_pool2d(b.dequantize_linear(x, scale, zero), window_dimensions=[2, 1], dilations=[2, 1])
        return b.dequantize_linear(b.quantize_linear(average, scale, zero), scale, zero)

    assert_same(run(context, write, np.int8([2, 100, 6]).reshape(1, 1, 3, 1)), [[[[2]]]])


def test_a_single_pixel_normalises_to_its_bias(context):
    pixel = floats([[[[1e9]]]])
    assert_same(run(context, lambda b, x, bias: b.instance_normalization(x, bias=bias), pixel, floats([3])), [[[[3]]]])


@pytest.mark.parametrize(("op", "padding"), [("l2_pool2d", [0] * 4), ("max_pool2d", [0, 0, 1, 0])])
def test_a_window_of_a_named_size(context, op, padding):
    b = webnn.MLGraphBuilder(context)
    graph = b.build({"y": getattr(b, op)(b.input("x", [1, 1, "n", 2]), padding=padding)})
    pooled = context.compute(graph, {"x": floats([[[[1, 4], [2, 2]]]])})["y"]
    np.testing.assert_allclose(pooled, [[[[5]]]] if op == "l2_pool2d" else [[[[2, 4]]]], 1e-6)


def test_an_output_is_not_quantised_along_with_its_transpose(context):
    b = webnn.MLGraphBuilder(context)
    plain = b.relu(b.input("x", [2, 2]))
    scale, zero = b.constant(np.ones((1, 1))), b.constant(np.zeros((1, 1), np.uint8))
    coarse = b.dequantize_linear(b.quantize_linear(b.transpose(plain), scale, zero), scale, zero)
    results = context.compute(b.build({"plain": plain, "coarse": coarse}), {"x": [[0.25, 1.25], [2.25, 3.25]]})
    assert_same(results["plain"], [[0.25, 1.25], [2.25, 3.25]])
    assert_same(results["coarse"], [[0, 2], [1, 3]])


@pytest.mark.parametrize("data_type", ["float16", "int32"])
def test_a_product_of_a_transposed_batch_of_another_type(context, data_type):
    def write(b, x):
        return b.cast(b.transpose(x, permutation=[1, 0, 2]), "float32") @ np.ones((4, 2))

    x = np.arange(24, dtype=data_type).reshape(2, 3, 4)
    assert_same(run(context, write, x), x.transpose(1, 0, 2) @ np.ones((4, 2)))


def test_the_table_for_old_releases_of_onnx_runtime(monkeypatch):
    monkeypatch.setattr(pytest.importorskip("onnxruntime"), "__version__", "1.23.2")
    graph, feeds = build(needs("onnxruntime", fallback=False), lambda b, x: b.clamp(x, min_value=3), [2**32 - 1, 1])
    assert "clamp" not in lowered_ops(graph)
    assert_same(graph._context.compute(graph, feeds)["y"], [2**32 - 1, 3])
