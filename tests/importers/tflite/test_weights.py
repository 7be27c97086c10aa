"""Quantised, float16 and sparse tensors, and the files that we export."""

import numpy as np
import pytest

import webnn_native as webnn

from ...helpers import build, needs, noise
from .models import Writer, assert_as_baseline, baseline, ints, make, on_reference, scales, schema


def integers(type, *shape, low=-100):
    return np.random.default_rng(shape).integers(low, low + 200, shape).astype(type)


def quantized_network(type="int8"):
    w, shift = Writer(), 128 * (type == "uint8")
    steps = np.float32([0.01] if shift else [0.01, 0.02, 0.005, 0.01])

    def result(scale, zero_point):
        return w.tensor(type, quantization=scales(scale, zero_point + shift))

    def weights(*shape, axis=0):
        return w.constant(integers(type, *shape, low=shift - 100), quantization=scales(steps, shift, axis))

    def bias(scale):
        return w.constant(integers("int32", 4), quantization=scales(steps * np.float32(scale)))

    x = w.op("QUANTIZE", w.input(noise(1, 6, 6, 4)), out=result(0.03, 3))
    sliding = {"strideH": 1, "strideW": 1, "fusedActivationFunction": 3}
    x = w.op("CONV_2D", x, weights(4, 1, 1, 4), bias(0.03), out=result(6 / 255, -128), table="Conv2D", **sliding)
    sliding |= {"table": "DepthwiseConv2D", "depthMultiplier": 1, "fusedActivationFunction": 0}
    x = w.op("DEPTHWISE_CONV_2D", x, weights(1, 3, 3, 4, axis=3), bias(6 / 255), out=result(0.2, 5), **sliding)
    w.op("FULLY_CONNECTED", x, weights(4, 4), bias(0.2), out=result(0.5, -9), table="FullyConnected")
    return w


@pytest.mark.parametrize("type", ["int8", "uint8"])
def test_a_quantized_network_is_within_a_step_and_keeps_its_integer_kernels(context, backend, type):
    model = assert_as_baseline(quantized_network(type), atol=1, context=context)
    if backend == "tflite":
        assert all(found.data_type.endswith("int8") for found in model.placement if found.op in ("conv2d", "gemm"))


def test_int16_activations():
    w = Writer()
    x = w.op("QUANTIZE", w.input(noise(3, 4)), out=w.tensor("int16", quantization=scales(1 / 32768)))
    weights = w.constant(integers("int8", 2, 4), quantization=scales(0.01))
    bias = w.constant(np.int64([900000, -700000]), quantization=scales(0.01 / 32768))
    y = w.op(
        "FULLY_CONNECTED", x, weights, bias, out=w.tensor("int16", quantization=scales(2e-4)), table="FullyConnected"
    )
    w.op("DEQUANTIZE", y)
    assert_as_baseline(w, atol=3e-4)


INT16_OPERATORS = [  # With the least input, and the largest result.
    ("EXP", -2, 8, [], {}),
    ("GELU", -2, 2, [], {"table": "Gelu"}),
    ("GELU", -2, 2, [], {"table": "Gelu", "approximate": True}),
    ("LOG", -2, 6, [], {}),
    ("RSQRT", 0, 20, [], {}),
    ("PRELU", -2, 2, [np.arange(-120, 120, 30, dtype=np.int8)], {}),
    ("REDUCE_PROD", 1, 250, [np.int32([3])], {"table": "Reducer"}),
    *(
        ("RESIZE_BILINEAR", -2, 2, [np.int32([50, 7])], {"table": "ResizeBilinear", **options})
        for options in ({}, {"alignCorners": True}, {"halfPixelCenters": True})
    ),
]


