"""One build for every length: in the builder, and through a model's own shape arithmetic."""

import warnings

import numpy as np
import onnx
import pytest

import webnn_native as webnn
from webnn_native.ir import dims

from ..importers.onnx.models import (
    assert_matches_baseline,
    assert_same,
    baseline,
    floats,
    integers,
    is_built_for_each_shape,
    save,
)

pytestmark = pytest.mark.filterwarnings("ignore::webnn_native.FallbackWarning")


@pytest.fixture
def context(backend):
    return webnn.create_context(backend=backend, device="cpu", threads=1)


@pytest.fixture
def onnxruntime():
    pytest.importorskip("onnxruntime")
    return webnn.create_context(backend="onnxruntime", device="cpu", threads=1)


def test_expressions_follow_the_operators(context):
    b = webnn.MLGraphBuilder(context)
    old, new = b.input("old", ["batch", "past", 12]), b.input("new", ["batch", "seq", 12])
    joined = b.concat([old, new], 1)
    batch, total, _ = joined.shape
    graph = b.build(
        {
            "heads": b.reshape(joined, [batch * 3, total, 4]),
            "last": b.slice(joined, [0, total - 1, 0], [batch, 1, 12]),
            "ones": b.expand(b.constant(1.0), [total]),
        }
    )
    assert {name: d.shape for name, d in graph.outputs.items()} == {
        "heads": ("batch * 3", "past + seq", 4),
        "last": ("batch", 1, 12),
        "ones": ("past + seq",),
    }
    for rows, past, seq in [(1, 0, 3), (2, 3, 1), (1, 5, 0)]:
        feeds = {"old": floats(rows, past, 12), "new": floats(rows, seq, 12, seed=1)}
        whole = np.concatenate(list(feeds.values()), 1)
        expected = {"heads": whole.reshape(rows * 3, -1, 4), "last": whole[:, -1:], "ones": np.ones(past + seq, "f")}
        assert_same(context.compute(graph, feeds), expected, atol=0)


def test_a_convolution_on_any_image(context):
    def build(shape):
        b = webnn.MLGraphBuilder(context)
        y = b.conv2d(b.input("x", shape), b.constant(floats(4, 3, 3, 3)), padding=[1] * 4, strides=[2, 2])
        return b.build({"y": b.max_pool2d(y, window_dimensions=[2, 2], strides=[2, 2])})

    named = build(["batch", 3, "height", "width"])
    for shape in [(1, 3, 8, 8), (2, 3, 11, 6)]:
        assert_same(context.compute(named, {"x": floats(*shape)}), context.compute(build(shape), {"x": floats(*shape)}))
    with pytest.raises(TypeError, match="height is 1 in input 'x'"):
        context.compute(named, {"x": floats(1, 3, 1, 8)})


def test_a_dimension_may_be_0(context):
    b = webnn.MLGraphBuilder(context)
    x = b.input("x", ["rows", 3])
    graph = b.build({"y": x @ floats(3, 2), "sum": b.reduce_sum(x, axes=[0])})
    assert_same(context.compute(graph, {"x": floats(0, 3)}), {"y": np.zeros((0, 2), "f"), "sum": np.zeros(3, "f")})


def test_a_mismatch_names_both_inputs(context):
    b = webnn.MLGraphBuilder(context)
    x, same, other = b.input("x", ["n", 2]), b.input("same", ["n", 2]), b.input("other", [2, "m"])
    graph = b.build({"y": b.matmul(other, x + same, label="mix")})
    with pytest.raises(TypeError, match=r"input 'same'.*n is 3 in input 'x'"):
        context.compute(graph, {"x": floats(3, 2), "same": floats(4, 2), "other": floats(2, 3)})
    with pytest.raises(TypeError, match=r"mix.*m is 4 in input 'other' and n is 3 in input 'x'"):
        context.compute(graph, {"x": floats(3, 2), "same": floats(3, 2), "other": floats(2, 4)})


def test_what_is_wrong_for_every_size_is_refused_at_once(context):
    b = webnn.MLGraphBuilder(context)
    x = b.input("x", ["n", 3])
    with pytest.raises(TypeError, match="concat"):
        b.concat([x, b.concat([x, b.constant(floats(1, 3))], 0)], 1)
    with pytest.raises(TypeError, match=r"no input has the dimensions \['k'\]"):
        b.build({"y": b.expand(x, ["k", "n", 3])})


