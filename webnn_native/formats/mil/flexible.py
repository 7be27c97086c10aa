"""The two ways in which a Core ML model has dynamic dimensions: ranges, and lists of shapes."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ...ir import dims
from ...ir.dims import Shape
from ...ir.graph import Graph
from .library import coremltools

MOST_ENUMERATED = 128
# Where a range ends if nothing says otherwise. An ML Program's must have an end.
USUAL_LARGEST = 4096


def counted_sizes(graph: Graph) -> set[dims.Dim]:
    """The dynamic sizes that become data, and so must stay exact."""
    found = {size for node in graph.nodes if node.op == "_dimensions" for size in node.options["values"]}
    found |= {node.options["count"] for node in graph.nodes if node.op == "_arange"}
    return {size for size in found if not isinstance(size, int)}


class Ranged(NamedTuple):
    bounds: Mapping[str, tuple[int, int]]  # Both are included.
    default: Mapping[str, int]

    @property
    def largest(self) -> Sequence[Mapping[str, int]]:
        return [{name: highest for name, (_, highest) in self.bounds.items()}]

    def describe(self, shape: Shape) -> Any:
        def described(dim: dims.Dim) -> Any:
            if isinstance(dim, int):
                return dim
            ends = [dims.evaluate(dim, {name: pair[end] for name, pair in self.bounds.items()}) for end in (0, 1)]
            default = dims.evaluate(dim, self.default)
            return coremltools().RangeDim(max(min(*ends, default), 1), max(*ends, default), default)

        return coremltools().Shape([described(dim) for dim in shape])


class Enumerated(NamedTuple):
    """The inputs take their shapes from the same entry. The first is the default."""

    entries: Sequence[Mapping[str, int]]

    @property
    def largest(self) -> Sequence[Mapping[str, int]]:
        return self.entries

    def describe(self, shape: Shape) -> Any:
        shapes = [tuple(dims.evaluate(dim, sizes) for dim in shape) for sizes in self.entries]
        return coremltools().EnumeratedShapes(shapes if shapes[1:] else shapes * 2)  # It takes no fewer.
