"""Variables, which last from one run to the next."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import webnn_native as webnn

from ...helpers import assert_same, floats, needs, noise
from .models import Writer, assert_as_baseline, ints, on_reference
from .test_operators import lstm

pytestmark = pytest.mark.filterwarnings("ignore::webnn_native.FallbackWarning")


def handle(w, name="sum"):
    return w.op("VAR_HANDLE", out="resource", table="VarHandle", container="", sharedName=name)


def assign(w, variable, value):
    outputs = w.graph.outputs
    w.op("ASSIGN_VARIABLE", variable, value, out=[])
    w.graph.outputs = outputs


def with_initializer(w, **values):
    """The first subgraph has begun with `once`."""
    w.begin()
    for name, value in values.items():
        assign(w, handle(w, name), value(w) if callable(value) else value)
    w.graph.outputs = []
    w.model.subgraphs[0].operators[0].builtinOptions.initSubgraphIndex = len(w.model.subgraphs) - 1
    return w


def once():
    w = Writer()
    w.op("CALL_ONCE", out=[], table="CallOnce")
    return w


def accumulator():
    """It adds a row of a table to its sum, which it also gives. The table is a variable that nothing changes."""
    w = once()
    variable, table = handle(w), w.op("READ_VARIABLE", handle(w, "table"), out=w.tensor(shape=[3, 2]))
    row = w.op("GATHER", table, w.input(np.int32(1), name="i"), out=w.tensor(shape=[2]), table="Gather")
    total = w.op("READ_VARIABLE", variable, out=w.tensor(shape=[2]))
    assign(w, variable, w.op("ADD", total, row, out=w.tensor(shape=[2], name="y"), table="Add"))
    return with_initializer(
        w,
        sum=lambda w: w.op("FILL", ints(2), floats(10), out=w.tensor(shape=[2])),
        table=floats([[0, 0], [1, 2], [3, 4]]),
    )


def test_a_variable_lasts_until_it_is_reset(context):
    model = assert_as_baseline(accumulator(), [{"i": np.int32(i)} for i in (1, 2, 1)], context=context)
    assert (list(model.inputs), list(model.outputs), list(model.state)) == (["i"], ["y"], ["state:sum"])
    model.reset_state()
    assert_same(model.run({"i": 1})["y"], [11, 12])


def test_only_a_run_that_succeeds_moves_the_state(context):
    model = webnn.load(accumulator().content(), context)
    model.warmup({"i": 2})
    model.run({"i": 1})["y"][:] = -1
    model.state["state:sum"][:] = -1
    with pytest.raises(IndexError):
        model.run({"i": 7})
    with pytest.raises(TypeError, match=r"expected the inputs \['i'\]; missing"):
        model.run({})
    assert_same(model.run({"i": 1})["y"], [12, 14])


@pytest.mark.parametrize("policy", ["auto", "fastest"])
def test_no_update_is_lost_or_repeated_among_threads(policy, tmp_path):
    (tmp_path / "m.tflite").write_bytes(accumulator().content())
    for _ in range(2):  # The second load is a warm start.
        model = webnn.load(tmp_path / "m.tflite", webnn.create_context(backend=policy, cache_dir=tmp_path / "cache"))
        with ThreadPoolExecutor(4) as pool:
            results = pool.map(model.run, [{"i": 1}] * 200)
        assert sorted(result["y"][0] for result in results) == list(range(11, 211))


def test_a_graph_has_the_state_as_an_input_and_an_output(tmp_path):
    model = on_reference(accumulator().content())
    model.save(tmp_path / "m.onnx")
    feeds = {"i": 2, **model.state}
    for results in (model._context.compute(model.build(), feeds), on_reference(tmp_path / "m.onnx").run(feeds)):
        assert {name: array.tolist() for name, array in results.items()} == {"y": [13, 14], "next_state:sum": [13, 14]}


def test_each_pickled_copy_has_a_state_of_its_own():
    model = on_reference(accumulator().content())
    for kept in (model, webnn.optimize(model, [{"i": 1}, {"i": 2}], backends=["reference"], precisions=["exact"])):
        first, second = (pickle.loads(pickle.dumps(kept)) for _ in range(2))
        assert list(first.inputs) == ["i"] and list(first.outputs) == ["y"]
        assert [copy.run({"i": 1})["y"][0] for copy in (first, first, second, kept)] == [11, 12, 11, 11]


def test_optimize_judges_a_stream_of_examples():
    """The output is the state before the run, so no single run shows what rounding does to it."""
    w, weights = once(), noise(64, 64) / 8
    variable, x = handle(w), w.input(noise(1, 64), name="x")
    before = w.op("READ_VARIABLE", variable, out=w.tensor(shape=[1, 64]))
    change = w.op("FULLY_CONNECTED", x, weights, out=w.tensor(shape=[1, 64]), table="FullyConnected")
    assign(w, variable, w.op("ADD", before, change, out=w.tensor(shape=[1, 64]), table="Add"))
    w.op("ADD", before, floats([1]), out=w.tensor(shape=[1, 64], name="y"), table="Add")
    model = webnn.load(with_initializer(w, sum=np.zeros((1, 64), np.float32)).content(), needs("tflite"))
    examples = [{"x": noise(1, 64, seed=seed)} for seed in range(12)]
    loose, tight = (
        webnn.optimize(model, examples, backends=["tflite"], precisions=["int8"], max_error=limit)
        for limit in (0.1, 1e-4)
    )
    assert loose.optimization.error > 1e-3 and not tight.optimization._precisions
    assert not any(array.any() for one in (model, loose) for array in one.state.values())


def test_the_tools_compare_runs_from_one_state(backend):
    model = on_reference(accumulator().content())
    assert webnn.parity(model, {"i": 1}, backends=[backend], device="cpu").ok
    assert_same(model.state["state:sum"], [10, 10])
    model.run({"i": 1})
    assert webnn.parity(model, {"i": 1}, backends=[backend], device="cpu").ok


@pytest.mark.parametrize("rows", [0, 1])
def test_a_variable_that_grows(context, rows):
    w = once()
    variable, x = handle(w), w.input(noise(1, 2), name="x")
    past = w.op("READ_VARIABLE", variable)
    assign(w, variable, w.op("CONCATENATION", past, x, table="Concatenation"))
    assert_as_baseline(
        with_initializer(w, sum=noise(rows, 2)), [{"x": noise(1, 2, seed=i)} for i in range(3)], context=context
    )


def test_a_variable_in_a_loop_and_a_branch(backend):
    """It counts the halvings of its input, over all runs, of which those from above 4 count twice."""
    w = once()
    variable, x = handle(w), w.input(floats([9]), name="x")
    results = [w.tensor("resource"), w.tensor(shape=[1])]
    w.op("WHILE", variable, x, out=results, table="While", condSubgraphIndex=1, bodySubgraphIndex=2)
    w.op("READ_VARIABLE", results[0], out=w.tensor(shape=[1]))

    def begin():
        w.begin()
        w.graph.inputs = [w.tensor("resource"), w.tensor(shape=[1])]
        return w.graph.inputs

    w.op("GREATER", begin()[1], floats([1]), out="bool")
    variable, x = begin()
    is_large = w.op("GREATER", x, floats([4]), out="bool")
    w.op("IF", is_large, variable, x, table="If", thenSubgraphIndex=3, elseSubgraphIndex=4)
    w.graph.outputs = [variable, w.op("MUL", x, floats([0.5]), table="Mul")]
    for step in (2, 1):
        variable, x = begin()
        count = w.op("READ_VARIABLE", variable, out=w.tensor(shape=[1]))
        assign(w, variable, w.op("ADD", count, floats([step]), table="Add"))
    model = webnn.load(with_initializer(w, sum=floats([0])).content(), webnn.create_context(backend=backend))
    assert [model.run({"x": [x]}).popitem()[1].item() for x in (9, 0, 3)] == [6, 6, 8]


def test_a_position_in_a_variable_is_data():
    w = once()
    variable = handle(w)
    start = w.op("READ_VARIABLE", variable, out=w.tensor("int32", [1]))
    assign(w, variable, w.op("ADD", start, ints(1), out="int32", table="Add"))
    w.op("SLICE", w.input(noise(5), name="x"), start, ints(2))
    model = assert_as_baseline(with_initializer(w, sum=ints(0)), [w.feeds] * 4)
    assert any(site.backend == "host" for site in model.placement)
    with pytest.raises(IndexError):
        model.run(w.feeds)


def test_reading_what_was_never_assigned_is_refused():
    w = Writer()
    w.op("READ_VARIABLE", handle(w))
    with pytest.raises(webnn.NotSupportedError, match="'sum', which nothing has assigned"):
        on_reference(w.content())


def test_an_lstm_goes_on_from_its_state_until_it_is_resized(context):
    feeds = [{"t0": noise(2, steps, 4, seed=seed)} for seed, steps in enumerate([3, 3, 3, 2, 2])]
    assert_as_baseline(lstm(plain=True), feeds, context=context)
