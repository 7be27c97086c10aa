"""int64 narrowing, end to end on real runtimes whose tables have had int64 taken out."""

import itertools
import random
import warnings
from dataclasses import replace

import numpy as np
import pytest

import webnn_native as webnn
from webnn_native import kernels
from webnn_native.ops import Builder
from webnn_native.passes.analysis import ranges

from ..fuzz.checks import fault_on, listing
from ..fuzz.graphs import random_case
from ..helpers import change_kernels, needs

LOWEST, HIGHEST = -(2**31), 2**31 - 1
EDGES = [LOWEST - 1, LOWEST, HIGHEST, HIGHEST + 1, 2**53 + 1]
WIDE = {"int64", "uint32", "uint64"}


def without_int64(name, fallback):
    context = needs(name, threads=1, fallback=fallback)
    backend = context._candidates.first
    change_kernels(
        backend,
        lambda kernels: {op: replace(s, types=tuple(t for t in s.types if t not in WIDE)) for op, s in kernels.items()},
    )
    compile_anything = backend.compile

    def compile_narrow(graph):
        assert WIDE.isdisjoint(value.data_type for value in (*graph.inputs.values(), *graph.outputs.values()))
        return compile_anything(graph)

    backend.compile = compile_narrow
    return context


@pytest.fixture(params=["onnxruntime", "tflite"])
def runtime(request):
    return request.param


@pytest.fixture
def strict(runtime):
    return without_int64(runtime, fallback=False)


@pytest.fixture
def lenient(runtime):
    return without_int64(runtime, fallback=True)


def run(context, make, **feeds):
    b = webnn.MLGraphBuilder(context)
    feeds = {name: np.asarray(feed, np.int64) if isinstance(feed, list) else feed for name, feed in feeds.items()}
    graph = b.build({"y": make(b, *(b.input(name, feed.shape, feed.dtype) for name, feed in feeds.items()))})
    result = context.compute(graph, feeds)["y"]
    assert result.dtype == graph.outputs["y"].data_type
    return result.tolist(), graph.placement


@pytest.mark.filterwarnings("ignore::webnn_native.FallbackWarning")
def test_a_refused_cast_to_int32_is_not_dropped(lenient):
    change_kernels(
        lenient._candidates.first, lambda kernels: {op: s for op, s in kernels.items() if op not in ("cast", "equal")}
    )
    assert run(lenient, lambda b, x, y: b.equal(b.cast(x, "int32"), y), x=[1, 2], y=np.int32([1, 3]))[0] == [1, 0]


def fits(number):
    return LOWEST <= number <= HIGHEST


@pytest.mark.parametrize("edge", EDGES)
def test_an_input_is_exact_or_named_in_the_error(strict, edge):
    feed = [[0, 1], [edge, 2]]
    if fits(edge):
        assert run(strict, lambda b, x: b.transpose(x), ids=feed)[0] == [[0, edge], [1, 2]]
    else:
        with pytest.raises(OverflowError, match=rf"input 'ids' has the value {edge} at index \[1, 0\]"):
            run(strict, lambda b, x: b.transpose(x), ids=feed)


@pytest.mark.parametrize("edge", EDGES)
def test_a_constant_is_exact_or_refused(strict, lenient, edge):
    def make(b, x):
        return b.concat([x, b.constant([edge], "int64")], 0)

    assert run(strict, lambda b: b.identity(b.constant([edge], "int64")))[0] == [edge]
    if fits(edge):
        assert run(strict, make, x=[1])[0] == [1, edge]
        return
    with pytest.raises(webnn.NotSupportedError, match=f"the constant {edge} does not fit int32: concat"):
        run(strict, make, x=[1])
    with pytest.warns(webnn.FallbackWarning):
        assert run(lenient, make, x=[2**40])[0] == [2**40, edge]