@pytest.mark.filterwarnings("ignore::webnn_native.FallbackWarning")
@pytest.mark.parametrize(("code", "least", "largest", "others", "options"), INT16_OPERATORS)
def test_int16_is_within_a_step(context, code, least, largest, others, options):
    w, x, step = Writer(), np.random.default_rng(0).uniform(least, 2, (1, 23, 19, 8)), largest / 32767
    x = w.op("QUANTIZE", w.input(np.float32(x)), out=w.tensor("int16", quantization=scales(2 / 32767)))
    others = [w.constant(a, quantization=scales(1 / 127)) if a.dtype == np.int8 else a for a in others]
    w.op("DEQUANTIZE", w.op(code, x, *others, out=w.tensor("int16", quantization=scales(step)), **options))
    (ours,), (theirs,) = webnn.load(w.content(), context).run(w.feeds).values(), baseline(w.content(), w.feeds).values()
    assert np.abs(np.rint((ours - theirs) / step)).max() <= 1


def test_the_logarithm_of_a_quantized_negative_is_the_least_result(context):
    w = Writer()
    x = w.input(np.int8([-5, 0, 1, 100]), quantization=scales(0.1))
    w.op("LOG", x, out=w.tensor("int8", quantization=scales(0.05, 3)))
    assert_as_baseline(w, context=context)


@pytest.mark.parametrize("steps", [[0.1], [0.1, 0.2, 0.3]])
def test_a_quantized_table_is_read_by_rows(steps):
    w = Writer()
    w.op("EMBEDDING_LOOKUP", w.input(ints(2, 0)), w.constant(integers("int8", 3, 4), quantization=scales(steps)))
    assert assert_as_baseline(w).placement[0].op == "gather"


@pytest.mark.parametrize("code", ["CONV_2D", "EMBEDDING_LOOKUP", "FULLY_CONNECTED"])
def test_weights_between_floats_are_signed(context, code):
    """The inputs lie on the steps that any kernel rounds them to."""
    w, x = Writer(), np.float32([[[[1, 0, 1, 1, 0, 1]]]])
    table = integers("int8", *((4, 1, 1, 6) if code == "CONV_2D" else (4, 6)))
    weights = w.constant(table, type="uint8", quantization=scales(0.01, 7 * (code == "CONV_2D")))
    if code == "EMBEDDING_LOOKUP":
        y = w.op(code, w.input(ints(3, 0)), weights)
    else:
        options = {"table": "Conv2D", "strideH": 1, "strideW": 1} if code == "CONV_2D" else {"table": "FullyConnected"}
        y = w.op(code, w.input(x), weights, noise(4), **options)
    w.graph.outputs = [y, w.op("DEQUANTIZE", weights)]
    assert_as_baseline(w, context=context)


@pytest.mark.parametrize(
    ("code", "others", "options"),
    [
        ("NEG", [], {}),
        ("RESHAPE", [ints(-1)], {}),
        ("PAD", [ints([0, 0], [1, 0], [0, 1], [0, 0])], {}),
        ("MAX_POOL_2D", [], {"table": "Pool2D", "filterHeight": 2, "filterWidth": 2, "strideH": 1, "strideW": 1}),
    ],
)
def test_a_kernel_that_does_not_rescale(code, others, options):
    w = Writer()
    x = w.input(integers("int8", 1, 3, 3, 2), quantization=scales(0.1, 5))
    w.op(code, x, *others, out=w.tensor("int8", quantization=scales(0.3, -9)), **options)
    assert_as_baseline(w)


def sparse_network():
    """A matrix of 4 by 6, in blocks of 2 by 3, of which the first is absent."""
    w = Writer()

    def compressed(segments, indices):
        vectors = {
            "arraySegments": make("Uint8Vector", values=segments),
            "arrayIndices": make("Int32Vector", values=indices),
        }
        return make("DimensionMetadata", format=1, arraySegmentsType=3, arrayIndicesType=1, **vectors)

    rows, inner_rows, inner_columns = (make("DimensionMetadata", denseSize=size) for size in (2, 2, 3))
    levels = [rows, compressed([0, 1, 3], [1, 0, 1]), inner_rows, inner_columns]
    sparsity = make("SparsityParameters", traversalOrder=[0, 1, 2, 3], blockMap=[0, 1], dimMetadata=levels)
    stored = w.constant(noise(18).astype(np.float16), shape=[4, 6], sparsity=sparsity)
    weights = w.op("DEQUANTIZE", w.op("DENSIFY", stored, out="float16"))
    w.op("FULLY_CONNECTED", w.input(noise(2, 6)), weights, -1, table="FullyConnected")
    return w


