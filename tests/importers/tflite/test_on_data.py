"""Branches, loops and sizes that depend on data, and inputs at sizes that the file does not declare."""

import numpy as np
import pytest

import webnn_native as webnn
from webnn_native.importers.tflite import control_flow

from ...helpers import floats, noise, require_installed
from .models import Writer, assert_as_baseline, baseline, ints, on_reference, scales
from .test_files import counted_loop

flexbuffers = pytest.importorskip("flatbuffers.flexbuffers")
pytestmark = pytest.mark.filterwarnings("ignore::webnn_native.FallbackWarning")


@pytest.fixture
def context(backend):
    """With fallback, as users have it."""
    return webnn.create_context(backend=backend, device="cpu", threads=1)


@pytest.fixture(params=["onnxruntime", "onnx.reference"])
def host(request, monkeypatch):
    if request.param == "onnxruntime":
        require_installed("onnxruntime")
    else:
        monkeypatch.setattr("webnn_native.backends.host.has_runtime", lambda: False)


def total(w, x):
    return w.op("SUM", w.op("RESHAPE", x, ints(-1)), ints(0), table="Reducer")


@pytest.mark.parametrize("size", [3, 100])
def test_a_branch_on_data(context, size):
    w = Writer()
    x = w.input(noise(size), dynamic=[0], name="x")
    is_positive = w.op("GREATER", total(w, x), floats(0), out="bool")
    y = w.op("IF", is_positive, x, table="If", thenSubgraphIndex=1, elseSubgraphIndex=2)
    w.op("NEG", y)
    for repeats in (1, 2):
        w.begin()
        w.op("TILE", w.op("EXP", w.input(noise(size), dynamic=[0])), ints(repeats))
    feeds = [{"x": sign * abs(noise(length))} for length in (size, 5) for sign in (1, -1)]
    assert_as_baseline(w, feeds, context=context)


def greedy_decoder():
    """It appends the best token to its list until that is 0, or the list is long. Its table goes round unchanged."""
    w, table = Writer(), np.eye(5, dtype=np.float32)[[0, 0, 1, 2, 4]]

    def carried(add):
        return add("int32", []), add("int32", [1], shapeSignature=[-1]), add("float32", [5, 5])

    def begin():
        w.begin()
        w.graph.inputs = list(carried(w.tensor))
        count, tokens, _ = w.graph.inputs
        end = w.op("RESHAPE", count, ints(1), out="int32")
        last = w.op("STRIDED_SLICE", tokens, end, end, ints(1), out="int32", table="StridedSlice", shrinkAxisMask=1)
        return *w.graph.inputs, last

    results = list(carried(w.tensor))
    first = w.input(ints(3), name="first")
    w.op("WHILE", np.int32(0), first, table, out=results, table="While", condSubgraphIndex=1, bodySubgraphIndex=2)
    w.graph.outputs = results[:2]
    count, _, _, last = begin()
    tests = w.op("NOT_EQUAL", last, np.int32(0), out="bool"), w.op("LESS", count, np.int32(6), out="bool")
    w.op("LOGICAL_AND", *tests, out="bool")
    count, tokens, weights, last = begin()
    logits = w.op("GATHER", weights, w.op("RESHAPE", last, ints(1), out="int32"), table="Gather")
    best = w.op("ARG_MAX", logits, np.int32(1), out="int32", table="ArgMax", outputType=2)
    longer = w.op("CONCATENATION", tokens, best, out="int32", table="Concatenation")
    w.graph.outputs = [w.op("ADD", count, np.int32(1), out="int32", table="Add"), longer, weights]
    return w


def test_a_loop_whose_list_grows_until_its_data_ends_it(context):
    assert_as_baseline(greedy_decoder(), [{"first": ints(token)} for token in (3, 0, 4, 1)], context=context)


def test_one_graph_cannot_loop_on_data():
    w = greedy_decoder()
    w.model.subgraphs[0].tensors[w.model.subgraphs[0].inputs[0]].shape = [100]
    w.model.subgraphs[0].tensors[w.model.subgraphs[0].inputs[0]].shapeSignature = [100]
    with pytest.raises(webnn.NotSupportedError, match=r"WHILE .* depends on data.*fallback=False"):
        on_reference(w.content()).build()


