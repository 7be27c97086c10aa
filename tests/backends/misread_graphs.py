"""Graphs that some runtime's own optimiser gets wrong, or crashes on. Each is its input and what writes it."""

import numpy as np

from ..helpers import noise

_TO_NHWC = [0, 2, 3, 1]


def _size_of_a_join(b, x):
    joined = b.concat([x, -x], 0)
    return b.abs(joined) + joined


def _padded_beyond_the_filter(b, x, layout="nchw"):
    margins = [0, 0, 1, 1] if layout == "nchw" else [0, 1, 1, 0]
    kernel = b.constant(noise(8, x.shape[layout.index("c")], 2, 1))
    options = {"bias": b.constant(noise(8)), "strides": [2, 2], "dilations": [1, 2], "input_layout": layout}
    return b.conv2d(b.pad(x, margins, margins), kernel, **options)


def _integers_moved_twice(b, x):
    doubled = b.conv2d(x, b.constant(2 * np.eye(8, dtype=np.float32)[:3, :, None, None]), input_layout="nhwc")
    return b.transpose(b.relu(b.cast(doubled, "int32")), permutation=_TO_NHWC)


def _filter_with_scales_on_its_last_axis(b, x):
    steps = b.constant((noise(1, 4, 2, 2) * 40).astype(np.int8))
    scales = np.array([0.002, 0.005], np.float32).reshape(1, 1, 1, 2)
    kernel = b.dequantize_linear(steps, b.constant(scales), b.constant(np.zeros_like(scales, np.int8)))
    return b.conv2d(x, kernel, groups=2, input_layout="nhwc", filter_layout="ihwo")


def _dilated_average_of_bytes(b, x):
    parameters = b.constant(np.full((1,) * 4, 0.5, np.float32)), b.constant(np.zeros((1,) * 4, np.uint8))
    pooled = b.average_pool2d(b.dequantize_linear(x, *parameters), window_dimensions=[3, 1], dilations=[2, 1])
    return b.quantize_linear(pooled, *parameters)


def _signed_bytes_and_odd_weights(b, x):
    parameters = b.constant(np.full((1,) * 4, 1 / 64, np.float32)), b.constant(np.zeros((1,) * 4, np.int8))
    image, kernel = (b.dequantize_linear(v, *parameters) for v in (x, b.constant(np.full((3, 16, 2, 2), 3, np.int8))))
    return b.dequantize_linear(b.quantize_linear(b.conv2d(image, kernel), *parameters), *parameters)


def _strided_pointwise_with_int8_weights(b, x):
    scales = np.array([0.004, 0.001, 0.002], np.float32).reshape(3, 1, 1, 1)
    steps, zeros = (noise(3, 5, 1, 1) * 40).astype(np.int8), np.zeros_like(scales, np.int8)
    kernel = b.dequantize_linear(*map(b.constant, (steps, scales, zeros)))
    return b.conv2d(x, kernel, strides=[2, 4], input_layout="nhwc")


def _reduced_after_a_new_axis(b, x):
    return b.reduce_max(b.reshape(b.tanh(x), [x.shape[0], 3, 1, 3, 1, 3]), axes=[5, 1, 0], keep_dimensions=True)


def _at_two_ranks(b, x):
    product = b.reshape(x, [x.shape[0], 2, 8, 2]) @ b.constant(np.ones((2, 8), np.float16))
    return b.concat([b.reshape(product, [x.shape[0], 128]), b.reshape(x * b.abs(x + x), [x.shape[0], 32])], 1)


def _quantized_by_column(b, x):
    floats = b.dequantize_linear(x, b.constant(np.ones((1, 1), np.float32)), b.constant(np.full((1, 1), 73, np.uint8)))
    scales, zeros = np.array([[1, 3, 5, 7]], np.float32), np.full((1, 4), 100, np.uint8)
    return b.quantize_linear(b.leaky_relu(floats, alpha=3), b.constant(scales), b.constant(zeros))


