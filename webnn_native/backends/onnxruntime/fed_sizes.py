"""Dynamic dimensions on an accelerator: the host works out all that depends on the sizes alone, and feeds it.

ONNX would do that with `Shape` and integer arithmetic, which a provider leaves to the CPU. Allowing that would also let
any other operator move there, unreported.
"""

import functools
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ...errors import OperationError
from ...formats.onnx.emitter import SizeInput
from ...ir import dims
from ...ir.data_types import Array
from ...ir.graph import Graph, Node
from ...passes.analysis.ranges import LARGEST_SIZE
from ...passes.support import Support, each
from ...runtime.buffer import Buffer

_COUNTING = "_arange _dimensions"


def size_kernels(data_type: str) -> dict[str, Support]:
    """For a table. The results are int64 whatever the type, which tells narrowing whether the table has int64."""
    return each(_COUNTING, Support((data_type,), when=lambda node: bool(node.dimension_names())))


class Counted(NamedTuple):
    graph: Graph
    nodes: dict[str, Node]  # The node that each new input stands for.


def with_counts_as_inputs(graph: Graph) -> Counted:
    prefix = "count"
    while any(name.startswith(prefix) for name in (*graph.inputs, *graph.outputs)):
        prefix += "_"
    counting = [node for node in graph.nodes if node.op in _COUNTING.split()]
    nodes = {f"{prefix}{index}": node for index, node in enumerate(counting)}
    inputs = {**graph.inputs, **{name: node.outputs[0] for name, node in nodes.items()}}
    return Counted(Graph(inputs, [n for n in graph.nodes if n.op not in _COUNTING.split()], graph.outputs), nodes)


class FedSizes:
    """`lists` are the shapes and bounds that operators take, and `counts` the tensors that are made of sizes."""

    def __init__(self, graph: Graph, lists: Mapping[str, SizeInput], counts: Mapping[str, Node]) -> None:
        self._sources = dims.name_sources({name: value.shape for name, value in graph.inputs.items()})
        # A loop over one shape works them out once.
        self._arrays = functools.lru_cache(1)(functools.partial(_arrays, lists, counts))

    def for_inputs(self, inputs: Mapping[str, Array] | Mapping[str, Buffer]) -> dict[str, Array]:
        return self._arrays(tuple(self.named(inputs).items()))

    def named(self, inputs: Mapping[str, Array] | Mapping[str, Buffer]) -> dict[str, int]:
        return {dim: inputs[name].shape[axis] for dim, (name, axis) in self._sources.items()}


def _arrays(
    lists: Mapping[str, SizeInput], counts: Mapping[str, Node], named: tuple[tuple[str, int], ...]
) -> dict[str, Array]:
    sizes = dict(named)
    arrays = {
        name: np.array([dims.evaluate(dim, sizes) for dim in given], kind) for name, (given, kind) in lists.items()
    }
    for name, node in counts.items():
        given = [node.options["count"]] if node.op == "_arange" else node.options["values"]
        numbers = [dims.evaluate(dim, sizes) for dim in given]
        # Narrowing to int32 has relied on this.
        if any(abs(number) > LARGEST_SIZE for number, dim in zip(numbers, given) if not isinstance(dim, int)):
            raise OperationError(
                f"{node.origin} computes with the size {max(numbers)}, and an accelerator takes dynamic sizes up to "
                f"{LARGEST_SIZE}; give the dimensions as numbers"
            )
        arrays[name] = np.arange(*numbers, dtype=np.int64) if node.op == "_arange" else np.array(numbers, np.int64)
    return arrays