def test_a_loop_that_is_too_long_to_unroll_stays_a_loop(monkeypatch):
    monkeypatch.setattr(control_flow, "MAX_UNROLLED_OPERATORS", 12)
    assert any(site.op == "WHILE" for site in assert_as_baseline(counted_loop()).placement)


X = noise(4, 5)


@pytest.mark.parametrize(
    ("code", "inputs", "options"),
    [
        ("SLICE", (X, [1, 2], ints(2, -1)), {}),
        ("SLICE", (X, ints(1, 2), [0, 2]), {}),
        ("STRIDED_SLICE", (X, [-1, 3], [0, 0], ints(1, -2)), {"shrinkAxisMask": 1, "endMask": 2}),
        ("STRIDED_SLICE", (X, [3], [-1], ints(2)), {"beginMask": 1}),
        ("RESHAPE", (X, [2, -1, 5]), {}),
        ("FILL", ([2, 3], floats(4)), {}),
        ("BROADCAST_TO", (X, [2, 4, 5]), {}),
        ("TILE", (X, [2, 1]), {}),
        ("PADV2", (X, [[1, 2], [0, 3]], floats(4)), {}),
        ("RANGE", (np.int32(7), -2, np.int32(-3)), {"out": "int32"}),
        ("RANGE", (floats(0), 1.0, floats(0.01)), {}),
        ("WHERE", ([[0, 3], [1, 0]],), {"out": "int64"}),
    ],
)
@pytest.mark.parametrize("declared", [(), (1, 1)], ids=["undeclared", "declared wrongly"])
def test_a_size_from_data(host, code, inputs, options, declared):
    w, options = Writer(), dict(options)

    def from_data(value):
        """The largest of many copies."""
        many = np.stack([np.array(value, np.float32 if isinstance(value, float) else np.int32)] * 70)
        return w.op("REDUCE_MAX", w.input(many), ints(0), out=many.dtype.name, table="Reducer")

    given = [x if isinstance(x, np.ndarray | np.generic) else from_data(x) for x in inputs]
    y = w.tensor(type := options.pop("out", "float32"), () if code == "SLICE" else declared)  # LiteRT trusts a SLICE's.
    w.op(code, *given, out=y, table="StridedSlice" if options else None, **options)
    w.op("NEG", y, out=type)
    assert_as_baseline(w)


@pytest.mark.parametrize("type", ["float32", "int32"])
def test_the_largest_of_the_unique_values(host, type):
    w = Writer()
    x = w.input((noise(100) * 3).round().astype(type))
    values = w.op("UNIQUE", x, out=[type, "int32"], table="Unique", idxOutType=2)
    places = w.graph.outputs[1]
    w.op(
        "TOPK_V2",
        values,
        w.op("ARG_MAX", values, np.int32(0), out="int32", table="ArgMax", outputType=2),
        out=[type, "int32"],
    )
    w.graph.outputs = [*w.graph.outputs, values, places]
    assert_as_baseline(w)


def test_the_mean_of_no_rows(context):
    w = Writer()
    x = w.input(noise(100), name="x")
    rows = w.op("GATHER_ND", x, w.op("WHERE", w.op("GREATER", x, floats(0), out="bool"), out="int64"))
    w.op("MEAN", rows, ints(0), table="Reducer")
    assert_as_baseline(w, [w.feeds, {"x": -abs(noise(100))}], context=context)


@pytest.mark.parametrize("version", [4, 5])
@pytest.mark.parametrize("least", [0.0, 1.5, 9.0])
def test_non_max_suppression(host, version, least):
    """On a grid, some overlaps equal the threshold."""
    w, corners = Writer(), np.random.default_rng(0).integers(0, 4, (40, 2))
    inputs = w.input(np.float32(np.hstack([corners, corners + 3]))), w.input(noise(40)), np.int32(12), floats(0.5)
    sigma, out = ([floats(0)], ["int32", "float32", "int32"]) if version == 5 else ([], ["int32", "int32"])
    w.op(f"NON_MAX_SUPPRESSION_V{version}", *inputs, floats(least), *sigma, out=out)
    assert_as_baseline(w)


