"""Quantised operators against ONNX Runtime. A result that is rounded to an integer may be one step away."""

import numpy as np
import pytest

import webnn_native as webnn

from .models import floats, integers, save

MS = "com.microsoft."


def quantised(*shape, scale=0.05, zero=120):
    return [integers(0, 256, *shape, dtype=np.uint8), np.float32(scale), np.uint8(zero)]


def weights(*shape, axis=None):
    """Of seven bits, since ONNX Runtime overflows on eight where the processor lacks VNNI."""
    scale = np.float32(0.01) if axis is None else np.linspace(0.005, 0.01, shape[axis], dtype=np.float32)
    return [integers(-63, 64, *shape, dtype=np.int8), scale, np.zeros_like(scale, np.int8)]


RESULT = [np.float32(0.1), np.uint8(128)]


@pytest.mark.parametrize(
    ("op", "inputs", "options"),
    [
        ("QLinearConv", [*quantised(1, 2, 5, 5), *weights(3, 2, 3, 3, axis=0), *RESULT, np.int32([9, -900, 0])], {}),
        ("QLinearMatMul", [*quantised(2, 3, 8), *weights(8, 4, axis=1), *RESULT], {}),
        (MS + "QGemm", [*quantised(3, 8), *weights(4, 8, axis=0), np.int32([9, -900, 0, 5]), *RESULT], {"transB": 1}),
        (MS + "QLinearAdd", [*quantised(3, 8), *quantised(8, scale=0.02, zero=3), *RESULT], {}),
        (MS + "QLinearMul", [*quantised(3, 8), *quantised(8, scale=0.02), *RESULT], {}),
        (MS + "QLinearSigmoid", [*quantised(3, 8), np.float32(1 / 256), np.uint8(0)], {}),
        (MS + "QLinearLeakyRelu", [*quantised(3, 8), *RESULT], {"alpha": 0.2}),
        (MS + "QLinearSoftmax", [*quantised(3, 8), np.float32(1 / 256), np.uint8(0)], {"axis": -1, "opset": 13}),
        (MS + "QLinearAveragePool", [*quantised(1, 2, 4, 4), *RESULT], {"kernel_shape": [2, 2]}),
        (MS + "QLinearGlobalAveragePool", [*quantised(1, 2, 4, 4), *RESULT], {}),
        (MS + "QuantizeLinear", [floats(3, 8) * 9, *RESULT], {}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_integer_results(check, op, inputs, options):
    check(op, inputs, attributes=options, atol=1)


def test_qlinear_concat(check):
    check(MS + "QLinearConcat", [*RESULT, *quantised(2, 3), *quantised(2, 4, scale=0.2)], fed=(2, 5), axis=-1, atol=1)


def test_qlinear_where(check):
    inputs = [floats(2, 3) > 0, *quantised(2, 3), *quantised(3, scale=0.2), *RESULT]
    check(MS + "QLinearWhere", inputs, fed=(0, 1), atol=1)


def test_dequantize_linear_along_an_axis(check):
    check(MS + "DequantizeLinear", weights(3, 4, axis=0), axis=0)


def test_dynamic_quantize_linear(check):
    check("DynamicQuantizeLinear", [floats(3, 8)], outputs=3)


def test_matmul_integer_and_conv_integer(check):
    check("MatMulInteger", [quantised(2, 3, 8)[0], weights(8, 4)[0], np.uint8(120), np.int8(3)], atol=0)
    check("ConvInteger", [quantised(1, 2, 5, 5)[0], quantised(3, 2, 3, 3)[0], np.uint8(9), np.uint8(3)], pads=[1] * 4)


@pytest.mark.parametrize("axis", [None, 1])
def test_fused_integer_products(check, axis):
    (a, a_scale, a_zero), (b, b_scale, b_zero) = quantised(2, 3, 8), weights(8, 4, axis=axis)
    check(MS + "DynamicQuantizeMatMul", [floats(2, 3, 8), b, b_scale, b_zero, floats(4)])
    check(MS + "MatMulIntegerToFloat", [a, b, a_scale, b_scale, a_zero, b_zero, floats(4)])


@pytest.mark.parametrize(("bits", "depth"), [(4, 64), (4, 40), (8, 64), (2, 64)])
@pytest.mark.parametrize("zero_points", [False, True])
def test_matmul_nbits(check, bits, depth, zero_points):
    blocks = -(-depth // 16)
    packed = integers(0, 256, 5, blocks, 2 * bits, dtype=np.uint8)
    zeros = integers(0, 256, 5 * -(-blocks * bits // 8), dtype=np.uint8) if zero_points else None
    inputs = [floats(2, 3, depth), packed, floats(5 * blocks) / 2**bits, zeros, None, floats(5)]
    check(MS + "MatMulNBits", inputs, K=depth, N=5, bits=bits, block_size=16)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("zero_points", [False, True])
def test_gather_from_a_table_that_is_quantised_in_blocks(check, bits, zero_points):
    zeros = integers(0, 256, 7, -(-3 * bits // 8), dtype=np.uint8) if zero_points else None
    inputs = [integers(0, 256, 7, 6 * bits, dtype=np.uint8), integers(-7, 7, 2, 3), floats(7, 3), zeros]
    check(MS + "GatherBlockQuantized", inputs, fed=(1,), bits=bits, block_size=16)


@pytest.mark.parametrize("groups", [1, 2])
def test_a_deep_integer_convolution_is_exact(context, tmp_path, groups):
    text = f"g (uint8[1, {groups * 115}, 3, 3] x) => (y) {{ y = ConvInteger<group={groups}>(x, w) }}"
    model = webnn.load(save(tmp_path, text, w=np.full((2, 115, 3, 3), 253, np.uint8)), context)
    assert (
        model.run({"x": np.full((1, groups * 115, 3, 3), 255, np.uint8)})["y"].ravel().tolist()
        == [1035 * 255 * 253] * 2
    )
