"""Finds the operator at which a backend parts from the reference."""

import bisect
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ... import kernels
from ...context import MLContext
from ...errors import WebNNError
from ...ir.data_types import Array
from ...ir.graph import Graph, Node, Value
from ..differences import Difference
from ..tolerances import Tolerances
from .replay import run_nodes

# A model's inner values can be far larger than memory, so they are traced in stretches of about this size.
MAX_TRACED_BYTES = 128 << 20


class Finding(NamedTuple):
    node: Node
    cause: str
    inputs: Sequence[Array]
    details: Sequence[str]


class _Traced(NamedTuple):
    """One node of a trace. Each difference is None where it is within the tolerance."""

    by_itself: Difference | None
    overall: Difference | None
    how: str


class Locator:
    """`graph` has numbers for dimensions."""

    def __init__(self, context: MLContext, graph: Graph, feeds: Mapping[str, Array], tolerances: Tolerances) -> None:
        self._context = context
        self._graph = graph
        self._tolerances = tolerances
        self._given = {value: feeds[name] for name, value in graph.inputs.items()}
        self._last_read = {value: index for index, node in enumerate(graph.nodes) for value in node.inputs}
        self._last_read |= dict.fromkeys(graph.outputs.values(), len(graph.nodes))

    def by_tracing(self, outputs: Collection[Value] = ()) -> Finding | None:
        """Have the backend give every inner value. None if nothing differs then, as when the fault is in a fusion.

        The search starts from `outputs`, or else from all.
        """
        outputs = outputs or list(self._graph.outputs.values())
        finding = self._by_tracing(outputs, hidden=set())
        if (finding is None or finding.cause == "accumulated") and (hidden := _inside_integer_kernels(self._graph)):
            fused = self._by_tracing(outputs, hidden)
            if fused is not None and fused.cause == "operator":
                return self._blaming_the_kernel(fused, hidden)
        return finding

    def _blaming_the_kernel(self, finding: Finding, hidden: set[Value]) -> Finding:
        """The fault shows at a quantise, and belongs to the operator between that and the dequantises."""
        makers = {value: node for node in self._graph.nodes for value in node.outputs}
        node = finding.node
        while node.op in ("quantize_linear", "relu") and node.inputs[0] in hidden:
            node = makers[node.inputs[0]]
        inputs = next(arrays for traced, _, arrays in self._trace(hidden) if traced is node)
        return Finding(node, "combination", inputs, finding.details)

    def _by_tracing(self, outputs: Collection[Value], hidden: set[Value]) -> Finding | None:
        try:
            steps = {node: step for node, step, _ in self._trace(hidden)}
        except WebNNError as error:
            unchecked = Finding(self._graph.nodes[-1], "failure", (), [f"its inner values could not be read: {error}"])
            return self.by_bisection(only_failures=True) or unchecked
        # Plenty may differ and do no harm, such as a mask that overflows, so the search starts from the outputs.
        tainted = self._leading_to(outputs, {node for node, step in steps.items() if step.overall})
        suspects = [node for node in tainted if steps[node].by_itself] or [
            node for node, step in steps.items() if step.by_itself and np.isfinite(step.by_itself.error)
        ]
        if not tainted and not suspects:
            return None
        culprit = (suspects or tainted)[0]
        inputs = next(arrays for node, _, arrays in self._trace(hidden) if node is culprit)
        step = steps[culprit]
        details = [str(step.by_itself or step.overall), f"ran as: {step.how}"]
        return Finding(culprit, "operator" if suspects else "accumulated", inputs, details)

    def by_bisection(self, only_failures: bool = False) -> Finding | None:
        """The last node of the shortest start of the graph that fails, or else hands on something wrong."""
        nodes = self._graph.nodes
        faults: dict[int, Finding | None] = {}

        def is_faulty(index: int) -> bool:
            found = self._fault_up_to(index)
            faults[index] = None if only_failures and found and found.cause != "failure" else found
            return faults[index] is not None

        return faults.get(bisect.bisect_left(range(len(nodes)), True, key=is_faulty))

    def _fault_up_to(self, index: int) -> Finding | None:
        nodes, expected = self._graph.nodes[: index + 1], dict(self._given)
        for position, node in enumerate(nodes):
            inputs = _read(node, expected)
            expected.update(zip(node.outputs, kernels.evaluate(node, inputs)))
            self._forget(node, position, expected)
        handed_on = [v for node in nodes for v in node.outputs if self._last_read.get(v, 0) > index]
        try:
            actual, _ = run_nodes(self._context, nodes, self._given, handed_on)
        except WebNNError as error:
            return Finding(nodes[-1], "failure", inputs, [str(error)])
        found = _first_wrong(self._tolerances.with_steps(v).compare(actual[v], expected[v]) for v in handed_on)
        return found and Finding(nodes[-1], "combination", inputs, [str(found)])

    def _trace(self, hidden: set[Value]) -> Iterator[tuple[Node, _Traced, list[Array]]]:
        """The backend is not asked for the `hidden` values, so it may fuse them away. The kernels stand in for it."""
        actual, expected, position = dict(self._given), dict(self._given), 0
        for stretch in _stretches(self._graph.nodes):
            wanted = [value for node in stretch for value in node.outputs if value not in hidden]
            made, placement = run_nodes(self._context, stretch, actual, wanted or stretch[-1].outputs)
            actual |= made
            for node, site in zip(stretch, placement):
                inputs = _read(node, actual)
                expected.update(zip(node.outputs, kernels.evaluate(node, _read(node, expected))))
                own = list(zip(node.outputs, kernels.evaluate(node, inputs)))
                actual.update(pair for pair in own if pair[0] in hidden)
                by_itself = _first_wrong(self._tolerances.by_itself(node).compare(actual[v], a) for v, a in own)
                overall = _first_wrong(self._tolerances.of(v).compare(actual[v], expected[v]) for v in node.outputs)
                how = ", ".join(filter(None, (site.backend, site.device, site.data_type, site.reason)))
                yield node, _Traced(by_itself, overall, how), inputs
                self._forget(node, position, actual, expected)
                position += 1

    def _forget(self, node: Node, position: int, *stores: dict[Value, Array]) -> None:
        for value in (*node.inputs, *node.outputs):
            if self._last_read.get(value, 0) <= position:
                for store in stores:
                    store.pop(value, None)

    def _leading_to(self, values: Collection[Value], among: Collection[Node]) -> list[Node]:
        """The nodes from which `values` can be reached without leaving `among`, in order."""
        reached, found = set(values), []
        for node in reversed(self._graph.nodes):
            if node in among and not reached.isdisjoint(node.outputs):
                found.append(node)
                reached.update(node.inputs)
        return found[::-1]


