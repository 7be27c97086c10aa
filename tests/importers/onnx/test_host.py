"""What WebNN cannot express: steps on the host, branches and loops, each on both hosts."""

import _thread
import pickle
import threading

import numpy as np
import onnx
import pytest

import webnn_native as webnn
from webnn_native.backends import host
from webnn_native.importers.onnx import operators

from ...helpers import needs
from .models import assert_matches_baseline, assert_same, baseline, floats, parse, save

pytestmark = pytest.mark.filterwarnings("ignore::webnn_native.FallbackWarning")

PICKED = """g (float[n, 4] x) => (float[k, 2] y) {
    scores = ReduceSum<keepdims=0>(x, one) kept = Greater(scores, zero)
    [pick] rows = Compress<axis=0>(x, kept)
    [dense] y = MatMul(rows, w)
}"""
WEIGHTS = {"one": [1], "zero": np.float32(0), "w": floats(4, 2)}


@pytest.fixture(params=["onnxruntime", "onnx.reference"])
def either_host(request, monkeypatch):
    if request.param == "onnx.reference":
        monkeypatch.setattr(host, "has_runtime", lambda: False)
    return webnn.create_context(backend="reference")


def on_host(model):
    return [record.op for record in model.placement if record.backend == "host"]


@pytest.mark.parametrize("repeats", [1, 2])
def test_a_race_survives_sizes_that_only_the_data_ties_together(tmp_path, repeats):
    text = """g (float[n] x, float[n] y) => (float[k] z) {
        in_x = Greater(x, zero) in_y = Greater(y, zero)
        a = Compress(x, in_x) b = Compress(y, in_y) more = Tile(a, repeats) z = Div(more, b)
    }"""
    x, y = np.float32(np.arange(16) < 6), np.float32(np.arange(16) < 6 * repeats) * 4
    model = webnn.load(save(tmp_path, text, zero=np.float32(0), repeats=[repeats]), needs("fastest"))
    np.testing.assert_array_equal(model.run({"x": x, "y": y})["z"], np.full(6 * repeats, 0.25))


def test_only_what_webnn_lacks_is_on_the_host(context, backend, tmp_path):
    feeds = [{"x": floats(5, 4)}, {"x": -np.abs(floats(3, 4))}, {"x": floats(0, 4)}, {"x": floats(9, 4)}]
    model = assert_matches_baseline(context, save(tmp_path, PICKED, **WEIGHTS), *feeds)
    placed = {record.label: record for record in model.placement}
    assert list(placed) == ["scores", "kept", "pick", "dense"]
    assert (placed["pick"].backend, placed["pick"].reason) == ("host", "fallback: WebNN has no Compress")
    assert placed["dense"].backend == backend
    assert model.outputs["y"].shape == ("k", 2)


def test_one_warning_and_no_graph(reference, tmp_path):
    path = save(tmp_path, PICKED, **WEIGHTS)
    with pytest.warns(webnn.FallbackWarning, match="host.*Compress") as caught:
        model = webnn.load_onnx(path, reference)
        model.warmup({"x": floats(2, 4)})
        model.run({"x": floats(3, 4)})
    assert len(caught) == 1
    with pytest.raises(webnn.NotSupportedError, match=r"Compress \(1, such as 'pick'\).*outputs=\['kept'\]"):
        model.build()
    with pytest.raises(webnn.NotSupportedError, match="Compress"):
        webnn.load_onnx(path, webnn.create_context(backend="reference", fallback=False))


def test_a_host_step_is_plain_data(reference, tmp_path):
    model = webnn.load_onnx(save(tmp_path, PICKED, **WEIGHTS), reference)
    steps = model._live()[1]._translated.general.steps
    (step,) = (step for step in steps if type(step).__name__ == "HostStep")
    assert b"onnx." not in pickle.dumps(step)


def test_what_nothing_can_run_is_listed(either_host, tmp_path):
    text = "g (float[2] x) => (float[2] y) { a = Relu(x) b = local.First(a) c = local.Second(b) y = local.First(c) }"
    with pytest.raises(webnn.NotSupportedError, match=r"(?s)local.First.*local.Second \(1.*outputs=\['a'\]"):
        webnn.load_onnx(save(tmp_path, text), either_host)


