"""Each operator beside LiteRT."""

from pathlib import Path

import numpy as np
import pytest

import webnn_native as webnn
from webnn_native.importers.tflite.node import ON_HOST
from webnn_native.importers.tflite.operators import LOWERINGS

from ...helpers import floats, noise
from .models import Writer, assert_as_baseline, baseline, ints

X, Y, IMAGE = noise(2, 3, 4) * 3, noise(3, 4), noise(2, 5, 6, 4)
WHOLE, SIGNED = ints([7, -7, 6], [-6, 1, 0]), ints(2, 2, -4)
SEGMENTS = ("MAX", "MIN", "PROD", "SUM")
ONE = np.int32(1)
STRIDED = {"strideH": 2, "strideW": 3}


def case(code, *inputs, fed=1, **options):
    """The first `fed` inputs are the model's, or those that a tuple lists. The rest are constants."""
    return code, inputs, range(fed) if isinstance(fed, int) else fed, options


def sliced(begin, end, strides, **masks):
    return case("STRIDED_SLICE", X, ints(*begin), ints(*end), ints(*strides), table="StridedSlice", **masks)


UNARY = "ABS CEIL COS ELU EXP FLOOR HARD_SWISH LOGISTIC LOG_SOFTMAX NEG RELU RELU6 RELU_0_TO_1 RELU_N1_TO_1 ROUND SIGN"
CASES = [
    *(case(code, X) for code in [*UNARY.split(), "SIN", "SQUARE", "TANH", "ZEROS_LIKE"]),
    *(case(code, abs(X)) for code in ("LOG", "RSQRT", "SQRT")),
    *(case(code, X, Y) for code in ("FLOOR_DIV", "FLOOR_MOD", "MAXIMUM", "MINIMUM", "PRELU", "SQUARED_DIFFERENCE")),
    *(case(code, WHOLE, SIGNED, out="int32") for code in ("FLOOR_DIV", "FLOOR_MOD")),
    *(
        case(code.upper(), X, Y, table=code, fusedActivationFunction=activation)
        for activation, code in enumerate(["Add", "Sub", "Mul", "Div"])
    ),
    case("DIV", WHOLE, SIGNED, out="int32", table="Div"),
    case("POW", abs(X), Y),
    case("ADD_N", X, X, X),
    *(
        case(code, WHOLE, ints(7, 1, 0), out="bool")
        for code in ("EQUAL", "GREATER", "GREATER_EQUAL", "LESS", "LESS_EQUAL", "NOT_EQUAL")
    ),
    *(case(code, X > 0, Y > 0, out="bool") for code in ("LOGICAL_AND", "LOGICAL_OR")),
    case("LOGICAL_NOT", X > 0, out="bool"),
    case("SELECT", np.array([True, False]), X, -X),
    case("SELECT_V2", Y > 0, X, floats(5)),
    *(case("CAST", X, out=type) for type in ("bool", "int32", "float16")),
    case("BITCAST", WHOLE, out="uint32"),
    case("DEQUANTIZE", X.astype(np.float16)),
    case("FAKE_QUANT", X, table="FakeQuant", min=-1.3, max=2.0, numBits=4),
    *(case("GELU", X, table="Gelu", approximate=approximate) for approximate in (False, True)),
    case("LEAKY_RELU", X, table="LeakyRelu", alpha=0.3),
    case("SOFTMAX", X, table="Softmax", beta=0.5),
    case("L2_NORMALIZATION", X * floats([1, 0])[:, None, None], table="L2Norm"),
    case("LOCAL_RESPONSE_NORMALIZATION", IMAGE, table="LocalResponseNormalization", radius=1, bias=2, alpha=3, beta=1),
    *(
        case(code, X, ints(-1, 0, 2), table="Reducer", keepDims=code == "SUM")
        for code in ("MEAN", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD", "SUM")
    ),
    *(case(code, X > -2, ONE, out="bool", table="Reducer") for code in ("REDUCE_ALL", "REDUCE_ANY")),
    case("MEAN", WHOLE, ONE, out="int32", table="Reducer"),
    case("ARG_MAX", X, np.int32(-1), out="int64", table="ArgMax", outputType=4),
    case("ARG_MIN", X, ONE, out="int32", table="ArgMin", outputType=2),
    case("TOPK_V2", X, np.int32(2), out=["float32", "int32"]),
    case("CUMSUM", X, ONE, table="Cumsum", exclusive=True, reverse=True),
    *(
        case("CONV_2D", IMAGE, noise(6, 2, 3, channels), noise(6), table="Conv2D", padding=padding, **STRIDED)
        for padding, channels in ((0, 4), (1, 2))
    ),
    case(
        "DEPTHWISE_CONV_2D", IMAGE, noise(1, 2, 3, 8), noise(8),
        table="DepthwiseConv2D", depthMultiplier=2, strideH=1, strideW=1, dilationHFactor=3, fusedActivationFunction=3,
    ),
    *(
        case(
            "TRANSPOSE_CONV", ints(2, *size, 3), noise(3, 3, 2, 4), IMAGE, noise(3),
            fed=[2], table="TransposeConv", padding=padding, **STRIDED,
        )
        for padding, size in ((0, (10, 18)), (0, (9, 17)), (1, (11, 17)), (1, (12, 19)))
    ),
    *(
        case(code, IMAGE, table="Pool2D", filterHeight=3, filterWidth=4, **STRIDED)
        for code in ("AVERAGE_POOL_2D", "L2_POOL_2D", "MAX_POOL_2D")
    ),
    *(
        case(code, IMAGE, ints(*size), table=table, **options)
        for code, table in (("RESIZE_BILINEAR", "ResizeBilinear"), ("RESIZE_NEAREST_NEIGHBOR", "ResizeNearestNeighbor"))
        for options in ({}, {"alignCorners": True}, {"halfPixelCenters": True})
        for size in ((10, 18), (9, 3))
    ),
    case("DEPTH_TO_SPACE", noise(2, 3, 2, 8), table="DepthToSpace", blockSize=2),
    case("SPACE_TO_DEPTH", noise(2, 4, 6, 3), table="SpaceToDepth", blockSize=2),
    case("SPACE_TO_BATCH_ND", IMAGE, ints(2, 3), ints([1, 0], [2, 1])),
    case("BATCH_TO_SPACE_ND", noise(12, 2, 3, 2), ints(2, 3), ints([1, 0], [2, 1])),
    case("BATCH_TO_SPACE_ND", noise(4, 3, 2), ints(2), ints([0, 1])),
    *(case("FULLY_CONNECTED", X, Y, noise(3), table="FullyConnected", keepNumDims=keep) for keep in (False, True)),
    case("FULLY_CONNECTED", X, noise(5, 12), -1, table="FullyConnected", fusedActivationFunction=1),
    case("BATCH_MATMUL", X, noise(5, 3), fed=2, table="BatchMatMul", adjX=True, adjY=True),
    case("RESHAPE", X, ints(-1, 6)),
    case("RESHAPE", X, table="Reshape", newShape=[4, -1]),
    case("EXPAND_DIMS", X, np.int32(-1)),
    *(case("SQUEEZE", noise(1, 3, 1), table="Squeeze", squeezeDims=axes) for axes in ([], [-1])),
    case("TRANSPOSE", X, ints(2, 0, 1)),
    case("REVERSE_V2", X, ints(-1)),
    case("REVERSE_SEQUENCE", X, ints(3, 2), fed=2, table="ReverseSequence", seqDim=2),
    case("CONCATENATION", X, noise(2, 1, 4), table="Concatenation", axis=-2),
    case("PACK", X, -X, table="Pack", valuesCount=2, axis=-1),
    case("UNPACK", X, out=["float32"] * 3, table="Unpack", num=3, axis=1),
    case("SPLIT", np.int32(-1), X, fed=[1], out=["float32"] * 2, table="Split", numSplits=2),
    case("SPLIT_V", X, ints(1, -1), np.int32(2), out=["float32"] * 2, table="SplitV", numSplits=2),
    case("TILE", X, ints(1, 2, 3)),
    case("BROADCAST_TO", Y, ints(2, 3, 4)),
    case("BROADCAST_ARGS", ints(2, 1, 4), ints(3, 1), out="int32"),
    case("FILL", ints(2, 3), floats(1.5), fed=[1]),
    case("PAD", Y, ints([1, 0], [2, 3])),
    case("PADV2", Y, ints([1, 0], [2, 3]), floats(7)),
    *(case("MIRROR_PAD", Y, ints([1, 0], [2, 3]), table="MirrorPad", mode=mode) for mode in (0, 1)),
    case("SHAPE", X, out="int32", table="Shape", outType=2),
    case("RANK", X, out="int32"),
    case("RANGE", np.int32(7), np.int32(-2), np.int32(-3), out="int32"),
    case("RANGE", floats(0.5), floats(2), floats(0.4), fed=0),
    case("SLICE", X, ints(0, 1, 1), ints(-1, 2, -1)),
    sliced([0, -2, 1], [9, 3, -1], [1, 1, 1]),
    sliced([1, 2, 3], [0, 0, -9], [1, -1, -2], shrinkAxisMask=1),
    sliced([0, 0, 1], [0, 0, 0], [1, 1, 2], ellipsisMask=1, newAxisMask=2, endMask=4),
    sliced([-1, 1], [0, 2], [1, -1], shrinkAxisMask=1, beginMask=2, endMask=2),
    sliced([0, 1, 1], [1, 2, 2], [1, 1, 1], offset=True),
    sliced([0, 2], [2, 1], [1, 1]),
    case("DYNAMIC_UPDATE_SLICE", X, noise(2, 2, 1), ints(0, 5, 2), fed=3),
    case("GATHER", X, ints([2, 0]), fed=2, table="Gather", axis=-1),
    case("GATHER", X, ints([2, 0], [1, 3]), fed=2, table="Gather", axis=2, batchDims=1),
    case("GATHER_ND", X, ints([1, 2], [0, 0])),
    case("EMBEDDING_LOOKUP", ints(2, 0), Y),
    case("ONE_HOT", ints([2, -1, 0]), np.int32(3), floats(2), floats(-1), table="OneHot", axis=1),
    case("SCATTER_ND", ints([1, 0], [0, 2], [1, 0]), Y, ints(2, 3, 4), fed=2),
    *(case(f"UNSORTED_SEGMENT_{kind}", Y, ints(2, -1, 2), np.int32(3), fed=2) for kind in SEGMENTS),
    case("UNSORTED_SEGMENT_MAX", ints(0, 1, 2, 3), ints(2, -1, 2, 0), np.int32(3), fed=[1], out="int32"),
]  # fmt: skip


def written(code, inputs, fed, options):
    w = Writer()
    w.op(code, *(w.input(np.asarray(x)) if index in fed else x for index, x in enumerate(inputs)), **options)
    return w


@pytest.mark.parametrize("case", CASES, ids=[case[0] for case in CASES])
def test_an_operator_is_as_baseline(case):
    assert_as_baseline(written(*case))


DIVIDENDS = floats([1, 1.7e8, 123456.7, 5, -5, 0.3, -6, 3.4e38, -1e-30, 2**24])
DIVISORS = floats([0.1, 60, 2 * np.pi, np.inf, np.inf, -0.1, 3, 1e-3, 1e5, 7])
FAR = floats([-1e10, -300.5, -1.5, 127.9, 255.5, 2**31 - 128, 2**31, 1e10, np.inf, -np.inf, np.nan])
EXACT = [
    *(case(code, DIVIDENDS, DIVISORS, fed=fed) for code in ("FLOOR_DIV", "FLOOR_MOD") for fed in (1, 2)),
    *(case("CAST", FAR, out=type) for type in ("int8", "uint8", "int32", "uint32")),
    *(case("RANGE", *floats(given), fed=0) for given in ([0, 1, 0.01], [1000, 0, -0.1], [1, 1.3, 0.1])),
    sliced([0, 2], [2, 1], [1, 1]),
    case("SCATTER_ND", ints([1], [0], [1]), np.int8([100, -5, 100]), ints(3), fed=2, out="int8"),
    case("MAX_POOL_2D", IMAGE, table="Pool2D", filterHeight=2, filterWidth=2, fusedActivationFunction=4, **STRIDED),
]


@pytest.mark.parametrize("case", EXACT, ids=[case[0] for case in EXACT])
@pytest.mark.filterwarnings("ignore::webnn_native.FallbackWarning")
def test_no_digit_differs_from_baseline(backend, case):
    w = written(*case)
    results = webnn.load(w.content(), webnn.create_context(backend=backend, device="cpu")).run(w.feeds)
    np.testing.assert_array_equal(*results.values(), *baseline(w.content(), w.feeds).values(), strict=True)


def test_every_operator_has_a_case_and_is_in_the_manual():
    page = (Path(__file__).parents[3] / "docs" / "tflite.md").read_text()
    assert [code for code in (*LOWERINGS, *ON_HOST) if code.isupper() and f"`{code}`" not in page] == []
    elsewhere = {"DENSIFY", "QUANTIZE", "UNIDIRECTIONAL_SEQUENCE_LSTM"}
    assert {case[0] for case in CASES} | elsewhere == set(LOWERINGS)


def lstm(plain):
    w, width = Writer(), 5 if plain else 2

    def gates(*shape):
        return [noise(*shape, seed=gate) if plain or gate else -1 for gate in range(4)]

    x = w.input(X)
    peepholes, projection = ([-1] * 3, [-1] * 2) if plain else (gates(5)[:3], [noise(2, 5), noise(2)])
    states = [w.tensor(shape=[2 if plain else 3, size], isVariable=True) for size in (width, 5)]
    options = {"fusedActivationFunction": 4, "cellClip": 0.8, "projClip": 1.0, "timeMajor": not plain}
    inputs = [x, *gates(5, 4), *gates(5, width), *peepholes, *gates(5), *projection, *states]
    w.op("UNIDIRECTIONAL_SEQUENCE_LSTM", *inputs, table="UnidirectionalSequenceLSTM", **options)
    return w


@pytest.mark.parametrize("variant", ["plain", "coupled gates, peepholes and a projection"])
def test_lstm(variant):
    w = lstm(variant == "plain")
    assert_as_baseline(w, [w.feeds] * 2)