def test_sparse_float16_weights(context):
    assert_as_baseline(sparse_network(), context=context)


def blockwise_network():
    w, values, steps = Writer(), integers("int8", 2, 64) % 16 - 8, np.float16([[1, 2], [0.5, 4]])
    details = make("BlockwiseQuantization", scales=w.constant(steps), zeroPoints=-1, blockSize=32)
    kind = schema.QuantizationDetails.BlockwiseQuantization
    blocks = make("QuantizationParameters", detailsType=kind, details=details)
    packed = values[:, 0::2] & 15 | values[:, 1::2] << 4
    weights = w.constant(packed, type="int4", shape=[2, 64], quantization=blocks)
    w.op("FULLY_CONNECTED", w.input(np.eye(64, dtype=np.float32)), weights, -1, table="FullyConnected")
    return w, values * steps.repeat(32, axis=1)


def test_int4_weights_in_blocks():
    w, weights = blockwise_network()
    (result,) = on_reference(w.content()).run(w.feeds).values()
    np.testing.assert_allclose(result, weights.T, 1e-6)


@pytest.mark.parametrize(("precision", "error"), [("exact", 1e-5), ("float16", 1e-5), ("int8", 0.02), ("int4", 0.02)])
def test_our_own_files_give_what_baseline_gives(context, backend, precision, error, tmp_path):
    """Only LiteRT itself rounds activations exactly as the baseline does."""

    def network(b, x):
        y = b.relu(b.conv2d(x, b.constant(noise(64, 32, 3, 3) / 16), padding=[1] * 4))
        return b.softmax(b.reshape(y, [64, 64]) @ b.constant(noise(64, 128) / 8), 1)

    graph, feeds = build(needs("reference", precision=precision), network, noise(1, 32, 8, 8))
    graph.export(tmp_path / "m.tflite")
    expected = baseline((tmp_path / "m.tflite").read_bytes(), feeds)["y"]
    result = webnn.load(tmp_path / "m.tflite", context).run(feeds)["y"]
    assert np.linalg.norm(result - expected) <= (1e-5 if backend == "tflite" else error) * np.linalg.norm(expected)
    webnn.load(tmp_path / "m.tflite", context).build().export(tmp_path / "m.onnx")
    converted = webnn.load(tmp_path / "m.onnx", context).run(feeds)["y"]
    assert np.linalg.norm(converted - expected) <= error * np.linalg.norm(expected)


@pytest.mark.parametrize("shape", [(1, 32), (6, 32), (2, 3, 32)], ids=str)
@pytest.mark.parametrize(("type", "zero_point"), [("int8", 0), ("uint8", 120)])
def test_one_scale_for_a_whole_input_survives_export(context, shape, type, zero_point, tmp_path):
    """As `quantize_dynamic` writes a matmul. One outlier makes the rounding of every other row coarse."""
    onnx_models = pytest.importorskip("tests.importers.onnx.models")
    text = f"""g (float{list(shape)} x) => (float{[*shape[:-1], 8]} y) {{
        q, s, z = DynamicQuantizeLinear(x) p = MatMulInteger(q, w, z, wz) f = Cast<to=1>(p) k = Mul(s, ws) y = Mul(f, k)
    }}"""
    weights = {"w": integers(type, 32, 8, low=zero_point - 100), "wz": np.array(zero_point, type)}
    path, x = onnx_models.save(tmp_path, text, **weights, ws=abs(noise(8)) / 100), noise(*shape)
    x.flat[0] = 40
    original = on_reference(path)
    original.build().export(tmp_path / "m.tflite")
    expected = original.run({"x": x})["y"]
    np.testing.assert_allclose(baseline((tmp_path / "m.tflite").read_bytes(), {"x": x})["y"], expected, atol=1e-4)
    np.testing.assert_allclose(webnn.load(tmp_path / "m.tflite", context).run({"x": x})["y"], expected, atol=1e-4)