def _gathered_from_a_slice(b, x):
    indices = b.constant(np.arange(12, dtype=np.int32).reshape(4, 3))
    return b.gather_elements(b.slice(x, [0, 0], [x.shape[0], 3]), indices, axis=0)


def _product_normalized_by_channel(b, x):
    product = b.clamp(x @ noise(4, 17), min_value=0, max_value=100)
    return b.batch_normalization(product, b.constant(noise(17)), b.constant(abs(noise(17)) + 1))


def _two_gemms(b, x):
    for columns in (2, 3):
        x = b.gemm(x, b.constant(noise(x.shape[1], columns)), c=b.constant(noise(1, 1)))
    return x


def _channels_resampled(b, x):
    image = b.conv2d(x, b.constant(noise(3, 3, 2, 2)), input_layout="nhwc")
    return b.resample2d(image, mode="linear", axes=[2, 3], sizes=[1, 6])


def _image_read_twice(other):
    def write(b, x):
        image = b.tanh(x)
        convolved = b.conv2d(image, b.constant(noise(3, 3, 3, 3)), padding=[1] * 4, input_layout="nhwc")
        return b.reduce_mean(convolved) + b.softmax(other(b, image), 1)

    return write


def _hard_sigmoid_of_steps(b, x):
    parameters = b.constant(np.full((1,) * 4, 1 / 16, np.float32)), b.constant(np.zeros((1,) * 4, np.int8))
    weights = b.dequantize_linear(*map(b.constant, (np.ones((1, 5), np.int8), [[1.0]], np.zeros((1, 1), np.int8))))
    product = b.dequantize_linear(x, *parameters) @ weights
    return b.hard_sigmoid(b.dequantize_linear(b.quantize_linear(product, *parameters), *parameters), alpha=0.17, beta=1)


def _query_read_again(b, x):
    query = b.tanh(x)
    total = b.softmax(query @ b.transpose(b.sin(x), permutation=[0, 1, 3, 2]) * 0.25, 3) @ b.cos(x) + query
    return total * total


def _image_of_int32_steps(b, x):
    scales = np.array([0.5, -0.25], np.float32).reshape(1, 2, 1, 1)
    image = b.dequantize_linear(x, b.constant(scales), b.constant(np.zeros_like(scales, np.int32)))
    return b.conv2d(image, b.constant(noise(3, 7, 3, 1)), padding=[2, 1, 2, 1], input_layout="nhwc")


_HIGH_BIT_OR_NOT = np.tile(np.array([2**32 - 1, 0, 2**31, 5], np.uint32), 70).reshape(5, 8, 7)

