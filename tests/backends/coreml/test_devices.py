"""What the GPU and the Neural Engine need of a program. The evaluator refuses, or gets wrong, what they do."""

import numpy as np
import pytest

import webnn_native as webnn

from ...helpers import assert_as_reference, noise
from .evaluator import Package, numpy_type
from .running import build, on_core_ml, run
from .simulation import Mac, simulated


@pytest.mark.parametrize("constant", [True, False])
@pytest.mark.parametrize(
    "options",
    [
        {"padding": [1, 1, 1, 1], "strides": [2, 2], "output_padding": [1, 1]},
        {"padding": [0, 1, 2, 0], "strides": [1, 3], "groups": 2},
        {"padding": [1, 1, 1, 1], "strides": [2, 1]},
    ],
)
def test_transposed_convolutions(core_ml, options, constant):
    def make(b, x, filter=None):
        return b.conv_transpose2d(x, b.constant(arrays[1]) if constant else filter, **options)

    arrays = noise(2, 4, 7, 6), noise(4, 3, 3, 2)
    assert_as_reference(on_core_ml(device="gpu"), make, *arrays[: 1 if constant else 2])


def test_a_filter_from_an_input_makes_a_matrix_product(core_ml):
    options = {"padding": [1, 2, 0, 1], "strides": [2, 1], "dilations": [2, 3], "groups": 2}
    arrays = noise(2, 4, 7, 6), noise(6, 2, 3, 2), noise(6)
    assert_as_reference(on_core_ml(device="gpu"), lambda b, x, w, c: b.conv2d(x, w, bias=c, **options), *arrays)


@pytest.mark.parametrize("form", ["quantised", "large", "blocks"])
def test_a_filter_made_of_constants_is_folded(mac, form):
    def make(b, x):
        steps = (noise(8, 2, 2, 4) * 30).astype(np.int8)
        if form == "large":  # Past the size that the passes fold, and with another reader.
            filter = b.constant(noise(2**15, 2, 2, 4))
            x = x + b.reduce_max(filter * b.reduce_max(x)) * 0
        else:
            scales = np.abs(noise(8, 1, 1, 1 if form == "quantised" else 2)) / 30
            filter = b.dequantize_linear(
                b.constant(steps), b.constant(scales), b.constant(np.ones_like(scales, np.int8))
            )
        return b.conv2d(x, filter, filter_layout="ohwi", dilations=[2, 2])

    assert_as_reference(on_core_ml(device="gpu"), make, noise(1, 4, 3, 3))
    (conv,) = (op for op in mac.last.operations if op.op_type == "conv")
    assert conv.weight.op.op_type.startswith("const" if form == "large" else "constexpr")


def test_a_float16_bias_from_an_input_is_added_before_rounding(core_ml):
    x, bias = np.array([2048, 1], np.float16).reshape(1, 2, 1, 1), np.array([-2048], np.float16)
    ones = np.ones((1, 2, 1, 1), np.float16)
    assert run(on_core_ml(), lambda b, x, bias: b.conv2d(x, b.constant(ones), bias=bias), x=x, bias=bias).item() == 1


def test_no_product_has_transpose_y(core_ml):
    def make(b, q, k):
        return (
            q @ b.transpose(k) + b.gemm(q, k, b_transpose=True) + b.gemm(q, b.constant(noise(3, 4)), b_transpose=True)
        )

    assert_as_reference(on_core_ml(device="gpu"), make, noise(2, 4), noise(3, 4))


@pytest.mark.parametrize("data_type", ["float32", "float16"])
def test_softplus_and_mish_do_not_collapse_in_float16(mac, data_type):
    x = np.array([-30, -1, 0, 10, 11, 500], data_type)
    softplus = np.logaddexp(0, x.astype(float))
    result = run(on_core_ml(device="npu"), lambda b, x: b.concat([b.softplus(x), x * b.tanh(b.softplus(x))], 0), x=x)
    np.testing.assert_allclose(result, [*softplus, *(x * np.tanh(softplus))], 2e-3, 2e-3)


def encoder(b, ids, mask, data_type="float32"):
    def weight(*shape):
        return b.constant((noise(*shape) / 8).astype(data_type))

    x = b.layer_normalization(b.gather(weight(1024, 64), ids), axes=[1], scale=weight(64), bias=weight(64))
    scores = x @ b.transpose(x) + (1 - b.cast(mask, data_type)) * -1e4
    return b.cast(b.gelu(b.softmax(scores, 1) @ x @ weight(64, 256)) @ weight(256, 64), "float32")


FEEDS = {"ids": np.array([5, 1000, 7]), "mask": np.array([1, 1, 0])}


def error_of(result, make):
    exact = run(webnn.create_context(backend="reference"), make, **FEEDS)
    return np.linalg.norm(result - exact) / np.linalg.norm(exact)


@pytest.mark.parametrize("precision", [None, "int8", "int4"])
@pytest.mark.parametrize("data_type", ["float32", "float16"])
def test_the_neural_engine_gets_no_float32(mac, data_type, precision):
    def make(b, ids, mask):
        return encoder(b, ids, mask, data_type)

    result = run(on_core_ml(device="npu", precision=precision), make, **FEEDS)
    assert [op.op_type for op in mac.last.operations if numpy_type(op.outputs[0]) == np.float32] == ["cast"]
    assert error_of(result, make) < {None: 0.005, "int8": 0.03, "int4": 0.25}[precision]


@pytest.mark.usefixtures("coremltools")
@pytest.mark.parametrize(
    ("precision", "share", "error", "version"),
    [("float16", 0.5, 0.005, 8), ("int8", 0.26, 0.03, 8), ("int4", 0.24, 0.25, 9)],
)
def test_exported_weights_are_compressed(tmp_path, precision, share, error, version):
    path = tmp_path / "model.mlpackage"
    build(webnn.create_context(backend="reference", precision=precision), encoder, **FEEDS).export(path)
    package, whole = Package.open(path), 4 * 64 * (1024 + 256 + 256)
    assert next(path.rglob("weight.bin")).stat().st_size < (share + 0.01) * whole
    assert error_of(package.evaluate(FEEDS)["y"], encoder) < error
    assert package.spec.specificationVersion == version
    assert not [op for op in package.operations if op.op_type == "cast" and op.x.op and op.x.op.op_type == "const"]


@pytest.mark.usefixtures("coremltools")
@pytest.mark.parametrize(("release", "data_type"), [("14.6", "int8"), ("15.0", "int4")])
def test_four_bits_need_macos_15(release, data_type):
    with simulated(Mac(release=release)):
        graph = build(on_core_ml(device="gpu", precision="int4"), encoder, **FEEDS)
        assert graph.placement[-2].data_type == data_type


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("has_zero_points", [False, True])
def test_packed_weights_stay_packed(mac, bits, has_zero_points):
    def make(b, x):
        random = np.random.default_rng(0)
        packed, zeros = (random.integers(0, 256, shape, np.uint8) for shape in ((5, 4, 2 * bits), (5, bits // 2)))
        scales = b.constant(noise(5, 4) / 2**bits)
        return b._matmul_packed(x, b.constant(packed), scales, bits, 0, b.constant(zeros) if has_zero_points else None)

    assert_as_reference(on_core_ml(), make, noise(3, 64))
    assert mac.last.operators == ["constexpr_blockwise_shift_scale", "linear"]
