"""Makes a file work out the sizes that depend on its dynamic dimensions, which our own runner feeds as inputs."""

import functools
from collections.abc import Iterable

from ...ir import dims
from ...ir.dims import Dim
from ..sizes import computed
from .emitter import Emitter, Tensor, like
from .subgraph import Subgraph


def with_own_sizes(subgraph: Subgraph, excesses: Iterable[Dim] = ()) -> Subgraph:
    """See `FileOptions` for `excesses`."""
    e, sources = Emitter(), dims.name_sources({name: tensor.shape for name, tensor in subgraph.inputs.items()})

    @functools.cache
    def measured(dimension: str) -> Tensor:
        name, axis = sources[dimension]
        source = subgraph.inputs[name]
        shape = e.op("SHAPE", [source], Tensor((len(source.shape),), "int32"), outType="int32")
        return e.op("STRIDED_SLICE", [shape, [axis], [axis + 1], [1]], Tensor((1,), "int32"))

    @functools.cache
    def vector(formula: Dim) -> Tensor:
        return computed(formula, lambda n: e.sizes([n]), measured, lambda op, a, b: e.op(op.upper(), [a, b], like(a)))

    def made(fed: Tensor) -> Tensor:
        parts = [vector(formula) for formula in fed.formulas or ()]
        joined = e.op("CONCATENATION", parts, Tensor((len(parts),), "int32"), axis=0) if parts[1:] else parts[0]
        return joined if joined.shape == fed.shape else e.reshape(joined, fed.shape)

    for excess in map(vector, excesses):
        e.op("GATHER", [[0], e.op("MAXIMUM", [excess, [0]], like(excess))], like(excess), axis=0)
    own = {fed: made(fed) for fed in subgraph.fed_sizes()}
    rest = [
        op._replace(inputs=[tensor and own.get(tensor, tensor) for tensor in op.inputs]) for op in subgraph.operators
    ]
    return subgraph._replace(operators=e.operators + rest)