MISREAD = {
    "image of int32 steps": ((noise(4, 2, 1, 7) * 9).astype(np.int32), _image_of_int32_steps),
    "image scaled by column": (
        noise(5, 5, 8, 3),
        lambda b, x: b.conv2d(x * noise(5, 1, 3), b.constant(noise(2, 5, 3, 3))),
    ),
    "query read again after its attention": (noise(2, 17, 5, 8), _query_read_again),
    "image that is also joined": (noise(7, 3, 3, 3), _image_read_twice(lambda b, x: b.concat([x, -x], 0))),
    "hard sigmoid of steps": (np.arange(-84, 84, dtype=np.int8).reshape(3, 7, 8, 1), _hard_sigmoid_of_steps),
    "sum shifted by row": (noise(2, 16, 5), lambda b, x: b.reduce_l1(x, axes=[0]) - noise(16, 1)),
    "sum with a slope by row": (
        noise(4, 4, 4),
        lambda b, x: b.prelu(b.reduce_sum(x, axes=[0], keep_dimensions=True), b.constant(noise(1, 4, 1))),
    ),
    "product of activations shifted by column": (
        noise(3, 1, 3, 3, 1),
        lambda b, x: b.tanh(b.relu(x @ b.transpose(x, permutation=[0, 1, 2, 4, 3])) + noise(1, 1, 1, 1, 3)),
    ),
    "product of a dynamic width shifted by column": (
        noise(5, 16),
        lambda b, x: x @ b.transpose(x) + noise(5) + noise(5, seed=1),
    ),
    "product scaled by channel": (noise(3, 17, 1, 4), lambda b, x: b.relu(x @ noise(4, 17)) * noise(17, 1, 1)),
    "product normalised by channel": (noise(3, 17, 1, 4), _product_normalized_by_channel),
    "elements gathered from a slice": (noise(17, 5), _gathered_from_a_slice),
    "floats wrapped into uint32": (
        np.array([-1e9, 3e9, 7e12, -1, 5], np.float32),
        lambda b, x: b.cast(b.cast(x, "int64"), "uint32"),
    ),
    "activation quantised by column": (np.arange(0, 240, 20, dtype=np.uint8).reshape(3, 4), _quantized_by_column),
    "arithmetic at two ranks": (np.round(noise(3, 2, 1, 2, 2, 1, 2, 2) * 4).astype(np.float16), _at_two_ranks),
    "two gemms with scalar addends": (noise(5, 4), _two_gemms),
    "channels resampled": (noise(2, 5, 3, 3), _channels_resampled),
    "tiled along several axes": (
        np.arange(54, dtype=np.int32).reshape(2, 1, 3, 3, 3),
        lambda b, x: b.tile(x, [3, 1, 1, 3, 2]),
    ),
    "computed slope": (
        noise(5, 1, 3, 2, 2),
        lambda b, x: b.prelu(x, b.relu(b.split(x, 3, axis=2)[1])),
    ),
    "strided pointwise with int8 weights": (noise(5, 17, 3, 5), _strided_pointwise_with_int8_weights),
    "reduced after a new axis": (noise(3, 3, 1, 3, 3), _reduced_after_a_new_axis),
    "signed bytes and odd weights": (np.full((1, 16, 8, 5), 20, np.int8), _signed_bytes_and_odd_weights),
    "least with the high bit set": (_HIGH_BIT_OR_NOT, lambda b, x: b.reduce_min(x, axes=[1])),
    "greatest with the high bit set": (_HIGH_BIT_OR_NOT, lambda b, x: b.reduce_max(x, axes=[0, 2])),
    "scalar expanded to a scalar": (np.array(3, np.float32), lambda b, x: b.expand(x, [])),
    "size of a join": (noise(5), _size_of_a_join),
    "size of a join of integers": (np.array([2**29 + 1, -3, 5], np.int32), _size_of_a_join),
    "join in float16": (noise(5), lambda b, x: b.cast(b.concat([x, -x], 0), "float16")),
    "padded beyond the filter": (noise(4, 1, 16, 1), _padded_beyond_the_filter),
    "padded beyond the filter, channels last": (
        noise(2, 5, 2, 17),
        lambda b, x: _padded_beyond_the_filter(b, x, "nhwc"),
    ),
    "integers moved twice": (np.round(noise(2, 5, 7, 8) * 9), _integers_moved_twice),
    "filter with scales on its last axis": (noise(3, 9, 5, 2), _filter_with_scales_on_its_last_axis),
    "dilated average of bytes": (np.arange(105, dtype=np.uint8).reshape(1, 3, 7, 5), _dilated_average_of_bytes),
    "zero to the power of zero": (np.array([0, 2, -3], np.float32), lambda b, x: b.pow(x, b.constant(0.0))),
    "each to its own power": (np.array([0, 1, 2], np.float32), lambda b, x: b.pow(x, x)),
    "truth of an integer cast to bytes": (
        np.array([256, 1, 0, -512, 257], np.int32),
        lambda b, x: b.logical_not(b.cast(x, "uint8")),
    ),
    "truth of a fraction cast to bytes": (
        np.array([0.2, 1.5, 0, 0.9, 2], np.float32),
        lambda b, x: b.logical_not(b.cast(x, "uint8")),
    ),
}
