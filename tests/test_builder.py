import numpy as np
import pytest

import webnn_native as webnn

from .helpers import assert_same, build, noise, run


@pytest.fixture
def builder():
    return webnn.MLGraphBuilder(webnn.create_context(backend="reference"))


@pytest.mark.parametrize(
    ("value", "data_type"),
    [(1.5, "float32"), (np.zeros(2), "float32"), (3, "int32"), ([True], "uint8"), (np.arange(2), "int64")],
)
def test_the_type_of_a_constant(builder, value, data_type):
    constant = builder.constant(value)
    assert (constant.data_type, constant.shape) == (data_type, np.shape(value))


def test_operators_take_numbers_and_arrays_on_either_side(context):
    x, matrix = noise(2, 2), noise(2, 2, seed=1).astype(np.float64)
    found = run(context, lambda b, x: matrix @ (1 - x) / 2 + 3 * -x @ matrix, x)
    np.testing.assert_allclose(found, (matrix @ (1 - x) / 2 + 3 * -x @ matrix).astype(np.float32), 1e-5, strict=True)


def test_an_error_has_the_operator_the_label_and_the_value(builder):
    x = builder.input("x", [2, 3])
    with pytest.raises(TypeError, match=r"softmax.*head/probabilities.*7"):
        builder.softmax(x, 7, label="head/probabilities")
    assert builder.build({"y": builder.softmax(x, 1)}).outputs["y"].shape == (2, 3)


@pytest.mark.parametrize("shape", [[0], [-1], [1.5], [2**31], [2**16, 2**16], [1] * 9, 3, [None], [""]])
def test_a_bad_shape(builder, shape):
    with pytest.raises(TypeError):
        builder.input("x", shape)


def test_bad_names_and_outputs(builder):
    x = builder.input("x", [2])
    for call in (
        lambda: builder.input("x", [2]),
        lambda: builder.input("", [2]),
        lambda: builder.input("z", [2], "float64"),
        lambda: builder.build({}),
        lambda: builder.build({"": -x}),
        lambda: builder.build({"y": x}),
        lambda: builder.build({"y": builder.constant(1)}),
        lambda: builder.build([-x]),
    ):
        with pytest.raises(TypeError):
            call()


def test_a_builder_builds_once(builder):
    y = -builder.input("x", [2])
    builder.build({"y": y})
    for call in (lambda: builder.build({"y": y}), lambda: builder.relu(y), lambda: builder.input("z", [1])):
        with pytest.raises(webnn.InvalidStateError):
            call()


@pytest.mark.parametrize(
    "options",
    [
        {"backend": "cuda"},
        {"device": "tpu"},
        {"precision": "float32"},
        {"threads": 0},
        {"power_preference": "fast"},
        {"cache_dir": 3},
        {"backend_options": {"colour": 1}},
    ],
    ids=str,
)
def test_bad_context_options(options):
    with pytest.raises(TypeError, match=next(iter(options))):
        webnn.create_context(**options)


def test_placement_has_a_record_for_each_operator_as_written(context, backend):
    def write(b, x):
        b.tanh(x, label="unused")
        weight = b.exp(b.constant(noise(4)), label="constant")
        return b.add(b.add(b.relu(x, label="one"), b.relu(x, label="two\x1b[2J")), weight)

    graph, _ = build(context, write, noise(4))
    unused, constant, one, two, *_ = graph.placement
    assert [record.op for record in graph.placement] == ["tanh", "exp", "relu", "relu", "add", "add"]
    assert (one.label, one.backend, one.device, one.data_type) == ("one", backend, "cpu", "float32")
    assert (unused.backend, two.backend) == (None, backend)
    assert backend == "reference" or (constant.backend, constant.reason) == (None, "folded")
    assert "\x1b" not in str(graph.placement)


def test_a_long_chain_needs_no_recursion(context):
    def write(b, x):
        for _ in range(1500):
            x = b.abs(x) + 1
        return x

    assert_same(run(context, write, np.zeros(2, np.float32)), [1500, 1500])


def test_folding_does_not_blow_a_constant_up(context):
    def write(b, x):
        return b.reduce_sum(b.expand(b.constant(1.0), [4096, 4096]), axes=[0], label="sum") + x

    graph, feeds = build(context, write, np.zeros(4096, np.float32))
    assert graph.placement[1].backend is not None
    assert_same(context.compute(graph, feeds)["y"], [4096] * 4096)
