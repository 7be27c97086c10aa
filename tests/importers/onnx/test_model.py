"""The members of `Model`."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import webnn_native as webnn

from .models import floats, save

W, X, BIAS = floats(4, 3), floats(2, 4), floats(3)
Y = np.maximum(X @ W, 0) + BIAS


@pytest.fixture
def path(tmp_path):
    text = """g (float[batch, 4] x, float[?] bias) => (float[batch, 3] y) {
        [dense] hidden = MatMul(x, w)
        [activation] positive = Relu(hidden)
        y = Add(positive, bias)
    }"""
    return save(tmp_path, text, w=W)


def test_descriptors_and_placement(context, backend, path):
    model = webnn.load_onnx(str(path), context)
    assert {name: d.shape for name, d in model.inputs.items()} == {"x": ("batch", 4), "bias": (None,)}
    assert (model.outputs["y"].shape, model.outputs["y"].data_type) == (("batch", 3), "float32")
    assert len(model.placement) == 0
    np.testing.assert_allclose(model.run({"x": X.tolist(), "bias": BIAS.astype(">f8")})["y"], Y, atol=1e-5)
    assert [(r.op, r.label) for r in model.placement] == [("matmul", "dense"), ("relu", "activation"), ("add", "y")]
    assert {record.backend for record in model.placement} == {backend}


def test_dims_at_load_and_at_build(context, path):
    fixed = webnn.load_onnx(path, context, dims={"batch": 2})
    assert fixed.inputs["x"].shape == (2, 4)
    with pytest.raises(TypeError, match=r"'x' must have the shape \[2, 4\]; got \[3, 4\]"):
        fixed.run({"x": floats(3, 4), "bias": BIAS})
    model = webnn.load_onnx(path, context)
    assert model.build().inputs["x"].shape == ("batch", 4)
    assert model.build({"batch": 5}).outputs["y"].shape == (5, 3)
    graph = model.build(inputs={"x": X, "bias": BIAS})
    assert graph.inputs["bias"].shape == (3,)
    np.testing.assert_allclose(context.compute(graph, {"x": X, "bias": BIAS})["y"], Y, atol=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dims": {"length": 2}}, r"has the dynamic dimensions \['batch', 'bias\[0\]'\]; got \['length'\]"),
        ({"dims": {"batch": -1}}, "batch must be from 0"),
        ({"dims": {"batch": "2"}}, "batch must be an integer"),
        ({"dims": [2]}, "expected a dict"),
        ({"outputs": "hidden"}, "outputs must be a sequence"),
        ({"outputs": []}, "one or more names"),
        ({"outputs": ["hiden"]}, r"no values named \['hiden'\]"),
    ],
)
def test_wrong_options(reference, path, options, message):
    with pytest.raises(TypeError, match=message):
        webnn.load_onnx(path, reference, **options)


def test_wrong_inputs(reference, path):
    model = webnn.load_onnx(path, reference)
    with pytest.raises(TypeError, match=r"missing \['bias'\] and unknown \['b'\]"):
        model.run({"x": X, "b": BIAS})
    with pytest.raises(TypeError, match="inputs must be a dict"):
        model.run([X, BIAS])
    with pytest.raises(TypeError, match="input 'bias'"):
        model.run({"x": X, "bias": floats(2)})


def test_inner_values_as_outputs_cut_off_the_rest(context, path):
    model = webnn.load_onnx(path, context, outputs=["positive", "hidden"])
    assert list(model.inputs) == ["x"]
    assert model.outputs["hidden"].shape == ("batch", 3)
    for feeds in ({"x": X}, {"x": X, "bias": BIAS}):
        results = model.run(feeds)
        assert list(results) == ["positive", "hidden"]
        np.testing.assert_allclose(results["hidden"], X @ W, atol=1e-5)


def test_cutting_gets_round_an_operator_that_is_in_the_way(reference, tmp_path):
    path = save(tmp_path, "g (float[2, 4] x) => (int64[2, n] y) { scores = Relu(x) y = NonZero(scores) }")
    results = webnn.load_onnx(path, reference, outputs=["scores"]).run({"x": X})
    np.testing.assert_array_equal(results["scores"], np.maximum(X, 0))


@pytest.mark.parametrize("batch", [2, "rows"])
def test_apply_twice_among_other_operators(context, path, batch):
    model, b = webnn.load_onnx(path, context), webnn.MLGraphBuilder(context)
    x, bias = b.input("half", [batch, 4]), b.constant(BIAS)
    first, second = (model.apply(b, {"x": given, "bias": bias})["y"] for given in (x * 2, x + x))
    graph = b.build({"sum": b.add(first, second, label="mine")})
    np.testing.assert_allclose(context.compute(graph, {"half": X / 2})["sum"], 2 * Y, atol=1e-5)
    assert [record.label for record in graph.placement][-2:] == ["y", "mine"]


def test_apply_checks_its_operands(reference, path):
    model, b = webnn.load_onnx(path, reference), webnn.MLGraphBuilder(reference)
    bias, foreign = b.constant(BIAS), webnn.MLGraphBuilder(reference).input("x", [2, 4])
    for x, message in [
        (X, "must be an MLOperand"),
        (foreign, "belongs to another builder"),
        (b.input("narrow", [2, 3]), "must have the shape"),
        (b.input("integers", [2, 4], "int32"), "must be float32"),
    ]:
        with pytest.raises(TypeError, match=f"input 'x' {message}"):
            model.apply(b, {"x": x, "bias": bias})


def test_apply_takes_a_constant_for_an_input_that_decides_a_shape(reference, tmp_path):
    path = save(tmp_path, "g (float[2, 4] x, int64[2] s) => (float[a, b] y) { y = Reshape(x, s) }")
    model, b = webnn.load_onnx(path, reference), webnn.MLGraphBuilder(reference)
    x = b.input("x", [2, 4])
    with pytest.raises(TypeError, match="must be constants"):
        model.apply(b, {"x": x, "s": b.input("s", [2], "int64")})
    assert model.apply(b, {"x": x, "s": b.constant([8, 1], "int64")})["y"].shape == (8, 1)


def test_threads_and_asyncio(context, path):
    model = webnn.load_onnx(path, context)
    batches = [{"x": floats(1 + index % 3, 4, seed=index), "bias": BIAS} for index in range(12)]
    with ThreadPoolExecutor(4) as pool:
        results = [*pool.map(model.run, batches[1:]), asyncio.run(model.run_async(batches[0]))]
    for feeds, result in zip([*batches[1:], batches[0]], results):
        np.testing.assert_allclose(result["y"], np.maximum(feeds["x"] @ W, 0) + BIAS, atol=1e-5)


def test_a_destroyed_context(reference, path):
    model = webnn.load_onnx(path, reference)
    reference.destroy()
    with pytest.raises(webnn.InvalidStateError):
        model.run({"x": X, "bias": BIAS})
