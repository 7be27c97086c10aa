"""Functions, branches, shape arithmetic, and the models that have to be refused."""

import cProfile

import numpy as np
import pytest

import webnn_native as webnn

from .models import assert_matches_baseline, floats, is_built_for_each_shape, save

LOCAL = '<domain: "local", opset_import: ["": 21, "local": 1]>'
X = {"x": floats(2, 3)}


def test_functions_with_attributes_defaults_and_optional_inputs(context, tmp_path):
    text = f"""g (float[2, 3] x) => (float[2, 3] y, float[2, 3] z) {{
        y = local.Outer<slope=0.5>(x, top)
        z = local.Inner(x, x0)
    }}
    {LOCAL} Outer<slope>(a, high) => (b) {{ t = local.Inner<alpha: float = @slope>(a, high) b = Add(t, a) }}
    {LOCAL} Inner<alpha: float = 0.25>(a, high) => (b) {{ t = LeakyRelu<alpha: float = @alpha>(a) b = Clip(t, , high) }}
    """
    model = assert_matches_baseline(context, save(tmp_path, text, top=np.float32(0.3), x0=np.float32(9)), X)
    assert {record.label for record in model.placement} == {"y", "z"}


def test_an_operator_with_a_standard_body_is_inlined(check):
    check("Mish", [floats(2, 3)])
    check("GroupNormalization", [floats(2, 4, 3), floats(4), floats(4, seed=1)], num_groups=2)


def chain_of_functions(depth, calls):
    body = " ".join(f"t{call + 1} = local.F{{next}}(t{call})" for call in range(calls))
    functions = [f"{LOCAL} F{i}(t0) => (t{calls}) {{ {body.format(next=i + 1)} }}" for i in range(depth)]
    last = f"{LOCAL} F{depth}(a) => (b) {{ b = Neg(a) }}"
    return "\n".join(["g (float[2, 3] x) => (float[2, 3] y) { y = local.F0(x) }", *functions, last])


def test_limits_on_functions(reference, tmp_path):
    model = webnn.load_onnx(save(tmp_path, chain_of_functions(60, 1)), reference)
    np.testing.assert_array_equal(model.run(X)["y"], -X["x"])
    with pytest.raises(webnn.OperationError, match="nest over 64 deep"):
        webnn.load_onnx(save(tmp_path, chain_of_functions(2000, 1)), reference)
    with pytest.raises(webnn.OperationError, match="call themselves"):
        webnn.load_onnx(save(tmp_path, chain_of_functions(2, 1).replace("Neg", "local.F0")), reference)
    with pytest.raises(webnn.NotSupportedError, match="over 200,000 nodes"):
        webnn.load_onnx(save(tmp_path, chain_of_functions(40, 2)), reference)


BRANCHES = """y = If(c) <
    then_branch = yes () => (float[] a) { a = Add(x, w) },
    else_branch = no () => (float[] b) <float two = {2}> { b = Mul(x, two) }
>"""


@pytest.mark.parametrize("condition", [True, False])
def test_if_with_a_constant_condition(context, tmp_path, condition):
    path = save(tmp_path, f"g (float[2, 3] x) => (float[2, 3] y) {{ {BRANCHES} }}", c=condition, w=floats(3))
    assert_matches_baseline(context, path, X)


def test_if_on_a_shape(context, tmp_path):
    text = f"g (float[n, 3] x) => (float[n, 3] y) {{ s = Shape<end=1>(x) c = Equal(s, one) {BRANCHES} }}"
    assert_matches_baseline(context, save(tmp_path, text, one=[1], w=floats(3)), X, {"x": floats(1, 3)})


def test_if_on_a_flag_keeps_the_dynamic_dimensions(tmp_path):
    """As in a merged decoder, whose `use_cache_branch` must not cost a build for each length."""
    pytest.importorskip("onnxruntime")
    path = save(tmp_path, f"g (float[n, 3] x, bool[1] c) => (float[n, 3] y) {{ {BRANCHES} }}", w=floats(3))
    feeds = [{"x": floats(n, 3), "c": np.array([n > 1])} for n in range(1, 12)]
    model = assert_matches_baseline(webnn.create_context(backend="onnxruntime", device="cpu"), path, *feeds)
    assert not is_built_for_each_shape(model)


