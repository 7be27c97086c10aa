"""Runs a random case on a context, and describes the least of it that goes wrong."""

import contextlib
import random

import numpy as np

import webnn_native as webnn
from webnn_native.compile.pipeline import finish, unheld_outputs
from webnn_native.ir import dims
from webnn_native.ir.data_types import NIBBLES, STORAGE
from webnn_native.ir.graph import Graph
from webnn_native.passes.legalize.legalizer import legalize
from webnn_native.passes.optimize.dead_code import prune
from webnn_native.tools.parity.replay import rebuild

from ..export.baselines import baseline
from ..helpers import change_kernels
from .graphs import named_sizes
from .oracle import Estimate, Unspecified, estimate_graph


def listing(graph):
    names = {value: name for name, value in graph.inputs.items()}

    def shown(value):
        if value.weight is None:
            return names[value]
        data = value.weight.array()
        return f"const({value.data_type}{list(value.shape)}{data.ravel().tolist() if data.size < 5 else ''})"

    lines = [f"{name}: {value.data_type}{list(value.shape)}" for name, value in graph.inputs.items()]
    for node in graph.nodes:
        names |= {value: f"v{len(names) + index}" for index, value in enumerate(node.outputs)}
        arguments = ", ".join(f"{name}={argument}" for name, argument in node.arguments(shown).items())
        lines.append(f"{', '.join(names[value] for value in node.outputs)} = {node.op}({arguments})")
    return "\n".join([*lines, f"outputs: {[names[value] for value in graph.outputs.values()]}"])


def fault_in(results, expected, feeds):
    if results.keys() != expected.keys():
        return f"the outputs are {list(results)}"
    for name, actual in results.items():
        wanted = expected[name]
        if not wanted.admits(actual):
            if (actual.shape, actual.dtype) != (wanted.array.shape, wanted.array.dtype):
                return f"{name} is {actual.dtype}{actual.shape}, not {wanted.array.dtype}{wanted.array.shape}"
            with np.errstate(all="ignore"):
                excess = np.abs(actual.astype(np.float64) - wanted.array) - wanted.error
            at = np.argmax(np.where(actual == wanted.array, -np.inf, excess))
            return f"{name}[{at}] is {actual.flat[at]}, not {wanted.array.flat[at]} ± {wanted.error.flat[at]:.3g}"
        others = [*feeds.values(), *(array for other, array in results.items() if other != name)]
        if not actual.flags.writeable or any(np.shares_memory(actual, other) for other in others):
            return f"{name} does not have memory of its own"
    return None


def fault_on(context, graph, feeds, expected):
    try:
        with rebuild(context, graph) as built:
            given = {name: feeds[name] for name in built.inputs}
            for result in context.compute(built, given).values():
                result.fill(1)  # If it is a view of something that the graph keeps, the next run shows it.
            results = context.compute(built, given)
            if [record.op for record in built.placement] != [node.op for node in graph.nodes]:
                return f"the placement is\n{built.placement}"
    except webnn.WebNNError as error:
        return f"{type(error).__name__}: {error}"
    return fault_in(results, expected, feeds)


def check(context, case):
    graph, expected = case.with_number(case.size)
    feeds = case.feeds(case.size)
    if fault := fault_on(context, graph, feeds, expected):
        graph, fault = _smallest(context, graph, feeds, fault)
        raise AssertionError(f"{fault}\n{listing(graph)}")


def check_without_passes(context, case):
    """Only the legaliser, without which nothing could run: no fusion, no layout, no merging, no integer kernels."""
    graph, expected = case.with_number(case.size)
    backend, feeds = context._candidates.first, case.feeds(case.size)
    legal, refused = legalize(graph, backend.target)
    if not refused and not unheld_outputs(legal, backend.target):  # Narrowing keeps those from the runtime.
        fault = fault_in(backend.compile(finish(legal, backend.target)).run(feeds), expected, feeds)
        assert not fault, f"{fault}\n{listing(graph)}"


