"""Serves the sizes of a graph's dynamic dimensions from as few compiled models as may be.

Each is compiled at the first run that needs it, because only a run's sizes are sure to be valid ones.
"""

import contextvars
import threading
from abc import abstractmethod
from collections.abc import Callable, Container, Mapping, Sequence

from cachetools import LRUCache

from ...errors import ValidationError
from ...formats.mil.flexible import Ranged, counted_sizes
from ...ir import dims
from ...ir.data_types import Array
from ...ir.graph import Graph, Origin
from ...passes.legalize.integer_limits import LARGEST_COUNT
from ...passes.optimize.simplify import simplify
from ...passes.specialize import specialize
from ...runtime.boundary import PastLimit
from ...runtime.buffer import Buffer
from ...runtime.executable import Buffers, SelfPlacing
from .predictor import Predictor

Sizes = Mapping[str, int]
# Gives a predictor for each graph, all of one compiled model.
Load = Callable[[Sequence[Graph], Ranged | None], Sequence[Predictor]]

# A range is no wider than it has to be, since Core ML plans for its end.
_FIRST_BATCH, _FIRST_SIZE, _GROWTH = 16, 512, 8
_MODELS_KEPT = 2


class _BySizes(SelfPlacing):
    def __init__(self, graph: Graph, in_float16: Container[Origin], load: Load) -> None:
        self._graph, self.in_float16, self._load = graph, in_float16, load
        self._sources = dims.name_sources({name: value.shape for name, value in graph.inputs.items()})
        self._counted = counted_sizes(graph)
        self._context = contextvars.copy_context()  # It has the model's name, for the cache.
        self._last: Predictor | None = None
        self._lock = threading.Lock()

    @property
    def devices(self) -> Mapping[Origin, str]:  # type: ignore[override]
        return self._last.devices if self._last else {}

    def run(self, inputs: dict[str, Array]) -> dict[str, Array]:
        return self._for(inputs).run(inputs)

    def dispatch(self, inputs: Buffers, outputs: Buffers) -> None:
        self._for(inputs).dispatch(inputs, outputs)

    def _for(self, inputs: Mapping[str, Array | Buffer]) -> Predictor:
        sizes = {size: inputs[name].shape[axis] for size, (name, axis) in self._sources.items()}
        for dim in (dim for dim in self._counted if abs(dims.evaluate(dim, sizes)) > LARGEST_COUNT):
            raise PastLimit(f"the size {dim} is over {LARGEST_COUNT}, the most that Core ML computes with exactly")
        with self._lock:
            self._last = predictor = self._context.run(self._predictor, sizes)
        return predictor

    @abstractmethod
    def _predictor(self, sizes: Sizes) -> Predictor: ...


class InRanges(_BySizes):
    """One model with a range for each dimension. A size beyond its range makes a model with a wider one."""

    _bounds: Mapping[str, tuple[int, int]] = {}

    def _predictor(self, sizes: Sizes) -> Predictor:
        if self._last and all(lowest <= sizes[name] <= highest for name, (lowest, highest) in self._bounds.items()):
            return self._last
        bounds = {name: (self._lowest(name, size), self._highest(name, size)) for name, size in sizes.items()}
        (predictor,) = self._load([self._graph], Ranged(bounds, sizes))
        self._bounds = bounds
        return predictor

    def _lowest(self, name: str, size: int) -> int:
        """The least at which nothing is empty."""
        shapes = {dim for node in self._graph.nodes for value in node.outputs for dim in value.shape}
        own = [dim for dim in shapes if dims.names_in(dim) == {name}]
        return next((n for n in range(1, size) if all(_is_positive(dim, {name: n}) for dim in own)), size)

    def _highest(self, name: str, size: int) -> int:
        source, axis = self._sources[name]
        is_batch = axis == 0 and self._graph.inputs[source].rank > 1
        highest = self._bounds[name][1] if self._bounds else _FIRST_BATCH if is_batch else _FIRST_SIZE
        while highest < size:
            highest *= _GROWTH
        return highest


class InFunctions(_BySizes):
    """A function of fixed shapes for each of the `expected` sizes. They share one model's weights and state."""

    def __init__(self, graph: Graph, in_float16: Container[Origin], load: Load, expected: Sequence[Sizes]) -> None:
        super().__init__(graph, in_float16, load)
        self._expected = expected
        self._models: LRUCache[object, dict[tuple[int, ...], Predictor]] = LRUCache(_MODELS_KEPT)

    def _predictor(self, sizes: Sizes) -> Predictor:
        own = tuple(sizes.values())
        family = dict.fromkeys(tuple(entry.get(name, size) for name, size in sizes.items()) for entry in self._expected)
        key = tuple(family) if own in family else (own,)
        if key not in self._models:
            graphs = {}
            for member in key:
                try:
                    graphs[member] = simplify(specialize(self._graph, dict(zip(sizes, member)))).graph
                except ValidationError:  # Such as more tokens than the cache has capacity for.
                    if member == own:
                        raise
            self._models[key] = dict(zip(graphs, self._load(list(graphs.values()), None)))
        return self._models[key][own]


def _is_positive(dim: dims.Dim, sizes: Sizes) -> bool:
    try:
        return dims.evaluate(dim, sizes) > 0
    except ZeroDivisionError:
        return False