BODIES = {
    "float64": "d = Cast<to=11>(x) e = Exp(d) s = ReduceSum(e, one) y = Cast<to=1>(s)",
    "int16": "d = Cast<to=5>(x) e = Add(d, d) f = Cast<to=1>(e) y = Relu(f)",
    "a mask": """m = Greater(x, zero) i = NonZero(m) t = Transpose(i) v = GatherND(x, t) u = Neg(v)
        y = ScatterND(x, t, u)""",
    "a range on data": "m = ReduceL1<keepdims=0>(x) r = Range(zero, m, step) y = Sqrt(r)",
    "a reshape on data": "a = ArgMax<axis=1, keepdims=0>(x) s = Unique(a) z = Shape(s) e = Expand(zero, z) y = Exp(e)",
    "sizes that broadcast": """m = Greater(x, zero) i = NonZero(m) top = ReduceMax(x) t = Equal(x, top) j = NonZero(t)
        d = Sub(j, i) y = Cast<to=1>(d)""",
    "a wrong guess before a step": """m = Greater(x, zero) i = NonZero(m) top = ReduceMax(x) t = Equal(x, top)
        j = NonZero(t) d = Sub(j, i) s = Shape(d) a = Expand(j, s) b = Expand(i, s) y = Concat<axis=0>(a, b)""",
    "a branch": """m = ReduceSum<keepdims=0>(x) c = Greater(m, zero) t = Relu(x) r = If(c) <
        then_branch = a () => (float[] r) { r = MatMul(t, w) },
        else_branch = b () => (float[] r) { r = Concat<axis=0>(x, t) }> y = Neg(r)""",
    "branches of two ranks": """m = ReduceSum<keepdims=0>(x) c = Greater(m, zero) r = If(c) <
        then_branch = a () => (float[] r) { r = Identity(m) },
        else_branch = b () => (float[] r) { r = Identity(w) }> y = Neg(r)""",
    "a loop that grows": """s = Shape<end=1>(x) n = Squeeze(s) y = Loop(n, , x) <body = l (int64 i, bool c, float[] v)
        => (bool go, float[] u) { go = Identity(c) h = Tanh(v) u = Concat<axis=0>(h, x) }>""",
    "a while loop": """m = ReduceL1<keepdims=0>(x) c = Greater(m, step) l, y = Loop(, c, m) <body = l (int64 i, bool c,
        float v) => (bool go, float u, float[n, 4] row) { u = Sub(v, step) go = Greater(u, step) row = Mul(x, u) }>""",
    "a loop that fills a sequence": """s = Shape<end=1>(x) n = Squeeze(s) e = SequenceEmpty<dtype=1>()
        all = Loop(n, , e) <body = l (int64 i, bool c, seq(float[]) v) => (bool go, seq(float[]) u) {
            go = Identity(c) row = Gather(x, i) h = MatMul(row, w) u = SequenceInsert(v, h) }>
        j = ConcatFromSequence<axis=0, new_axis=1>(all) y = Relu(j)""",
    "a scan": """first = ReduceSum<keepdims=0>(x, one) last, y = Scan<num_scan_inputs=1, scan_input_axes=[1],
        scan_input_directions=[1], scan_output_axes=[-1], body = s (float[] state, float[] column)
        => (float[] next, float[] out) { next = Add(state, column) out = Tanh(next) }>(first, x)""",
    "a sequence": "s = SplitToSequence(x) t = SequenceErase(s) y = ConcatFromSequence<axis=1>(t)",
}


@pytest.mark.parametrize("name", BODIES)
def test_against_baseline(either_host, tmp_path, name):
    path = save(tmp_path, f"g (float[n, 4] x) => (y) {{ {BODIES[name]} }}", step=np.float32(1.5), **WEIGHTS)
    model = assert_matches_baseline(either_host, path, {"x": floats(3, 4) + 1}, {"x": floats(5, 4) - 0.5})
    assert on_host(model)