def check_with_kernels_missing(context, case):
    """The graph is then cut into pieces, or reaches decompositions that this backend never needs."""
    backend = context._candidates.first
    whole, chooser = backend.target, random.Random(listing(case.graph))
    # Without a cast nothing could be widened, and decompositions would add up in float16. Every real table has one.
    needed = {"cast"} if "float16" in whole.kernels["add"].types else set()
    used = {node.op for node in case.graph.nodes} & whole.kernels.keys()
    removed = [op for op in sorted(used - needed) if chooser.random() < 0.4]
    change_kernels(backend, lambda kernels: {op: support for op, support in kernels.items() if op not in removed})
    try:
        check(context, case)
    except AssertionError as error:
        raise AssertionError(f"without {removed}: {error}") from None
    finally:
        backend.target = whole


def check_named(context, case):
    """One build serves each size as the graph written for that size does."""
    values = [*case.graph.inputs.values(), *(value for node in case.graph.nodes for value in node.outputs)]
    with rebuild(context, case.graph) as built:
        for size in (case.size, 1, 0, case.size + 4):
            if min(min(_sizes(value, size), default=1) for value in values) < 0:
                continue
            feeds, has_empty = case.feeds(size), any(0 in _sizes(value, size) for value in values)
            try:
                expected = case.with_number(size)[1] | _empty_outputs(case.graph, size)
            except Unspecified:
                continue
            except TypeError:
                expected = None
            try:
                results = context.compute(built, {name: feeds[name] for name in built.inputs})
            except TypeError as error:
                # An operator may refuse to make nothing, as a window that is larger than its image does.
                refused = expected is None or (has_empty and " needs " in str(error))
                assert refused, f"n={size}: {error}\n{listing(case.graph)}"
            else:
                fault = "it ran" if expected is None else fault_in(results, expected, feeds)
                assert not fault, f"n={size}: {fault}\n{listing(case.graph)}"


def check_exported(case, path):
    """Unless the export is refused, the format's own runtime gives the answer at two sizes."""
    if any(value.data_type in NIBBLES for value in (*case.graph.inputs.values(), *case.graph.outputs.values())):
        return  # Their Python bindings have no arrays of 4 bits.
    with rebuild(webnn.create_context(backend="reference"), case.graph) as built:
        try:
            built.export(path)
        except webnn.NotSupportedError:
            return
    for size in (case.size, case.size + 4):
        try:
            expected = case.with_number(size)[1]
        except (TypeError, Unspecified):
            continue
        feeds = {name: array for name, array in case.feeds(size).items() if name in built.inputs}
        # These optimisers of ONNX Runtime change the rounding of any file: see `optimizers.ALWAYS_DISABLED`.
        results = baseline(path, feeds, disabled_optimizers=["DoubleQDQPairsRemover", "WeightBiasQuantization"])
        fault = fault_in({name: np.array(result) for name, result in results.items()}, expected, feeds)
        assert not fault, f"n={size}: {fault}\n{listing(case.graph)}"


def _sizes(value, size):
    return [dims.evaluate(dim, named_sizes(size)) for dim in value.shape]


def _empty_outputs(graph, size):
    """No graph can be written with a size of 0, so the one for a number leaves these out."""
    return {
        name: Estimate.exactly(np.zeros(_sizes(value, size), STORAGE[value.data_type]))
        for name, value in graph.outputs.items()
        if 0 in _sizes(value, size)
    }


def _smallest(context, graph, feeds, fault):
    """Drop outputs, and turn inner values into inputs, for as long as the fault stays."""
    known = estimate_graph(graph, feeds)
    feeds = dict(feeds)

    def candidates():
        made = [value for node in graph.nodes for value in node.outputs]
        for value in made:
            yield prune(Graph(graph.inputs, graph.nodes, {"y": value}))
        for node in reversed(graph.nodes):
            if set(node.outputs).isdisjoint(graph.outputs.values()):
                cut = {f"c{len(feeds) + index}": value for index, value in enumerate(node.outputs)}
                feeds.update({name: np.array(known[value].array, order="C") for name, value in cut.items()})
                yield prune(Graph({**graph.inputs, **cut}, [n for n in graph.nodes if n is not node], graph.outputs))

    while True:
        for smaller in candidates():
            if len(smaller.nodes) + len(smaller.outputs) < len(graph.nodes) + len(graph.outputs):
                with contextlib.suppress(Unspecified):
                    estimates = estimate_graph(smaller, feeds)
                    expected = {name: estimates[value] for name, value in smaller.outputs.items()}
                    if found := fault_on(context, smaller, feeds, expected):
                        graph, fault = smaller, found
                        break
        else:
            return graph, fault