def _inside_integer_kernels(graph: Graph) -> set[Value]:
    """The floats between dequantises and a quantise, which a backend that computes in integers never makes."""
    readers: dict[Value, list[Node]] = {}
    for node in graph.nodes:
        for value in node.inputs:
            readers.setdefault(value, []).append(node)
    dequantized = {node.outputs[0] for node in graph.nodes if node.op == "dequantize_linear"}

    def only_reader(value: Value, op: str) -> Node | None:
        found = readers.get(value, [])
        return found[0] if len(found) == 1 and found[0].op == op else None

    results = set()
    for node in (node for node in graph.nodes if not dequantized.isdisjoint(node.inputs)):
        chain = [node.outputs[0], *(relu.outputs if (relu := only_reader(node.outputs[0], "relu")) else ())]
        if only_reader(chain[-1], "quantize_linear"):
            results.update(chain)
    return (results and results | dequantized) - set(graph.outputs.values())


def _read(node: Node, arrays: Mapping[Value, Array]) -> list[Array]:
    return [arrays[value] if value.weight is None else value.weight.array() for value in node.inputs]


def _first_wrong(differences: Iterator[Difference]) -> Difference | None:
    return next((found for found in differences if found.wrong), None)


def _stretches(nodes: Sequence[Node]) -> Iterator[Sequence[Node]]:
    start, size = 0, 0
    for stop, node in enumerate(nodes, 1):
        size += sum(value.nbytes for value in node.outputs)
        if size >= MAX_TRACED_BYTES or stop == len(nodes):
            yield nodes[start:stop]
            start, size = stop, 0