def test_dispatch_checks_the_outputs_against_the_names(context):
    b = webnn.MLGraphBuilder(context)
    x = b.input("x", ["n"])
    graph = b.build({"y": b.concat([x, -x], 0)})
    source, result = (
        context.create_tensor([2], "float32", writable=True),
        context.create_tensor([4], "float32", readable=True),
    )
    context.write_tensor(source, [1, 2])
    context.dispatch(graph, {"x": source}, {"y": result})
    assert context.read_tensor(result).tolist() == [1, 2, -1, -2]
    with pytest.raises(TypeError, match=r"output 'y' must have the shape \[4\]"):
        context.dispatch(graph, {"x": source}, {"y": context.create_tensor([3], "float32")})


DECODER = """g (int64[batch, seq] ids, float[batch, past, 8] cache)
    => (float[batch, seq, 11] logits, float[batch, total, 8] keys) {
    seq = Shape<start=1>(ids) past = Shape<start=1, end=2>(cache) total = Add(past, seq)
    first = Squeeze(past) end = Squeeze(total)
    own = Range(first, end, one) all = Range(zero, end, one)
    words = Gather(table, ids) places = Gather(positions, own) x = Add(words, places)
    keys = Concat<axis=1>(cache, x) turned = Transpose<perm=[0, 2, 1]>(keys) scores = MatMul(x, turned)
    column = Unsqueeze(own, last) visible = LessOrEqual(all, column) masked = Where(visible, scores, never)
    weights = Softmax(masked) mixed = MatMul(weights, keys) logits = MatMul(mixed, head)
}"""


@pytest.fixture
def decoder(tmp_path):
    weights = {"table": floats(11, 8), "positions": floats(32, 8), "head": floats(8, 11)}
    return save(tmp_path, DECODER, one=1, zero=0, last=[-1], never=np.float32(-np.inf), **weights)


def decode(run, steps):
    feeds, tokens = {"ids": integers(0, 11, 2, 3), "cache": floats(2, 0, 8)}, []
    for _ in range(steps):
        results = run(feeds)
        feeds = {"ids": results["logits"][:, -1:].argmax(-1), "cache": results["keys"]}
        tokens.append(feeds["ids"].tolist())
    return tokens


def test_greedy_decoding_from_an_empty_cache(context, decoder):
    model = webnn.load_onnx(decoder, context)
    assert model.outputs["keys"].shape == ("batch", "total", 8)
    assert decode(model.run, 4) == decode(lambda feeds: baseline(decoder, feeds), 4)


def test_onnx_runtime_builds_once(onnxruntime, decoder, monkeypatch):
    runtime, sessions = pytest.importorskip("onnxruntime"), []
    real = runtime.InferenceSession.__init__
    monkeypatch.setattr(runtime.InferenceSession, "__init__", lambda *a, **k: sessions.append(real(*a, **k)))
    model = webnn.load_onnx(decoder, onnxruntime)
    decode(model.run, 20)
    assert len(sessions) == 1
    assert not is_built_for_each_shape(model)


def test_export_keeps_dynamic_dimensions(onnxruntime, decoder, tmp_path):
    graph = webnn.load_onnx(decoder, onnxruntime).build()
    graph.export(tmp_path / "out.onnx")
    dimensions = onnx.load(tmp_path / "out.onnx").graph.input[0].type.tensor_type.shape.dim
    assert [dim.dim_param for dim in dimensions] == ["batch", "seq"]
    feeds = {"ids": integers(0, 11, 3, 2), "cache": floats(3, 5, 8)}
    assert_same(baseline(tmp_path / "out.onnx", feeds), baseline(decoder, feeds))
    pytest.importorskip("ai_edge_litert")
    graph.export(tmp_path / "out.tflite")
    assert_same(webnn.load(tmp_path / "out.tflite", onnxruntime).run(feeds), baseline(decoder, feeds))