def detector(quantized=False, classes=3, background=1, ties=False, **options):
    w, random = Writer(), np.random.default_rng(0)
    anchors = np.hstack([random.uniform(0.2, 0.8, (60, 2)), random.uniform(0.2, 0.4, (60, 2))]).astype(np.float32)
    # Scores in 256ths meet the threshold, and tie, exactly.
    levels = [random.permutation(256)[: classes + background] for _ in range(60)]
    levels = np.array(levels) // 32 * 32 if ties else levels
    scores, boxes = np.uint8([levels]), random.integers(0, 256, (1, 60, 6), np.uint8)
    if quantized:
        inputs = [w.input(boxes, quantization=scales(1 / 64, 128)), w.input(scores, quantization=scales(1 / 256))]
        inputs.append(w.constant(np.uint8(anchors * 255), quantization=scales(1 / 255)))
    else:
        inputs = [w.input(np.float32(boxes / 64 - 2)), w.input(np.float32(scores / 256)), anchors]
    w.op("CUSTOM", *inputs, out=["float32"] * 4, custom="TFLite_Detection_PostProcess")
    defaults = {"max_detections": 10, "max_classes_per_detection": 1, "num_classes": classes}
    defaults |= {"nms_score_threshold": 0.5, "nms_iou_threshold": 0.3, "y_scale": 10.0, "x_scale": 9, "h_scale": 5.0}
    w.graph.operators[0].customOptions = list(flexbuffers.Dumps(defaults | {"w_scale": 4.0} | options))
    return w


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"quantized": True},
        {"max_classes_per_detection": 2, "background": 0},
        {"max_detections": 50, "nms_score_threshold": 240 / 256, "nms_iou_threshold": 1.0},
        {"nms_score_threshold": 2.0},
        {"classes": 1},
        {"classes": 40, "ties": True},
        {"use_regular_nms": True, "max_detections": 25, "ties": True},
        {"use_regular_nms": True, "max_detections": 25, "quantized": True},
        {"use_regular_nms": True, "detections_per_class": 2},
        {"use_regular_nms": True, "nms_score_threshold": 2.0},
    ],
    ids=str,
)
def test_detection_postprocess(host, options):
    w = detector(**options)
    ours, theirs = (
        list(found.values()) for found in (on_reference(w.content()).run(w.feeds), baseline(w.content(), w.feeds))
    )
    rows = int(theirs[3].item()) * options.get("max_classes_per_detection", 1)
    assert ours[3] == theirs[3]
    for got, expected in zip(ours[:3], theirs[:3]):
        expected[:, rows:] = 0  # LiteRT may leave them unwritten.
        np.testing.assert_allclose(got, expected, atol=1e-6, strict=True)


@pytest.mark.parametrize("options", [{"nms_iou_threshold": 0.0}, {"num_classes": 9}, {"max_detections": 0}])
def test_detection_options_that_make_no_sense(options):
    with pytest.raises(webnn.OperationError, match="Detection_PostProcess"):
        on_reference(detector(**options).content())


@pytest.mark.parametrize("stride", [1, 2])
def test_an_input_at_sizes_that_the_file_does_not_declare(context, stride):
    w = Writer()
    x = w.input(noise(1, 8, 8, 3), name="x")
    w.op("CONV_2D", x, noise(4, 3, 3, 3), noise(4), table="Conv2D", strideH=stride, strideW=stride)
    shapes = (1, 11, 6, 3), (1, 8, 8, 3), (3, 8, 9, 3), (1, 5, 4, 3)
    model = assert_as_baseline(w, [{"x": noise(*shape)} for shape in shapes], context=context)
    assert model.inputs["x"].shape == (1, 8, 8, 3)
    assert model.build(inputs={"x": noise(2, 4, 4, 3)}).inputs["x"].shape == (2, 4, 4, 3)
    with pytest.raises(TypeError, match=r"'x' must have the shape \[1, 8, 8, 3\]; got \[1, 3, 8, 8\]"):
        model.run({"x": noise(1, 3, 8, 8)})


def test_a_size_that_the_user_fixed_stays_fixed():
    w = Writer()
    w.op("NEG", w.input(noise(1, 3), dynamic=[0], name="x"))
    with pytest.raises(TypeError, match="must have the shape"):
        on_reference(w.content(), dims={"batch": 2}).run({"x": noise(4, 3)})
