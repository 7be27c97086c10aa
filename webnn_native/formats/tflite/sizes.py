"""Makes a file work out the sizes that depend on its dynamic dimensions, which our own runner feeds as inputs."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from ...ir import dims
from ...ir.dims import Dim
from .emitter import Emitter, Tensor, like
from .subgraph import Subgraph


@dataclass(frozen=True)
class _Size:
    """A one-element tensor, whose arithmetic becomes operators."""

    e: Emitter
    tensor: Tensor

    def __add__(self, other: _Size) -> _Size:
        return self._with("ADD", other)

    def __mul__(self, other: _Size) -> _Size:
        return self._with("MUL", other)

    def __floordiv__(self, other: _Size) -> _Size:
        return self._with("FLOOR_DIV", other)

    def _with(self, code: str, other: _Size) -> _Size:
        return _Size(self.e, self.e.op(code, [self.tensor, other.tensor], like(self.tensor)))


def with_own_sizes(subgraph: Subgraph) -> Subgraph:
    e, sources = Emitter(), dims.name_sources({name: tensor.shape for name, tensor in subgraph.inputs.items()})

    @functools.cache
    def measured(dimension: str) -> _Size:
        name, axis = sources[dimension]
        source = subgraph.inputs[name]
        shape = e.op("SHAPE", [source], Tensor((len(source.shape),), "int32"), outType="int32")
        return _Size(e, e.op("STRIDED_SLICE", [shape, [axis], [axis + 1], [1]], Tensor((1,), "int32")))

    @functools.cache
    def computed(formula: Dim) -> Tensor:
        return dims.fold(formula, lambda number: _Size(e, e.sizes([number])), measured).tensor

    def made(fed: Tensor) -> Tensor:
        parts = [computed(formula) for formula in fed.formulas or ()]
        joined = e.op("CONCATENATION", parts, Tensor((len(parts),), "int32"), axis=0) if parts[1:] else parts[0]
        return joined if joined.shape == fed.shape else e.reshape(joined, fed.shape)

    own = {fed: made(fed) for fed in subgraph.fed_sizes()}
    rest = [
        op._replace(inputs=[tensor and own.get(tensor, tensor) for tensor in op.inputs]) for op in subgraph.operators
    ]
    return subgraph._replace(operators=e.operators + rest)
