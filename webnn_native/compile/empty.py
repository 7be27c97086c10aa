"""Inputs and outputs with no elements, which runtimes fail on, or each have their own answer for."""

from collections.abc import Callable, Mapping

import numpy as np

from ..backends.base import Backend
from ..ir import dims
from ..ir.data_types import STORAGE
from ..ir.graph import Graph
from ..ir.weights import Weight
from ..passes.legalize.ranks import ELEMENTWISE
from ..runtime.plan import Invocation, Plan, Slot
from ..runtime.program import Program

_SAFE_WHEN_EMPTY = ELEMENTWISE | {"concat", "expand", "reshape", "slice", "split", "transpose", "_arange"}


def never_empty(graph: Graph, backend: Backend) -> set[dims.Dim]:
    """The sizes that the backend's general executable cannot take to be 0."""
    safe = _SAFE_WHEN_EMPTY if backend.takes_empty_operands else frozenset()
    values = [] if safe else list(graph.inputs.values())
    for node in (node for node in graph.nodes if node.op not in safe):
        values += *(node.inputs[:1] if safe and node.op == "_cached_attention" else node.inputs), *node.outputs
    return {dim for value in values for dim in value.shape if not isinstance(dim, int)}


def for_sizes(graph: Graph, sizes: Mapping[str, int], compile: Callable[[Graph], Program]) -> Program:
    """The graph at fixed sizes. What is empty there is folded away, and never reaches the backend."""
    from ..passes.specialize import specialize  # Not needed on a warm start.

    fixed = specialize(graph, sizes)
    program = compile(fixed) if fixed.outputs else None
    if program and len(fixed.inputs) + len(fixed.outputs) == len(graph.inputs) + len(graph.outputs):
        return program
    inputs, outputs = {n: graph.inputs[n] for n in fixed.inputs}, {n: graph.outputs[n] for n in fixed.outputs}
    empty: dict[Slot, Weight] = {}
    for value in (value for name, value in graph.outputs.items() if name not in outputs):
        shape = [dims.evaluate(dim, sizes) for dim in value.shape]
        empty[value] = Weight.copying(np.zeros(shape, STORAGE[value.data_type]), value.data_type)
    plan = Plan(inputs, [Invocation(program.executable, inputs, outputs)] if program else [], graph.outputs, empty)
    return program._replace(executable=plan) if program else Program(plan, {}, {})