def test_bodies_are_compiled(context, backend, tmp_path):
    path = save(tmp_path, f"g (float[n, 4] x) => (y) {{ {BODIES['a loop that fills a sequence']} }}", **WEIGHTS)
    model = assert_matches_baseline(context, path, {"x": floats(3, 4)})
    assert {r.backend for r in model.placement if r.op in ("matmul", "relu")} == {backend}
    assert "Loop" in on_host(model)


def test_a_loop_of_no_iterations(reference, tmp_path):
    path = save(tmp_path, f"g (float[n, 4] x) => (y) {{ {BODIES['a while loop']} }}", step=np.float32(99))
    assert webnn.load_onnx(path, reference).run({"x": floats(3, 4)})["y"].shape == (0, 3, 4)


@pytest.mark.usefixtures("interruptible")
def test_an_endless_loop_yields_to_ctrl_c(reference, tmp_path):
    text = """g (float[2] x) => (float[2] y) {
        y = Loop(, , x) <body = l (int64 i, bool c, float[2] v) => (bool c, float[2] u) { u = Neg(v) }> }"""
    model = webnn.load_onnx(save(tmp_path, text), reference)
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.1, _thread.interrupt_main).start()
        model.run({"x": floats(2)})


NEEDS_NO_HOST = {
    "unbind": "s = SplitToSequence<axis=1, keepdims=0>(x) a = SequenceAt(s, last) y = Relu(a)",
    "stack": "r = Relu(x) s = SequenceConstruct(x, r) y = ConcatFromSequence<axis=-1, new_axis=1>(s)",
    "a test in float64": "d = Cast<to=11>(x) a = Greater(d, third) b = LessOrEqual(third, d) y = Xor(a, b)",
    "a constant": "i = NonZero(one) j = Squeeze(i) y = Gather(x, j)",
    "arange": "s = Shape<end=1>(x) o = ConstantOfShape<value=int64[1]{1}>(s) y = NonZero(o)",
}


@pytest.mark.parametrize("name", NEEDS_NO_HOST)
def test_what_needs_no_data_is_simplified(tmp_path, name):
    path = save(tmp_path, f"g (float[n, 4] x) => (y) {{ {NEEDS_NO_HOST[name]} }}", last=-1, one=[1], third=1 / 3)
    x = np.float32(1 / 3) + np.float32([[0, 3e-8, -3e-8, 1]] * 2)
    assert_matches_baseline(webnn.create_context(backend="reference", fallback=False), path, {"x": x})


@pytest.mark.parametrize("centred", [0, 1])
def test_suppression(either_host, tmp_path, centred):
    text = f"""g (float[2, n, 4] boxes, float[2, 3, n] scores) => (int64[k, 3] y) {{
        y = NonMaxSuppression<center_point_box={centred}>(boxes, scores, most, overlap, least) }}"""
    path = save(tmp_path, text, most=[9], overlap=np.float32([0.2]), least=np.float32([0.1]))
    assert_matches_baseline(either_host, path, {"boxes": np.abs(floats(2, 40, 4)), "scores": floats(2, 3, 40)})


def test_a_classifier_of_strings_with_maps(either_host, tmp_path):
    text = """g (string[n] words, double[n, 2] x) => (seq(map(string, float)) odds, string[n] same) {
        i = ai.onnx.ml.LabelEncoder<keys_strings=["é", "b"], values_floats=[1.0, 2.0], default_float=0.0>(words)
        column = Unsqueeze(i, one) f = Cast<to=1>(x) sum = Mul(f, column) p = Softmax(sum)
        odds = ai.onnx.ml.ZipMap<classlabels_strings=["no", "yes"]>(p) same = Identity(words) }"""
    proto = parse(text, one=[1])
    proto.opset_import.add(domain="ai.onnx.ml", version=2)
    onnx.save(proto, path := tmp_path / "model.onnx")
    expected = baseline(path, {"words": np.array(["é", "c"], object), "x": np.float64([[1, 2], [3, 4]])})
    model = webnn.load_onnx(path, either_host)
    found = model.run({"words": ["é", "c"], "x": [[1, 2], [3, 4]]})
    assert found["odds"] == [pytest.approx(row) for row in expected["odds"]]
    assert found["same"].tolist() == ["é", "c"]
    with pytest.raises(TypeError, match="'words' must hold strings"):
        model.run({"words": [1, 2], "x": [[1, 2], [3, 4]]})