@pytest.mark.parametrize("edge", EDGES)
def test_an_intermediate_is_narrowed_only_if_it_fits(strict, lenient, edge):
    step = 1 if edge > 0 else -1

    def make(b, x):
        return b.add(
            b.clamp(x, min_value=min(step, 0), max_value=max(step, 0)), b.constant(edge - step, "int64"), label="sum"
        )

    if fits(edge):
        assert run(strict, make, x=[9 * step, 0])[0] == [edge, edge - step]
        return
    with pytest.raises(webnn.NotSupportedError, match=r"add \[sum\]"):
        run(strict, make, x=[0])
    with pytest.warns(webnn.FallbackWarning):
        result, placement = run(lenient, make, x=[9 * step, 0])
    assert result == [edge, edge - step]
    assert [record.data_type for record in placement] == ["int32", "int64"]


def test_an_input_that_only_the_fallback_reads_is_not_checked(lenient):
    with pytest.warns(webnn.FallbackWarning, match="the result may not fit int32: mul"):
        assert run(lenient, lambda b, x, y: x * y, x=[2**40], y=[3])[0] == [3 * 2**40]


def test_bounds_after_the_fallback_do_not_assume_a_check(lenient):
    with pytest.warns(webnn.FallbackWarning):
        result, _ = run(lenient, lambda b, x: b.reverse(x / b.constant(2**33, "int64")), x=[2**62, -(2**33)])
        doubled, _ = run(lenient, lambda b, x: b.reverse(b.abs(x) / 2), x=[2**62, -4])
    assert (result, doubled) == ([-1, 2**29], [2, 2**61])


def test_work_returns_to_the_backend_once_values_fit(lenient, runtime):
    with pytest.warns(webnn.FallbackWarning):
        result, placement = run(lenient, lambda b, x: b.clamp(x * x, min_value=0, max_value=99) + 1, x=[3, 2**20])
    assert result == [10, 100]
    assert [record.backend == runtime for record in placement] == [False, False, True]


@pytest.mark.parametrize(
    ("indices", "expected"),
    [
        (np.array([2, 0, -1, 2**32, -(2**32), 2**53 + 1]), [30, 10, 30, 30, 10, 30]),
        (np.array([1, 2**31, 2**32 - 1], np.uint32), [20, 30, 30]),
    ],
)
def test_indices_saturate(strict, indices, expected):
    def gather(b, x, i):
        return b.gather(x, b.reshape(b.reshape(i, [1, indices.size]), [indices.size]))

    x = np.array([10, 20, 30], np.float32)
    assert run(strict, gather, x=x, i=indices)[0] == expected
    assert run(strict, lambda b, x: gather(b, x, b.constant(indices)), x=x)[0] == expected


def test_computed_indices_saturate(strict, lenient):
    x = np.array([10, 20, 30], np.float32)
    places = np.array([1.9, 1e12, -1e12], np.float32)
    assert run(strict, lambda b, x, f: b.gather(x, b.cast(f, "int64")), x=x, f=places)[0] == [20, 30, 10]
    with pytest.warns(webnn.FallbackWarning, match="int32: mul$"):
        assert run(lenient, lambda b, x, i: b.gather(x, i * i), x=x, i=[1, 2**16])[0] == [20, 30]


def test_indices_that_are_also_data_are_checked(strict):
    with pytest.raises(OverflowError, match="input 'i'"):
        run(strict, lambda b, i: b.gather(i, i), i=[0, 2**31])


def test_arg_max_is_widened_and_its_cast_disappears(strict):
    x = np.array([[1, 5, 2], [7, 0, 3]], np.float32)
    assert run(strict, lambda b, x: b.arg_max(x, 1, output_data_type="int64") * 1000 + 1, x=x)[0] == [1001, 1]
    result, placement = run(strict, lambda b, x: b.cast(b.arg_min(x, 1, output_data_type="int64"), "int32"), x=x)
    assert result == [0, 1]
    assert [record.backend is None for record in placement] == [False, True]


def test_top_k_gives_int64_positions(strict):
    x = np.array([1, 5, 2, 4], np.float32)
    assert run(strict, lambda b, x: b._top_k(x, 2, 0, True)[1] + 1, x=x)[0] == [2, 4]


