"""What a model takes: as much as ONNX Runtime does, and for the rest an error that says what would do."""

import pickle

import numpy as np
import pytest

import webnn_native as webnn

from .models import assert_matches_baseline, floats, is_built_for_each_shape, save


def test_one_name_for_two_sizes(tmp_path):
    pytest.importorskip("onnxruntime")
    context = webnn.create_context(backend="onnxruntime", device="cpu")
    path = save(tmp_path, "g (float[n] old, float[n] new) => (float[m] y) { y = Concat<axis=0>(old, new) }")
    model = assert_matches_baseline(context, path, *({"old": floats(n), "new": floats(2)} for n in range(2, 20)))
    assert not is_built_for_each_shape(model)


def test_a_scalar_given_as_a_vector_and_an_unknown_rank(reference, tmp_path):
    path = save(tmp_path, "g (float[] x, float gain) => (y) { y = Mul(x, gain) }")
    pairs = [(floats(), floats(1)), (floats(3), floats()), (floats(2, 3), floats(1))]
    assert_matches_baseline(reference, path, *({"x": np.asarray(x), "gain": np.asarray(gain)} for x, gain in pairs))


def test_a_default_may_be_replaced(reference, tmp_path):
    path = save(tmp_path, "g (float[2] x, float[1] gain) => (float[2] y) { y = Mul(x, gain) }", gain=floats(1))
    x = {"x": floats(2)}
    assert list(assert_matches_baseline(reference, path, x, x | {"gain": np.float32([3])}, x).inputs) == ["x"]


def test_an_unnamed_axis_has_a_name_for_dims(reference, tmp_path):
    path = save(tmp_path, "g (float[?, 3] x) => (float[?, 3] y) { y = Relu(x) }")
    assert webnn.load_onnx(path, reference, dims={"x[0]": 2}).outputs["y"].shape == (2, 3)


@pytest.mark.parametrize(
    ("body", "ids", "message"),
    [
        ("y = Gather(table, ids)", [3, 99999], "input 'ids' gives the index 99999 .* 10 elements"),
        ("y = Gather(table, ids)", [-11], "input 'ids' gives the index -11"),
        ("i = Cast<to=6>(ids) j = Unsqueeze(i, one) y = Gather(table, j)", [10], "input 'ids' gives the index 10"),
        ("i = Add(ids, one) y = Gather(table, i)", [9], "input 'ids' gives the index 10"),
        ("i = Unsqueeze(ids, one) y = GatherND(table, i)", [0, 12], "input 'ids' gives the index 12"),
        (
            "s = Size(ids) i = Range(zero, s, step) y = Gather(table, i)",
            [0] * 11,
            "size of input 'ids' gives the index 10",
        ),
        ("d = Cast<to=11>(table) e = Mul(d, d) f = Cast<to=1>(e) u = Unique(f) y = Gather(u, ids)", [40], "'ids'.*40"),
    ],
)
def test_an_index_out_of_range(context, tmp_path, body, ids, message):
    path = save(tmp_path, f"g (int64[n] ids) => (y) {{ {body} }}", table=floats(10), one=[1], zero=0, step=1)
    model = assert_matches_baseline(context, path, {"ids": np.int64([8, -10])})
    with pytest.raises(IndexError, match=message):
        model.run({"ids": ids})


def test_a_graph_of_a_model_still_clamps(reference, tmp_path):
    path = save(tmp_path, "g (int64[1] ids) => (y) { y = Gather(table, ids) }", table=np.float32([1, 2]))
    assert reference.compute(webnn.load_onnx(path, reference).build(), {"ids": [7]})["y"] == [2]


def test_a_size_error_says_what_would_do(reference, tmp_path):
    text = "g (float[1, 1, t] x) => (y) { a = Conv<strides=[20]>(x, w) y = Conv<strides=[20]>(a, w) }"
    model = webnn.load_onnx(save(tmp_path, text, w=floats(1, 1, 30)), reference)
    with pytest.raises(TypeError, match=r"t is 40 in input 'x' \(t = 610 would do\)"):
        model.run({"x": floats(1, 1, 40)})
    with pytest.raises(TypeError) as raised:
        reference.compute(model.build(), {"x": floats(1, 1, 40)})
    assert "610 would do" in str(pickle.loads(pickle.dumps(raised.value)))


def test_an_empty_request_that_cannot_be_split(reference, tmp_path):
    text = """g (float[n] x) => (a, b) {
        n = Shape(x) rest = Sub(n, one) sizes = Concat<axis=0>(one, rest) a, b = Split(x, sizes) }"""
    with pytest.raises(TypeError, match="n is 0 in input 'x'"):
        webnn.load_onnx(save(tmp_path, text, one=[1]), reference).run({"x": floats(0)})


def test_a_value_that_is_built_in_cannot_be_given_another(reference, tmp_path):
    path = save(tmp_path, "g (float[4] x, int64[2] s) => (y) { y = Reshape(x, s) }")
    graph = webnn.load_onnx(path, reference).build(inputs={"x": floats(4), "s": [2, 2]})
    assert reference.compute(graph, {"x": floats(4), "s": [2, 2]})["y"].shape == (2, 2)
    with pytest.raises(TypeError, match=r"input 's' .* only for its example value \[2 2\]; got \[4 1\]"):
        reference.compute(graph, {"x": floats(4), "s": [4, 1]})
    with pytest.warns(UserWarning, match=r"leaves out the inputs \['s'\]"):
        graph.export(tmp_path / "out.onnx")
    assert list(webnn.load(tmp_path / "out.onnx", reference).inputs) == ["x"]