def test_sequences_and_optionals_cross(either_host, tmp_path):
    text = """g (seq(float[n]) items, optional(float[2]) extra) => (seq(float[n]) more, bool has) {
        first = SequenceAt(items, zero) twice = Add(first, first) more = SequenceInsert(items, twice)
        has = OptionalHasElement(extra) }"""
    model, items = webnn.load_onnx(save(tmp_path, text, zero=0), either_host), [floats(2), floats(3)]
    results = model.run({"items": items})
    np.testing.assert_array_equal(results["more"][2], 2 * items[0])
    assert not results["has"]
    assert model.run({"items": items, "extra": floats(2)})["has"]


def test_noise_differs_between_runs(either_host, tmp_path):
    path = save(tmp_path, "g (float[n] x) => (float[n] y) { r = RandomNormalLike(x) y = Add(x, r) }")
    model = webnn.load_onnx(path, either_host)
    first, second = (model.run({"x": np.zeros(4000)})["y"] for _ in range(2))
    assert abs(first.std() - 1) < 0.2 and not np.array_equal(first, second)


def test_a_contributed_operator_leaves_the_rest_compiled(reference, tmp_path):
    text = "g (float[n, 3, 3] x) => (y) { i = com.microsoft.Inverse(x) y = Tanh(i) }"
    assert on_host(assert_matches_baseline(reference, save(tmp_path, text), {"x": floats(2, 3, 3)})) == [
        "com.microsoft.Inverse"
    ]


@pytest.mark.parametrize("bug", [TypeError, KeyError, IndexError, ValueError, ZeroDivisionError])
@pytest.mark.parametrize("body", ["y = Relu(x)", "m = Greater(x, zero) t = Compress(x, m) y = Relu(t)"])
def test_a_bug_in_a_lowering_surfaces(reference, tmp_path, monkeypatch, bug, body):
    def planted(node):
        raise bug("planted")

    monkeypatch.setitem(operators.LOWERINGS, "Relu", planted)
    with pytest.raises(bug, match="planted") as raised:
        webnn.load_onnx(save(tmp_path, f"g (float[4] x) => (y) {{ {body} }}", zero=np.float32(0)), reference)
    assert type(raised.value) is bug


@pytest.mark.parametrize(
    "node",
    [
        "DepthToSpace<blocksize=2>(x)",
        "EyeLike(x)",
        "Cast<to=99>(x)",
        "Gather(k, k)",
        "Clip(x, x)",
    ],
)
def test_a_damaged_node_is_not_taken_for_a_bug(reference, tmp_path, node):
    with pytest.raises(webnn.OperationError, match="node 'y' is invalid"):
        webnn.load_onnx(save(tmp_path, f"g (float[4] x) => (y) {{ y = {node} }}", k=[5]), reference)


def test_a_case_that_onnx_runtime_lacks_goes_to_the_evaluator(reference, tmp_path):
    text = "g (float[1, 1, 1, 1, 1, 1] x) => (y) { y = MaxUnpool<kernel_shape=[1, 1, 1, 2]>(x, at) }"
    model = webnn.load_onnx(save(tmp_path, text, at=np.ones((1,) * 6, np.int64)), reference)
    assert model.run({"x": np.ones((1,) * 6)})["y"].ravel().tolist() == [0, 1]


def test_outputs_of_a_plan_share_no_memory(reference, tmp_path):
    text = "g (double[2] x) => (double[2] x, double[2] k, double[2] y, double[2] z) { y = Neg(x) z = Identity(y) }"
    path, feeds = save(tmp_path, text, k=np.float64([1, 2])), {"x": np.float64([3, 4])}
    model = webnn.load_onnx(path, reference)
    for array in model.run(feeds).values():
        array *= 2
    assert_same(model.run(feeds), baseline(path, {"x": np.float64([3, 4])}))