def test_position_ids_from_a_mask(strict):
    def make(b, ids):
        mask = b.cast(b.not_equal(ids, b.constant(1, "int64")), "int64")
        return b.cumulative_sum(mask, 0) * mask + 1

    assert run(strict, make, ids=[5, 7, 1])[0] == [2, 3, 1]


def test_a_float_becomes_int64_only_within_known_bounds(strict):
    x = np.array([-7.5, 1e12], np.float32)
    assert run(strict, lambda b, x: b.cast(b.clamp(x, min_value=-9, max_value=9), "int64"), x=x)[0] == [-7, 9]
    with pytest.raises(webnn.NotSupportedError, match="may not fit int32: cast"):
        run(strict, lambda b, x: b.cast(x, "int64"), x=x)


def test_dispatch_takes_int64_tensors(strict):
    b = webnn.MLGraphBuilder(strict)
    graph = b.build({"y": b.reverse(b.input("x", [2], "int64"))})
    x, y = strict.create_tensor([2], "int64", writable=True), strict.create_tensor([2], "int64", readable=True)
    strict.write_tensor(x, [LOWEST, HIGHEST])
    strict.dispatch(graph, {"x": x}, {"y": y})
    assert strict.read_tensor(y).tolist() == [HIGHEST, LOWEST]


def test_dynamic_dimensions(lenient):
    b = webnn.MLGraphBuilder(lenient)
    x = b.input("x", ["n"], "int64")
    graph = b.build({"y": b.max(x, b.constant(0, "int64")), "big": b.identity(b.constant([2**40], "int64"))})
    results = lenient.compute(graph, {"x": [-4, HIGHEST]})
    assert (results["y"].tolist(), results["big"].tolist()) == ([0, HIGHEST], [2**40])


@pytest.mark.parametrize(
    "op", ["add", "sub", "mul", "div", "pow", "max", "min", "prelu", "abs", "neg", "sign", "relu", "cumulative_sum",
           "reduce_sum", "reduce_l1", "reduce_sum_square", "reduce_product"],
)  # fmt: skip
def test_bounds_hold_for_every_small_range(op):
    b = Builder()
    x, y = b.input("x", [3], "int64"), b.input("y", [3], "int64")
    binary = op in ("add", "sub", "mul", "div", "pow", "max", "min", "prelu")
    getattr(b, op)(*((x, y) if binary else (x, 0) if op == "cumulative_sum" else (x,)))
    (node,) = b._nodes
    spans = [ranges.Range(*ends) for ends in itertools.combinations_with_replacement((-3, -1, 0, 1, 2), 2)]
    for given in itertools.product(spans, repeat=len(node.inputs)):
        (found,) = ranges.of_results(node, dict(zip(node.inputs, given)).get)
        assert found.within(ranges.Range(-99, 99))
        for numbers in itertools.product(*(range(span.lowest, span.highest + 1) for span in given)):
            (result,) = kernels.evaluate(node, [np.full(3, number) for number in numbers])
            assert found.lowest <= result.min() <= result.max() <= found.highest


def check_random_graphs(context, seeds):
    """Returns how many gave an answer. The others must have met an int64 input that does not fit."""
    answered = 0
    for seed in seeds:
        case = random_case(random.Random(seed))
        graph, expected = case.with_number(case.size)
        if WIDE.isdisjoint(v.data_type for node in graph.nodes for v in (*node.inputs, *node.outputs)):
            continue
        feeds = case.feeds(case.size)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", webnn.FallbackWarning)
                fault = fault_on(context, graph, feeds, expected)
        except OverflowError:
            assert any(x.dtype == np.int64 and not (fits(x.min()) and fits(x.max())) for x in feeds.values())
            continue
        assert not fault, f"seed {seed}: {fault}\n{listing(graph)}"
        answered += 1
    return answered


def test_random_graphs(lenient):
    assert check_random_graphs(lenient, range(150)) >= 15