FOLLOWED = {
    "reshape with -1": ("b = Shape<end=1>(x) s = Concat<axis=0>(b, k) y = Reshape(x, s)", {"k": [-1, 2]}),
    "PyTorch's expand": (
        "t = Slice(x, one, end, one) s = Shape(t) e = Equal(s, k) w = Where(e, one, s) y = Expand(v, w)",
        {"k": [-1], "one": [1], "end": [2**62], "v": floats(4)},
    ),
    "a table cut to the length": (
        "s = Shape<start=1, end=2>(x) m = Min(s, k) t = Slice(table, zero, m) y = Add(x, t)",
        {"k": [100], "zero": [0], "table": floats(100, 4)},
    ),
    "a range of floats": (
        "s = Shape(x) n = Gather(s, i) f = Cast<to=1>(n) d = Mul(f, two) y = Range(one, d, one)",
        {"i": 1, "one": np.float32(1), "two": np.float32(2)},
    ),
    "padding to a multiple": (
        "s = Shape<start=1, end=2>(x) r = Mod(s, k) d = Sub(k, r) p = Concat<axis=0>(zero, d) y = Pad(x, p, , one)",
        {"k": [4], "zero": [0], "one": [1]},
    ),
    "a doubled length": ("y = Resize(x, , k)", {"k": np.float32([1, 2, 1])}),
}


@pytest.mark.parametrize("name", FOLLOWED)
def test_shape_arithmetic_is_followed(context, tmp_path, name):
    body, weights = FOLLOWED[name]
    path = save(tmp_path, f"g (float[batch, seq, 4] x) => (float[] y) {{ {body} }}", **weights)
    model = assert_matches_baseline(context, path, {"x": floats(1, 3, 4)}, {"x": floats(2, 8, 4)})
    assert model.build().inputs["x"].shape == ("batch", "seq", 4)


@pytest.mark.parametrize("end", [3, 70])
def test_a_slice_is_right_on_both_sides_of_its_end(context, tmp_path, end):
    path = save(tmp_path, "g (float[n] x) => (float[m] y) { y = Slice(x, a, b) }", a=[1], b=[end])
    assert_matches_baseline(context, path, *({"x": floats(n)} for n in (0, 1, 2, 3, 70, 71)))


@pytest.fixture
def unfollowed(tmp_path):
    text = "g (float[n] x, float[n] z) => (float[m] y) { t = Add(x, z) [shrink] y = Resize(t, , k) }"
    return save(tmp_path, text, k=np.float32([0.7]))


def test_what_cannot_be_followed_is_built_for_each_shape(context, unfollowed):
    model = assert_matches_baseline(context, unfollowed, *({"x": floats(n), "z": floats(n)} for n in (5, 9)))
    reason = model.placement[0].reason
    assert "built for each shape: Resize [shrink]" in reason or "ONNX Runtime runs the whole model" in reason
    with pytest.raises(TypeError, match=r"input 'z'.*n is 5 in input 'x'"):
        model.run({"x": floats(5), "z": floats(6)})
    with pytest.raises(TypeError, match="Give dims, or example inputs"):
        model.build()


def test_a_model_that_keeps_rebuilding_warns_once(unfollowed):
    model = webnn.load_onnx(unfollowed, webnn.create_context(backend="reference"))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for n in [2, 3] * 20:
            model.run({"x": floats(n), "z": floats(n)})
        assert not caught
        for n in range(4, 30):
            model.run({"x": floats(n), "z": floats(n)})
    (warning,) = caught
    assert "Pad the inputs" in str(warning.message)
    assert warning.filename == __file__


def test_expressions_agree_with_integers():
    random = np.random.default_rng(0)
    for _ in range(300):
        sizes = {"a": int(random.integers(60)), "b": int(random.integers(60))}
        known = [(dims.named(name), size) for name, size in sizes.items()]
        for _ in range(6):
            (x, x_size), (y, y_size) = known[-1], known[random.integers(len(known))]
            factor, offset, divisor = (int(random.integers(*bounds)) for bounds in ((-2, 3), (-9, 9), (1, 7)))
            known.append(((x + y * factor + offset) // divisor, (x_size + y_size * factor + offset) // divisor))
        assert [dims.evaluate(dim, sizes) for dim, _ in known] == [size for _, size in known]


def test_strided_layers_make_one_quotient():
    b = webnn.MLGraphBuilder(webnn.create_context(backend="reference"))
    x = b.input("x", [1, 1, 1, "t"])
    for _ in range(14):
        x = b.conv2d(x, b.constant(floats(1, 1, 1, 3)), padding=[0, 0, 1, 1], strides=[1, 2])
    assert str(x.shape[3]) == "((t + 16383) // 16384)"