def test_an_input_that_decides_a_shape(context, tmp_path):
    path = save(tmp_path, "g (float[n, 3] x, int64[2] s) => (float[a, b] y) { y = Reshape(x, s) }")
    model = assert_matches_baseline(context, path, X | {"s": np.array([3, 2])}, X | {"s": np.array([1, -1])})
    with pytest.raises(TypeError, match=r"the values of the inputs \['s'\] decide shapes"):
        model.build()
    assert model.build(inputs=X | {"s": [6, 1]}).outputs["y"].shape == (6, 1)


def test_types_that_webnn_lacks_may_fold_away(context, tmp_path):
    text = """g (float[n, 3] x) => (float[n, 3] y) {
        s = Shape<end=1>(x) d = Cast<to=11>(s) r = Sqrt(d) m = Mul(r, w) f = Cast<to=1>(m) y = Div(x, f)
    }"""
    assert_matches_baseline(context, save(tmp_path, text, w=np.float64([1, 2, 3])), X, {"x": floats(5, 3)})


def test_nodes_out_of_order_and_weights_among_the_inputs(context, tmp_path):
    path = save(tmp_path, "g (float[2, 3] x, float[3] w) => (float[2, 3] y) { y = Relu(t) t = Add(x, w) }", w=floats(3))
    assert list(assert_matches_baseline(context, path, X).inputs) == ["x"]


def test_outputs_that_are_inputs_constants_or_each_other(context, tmp_path):
    text = (
        "g (float[2, 3] x) => (float[2, 3] x, float[3] w, float[2, 3] y, float[2, 3] z) { y = Neg(x) z = Identity(y) }"
    )
    results = assert_matches_baseline(context, save(tmp_path, text, w=floats(3)), X).run(X)
    assert not np.shares_memory(results["y"], results["z"])
    assert not np.shares_memory(results["x"], X["x"])


def test_one_error_lists_all_that_is_in_the_way(tmp_path):
    text = """g (float[99] x, string[1] words) => (float[] y, int64[] a, int64[] b, double[99] d, float[] r) {
        [repeat] y = Loop(, , x) <body = l (int64 i, bool c, float[4] v) => (bool c, float[4] u) { u = Neg(v) }>
        [first] a = NonZero(x)
        b = NonZero(y)
        d = Cast<to=11>(x)
        m = ReduceMax(x) n = Cast<to=7>(m)
        [sized] r = Expand(x, n)
    }"""
    with pytest.raises(webnn.NotSupportedError) as raised:
        webnn.load_onnx(save(tmp_path, text), webnn.create_context(backend="reference", fallback=False))
    for part in ("Loop (1, such as 'repeat')", "NonZero (2, such as 'first')", "Cast on float64", "an input of string"):
        assert part in str(raised.value)
    assert "Expand with a shape or an option that depends on data (1, such as 'sized')" in str(raised.value)


def test_if_on_data_is_not_one_graph(reference, tmp_path):
    text = f"g (float[2, 3] x) => (float[2, 3] y) {{ m = ReduceL2<keepdims=0>(x) c = Cast<to=9>(m) {BRANCHES} }}"
    with pytest.raises(webnn.NotSupportedError, match="If with a condition that depends on data"):
        webnn.load_onnx(save(tmp_path, text, w=floats(3)), reference).build()


def test_the_work_is_linear_in_the_number_of_nodes(reference, tmp_path):
    def calls(layers):
        body = " ".join(f"s{i} = Shape(t{i}) r{i} = Reshape(t{i}, s{i}) t{i + 1} = Add(r{i}, w)" for i in range(layers))
        path = save(tmp_path, f"g (float[n, 3] t0) => (float[n, 3] t{layers}) {{ {body} }}", w=floats(3))
        with cProfile.Profile() as profile:
            webnn.load_onnx(path, reference)
        return sum(entry.callcount for entry in profile.getstats())

    calls(1)
    assert calls(400) < 4.2 * calls(100)
