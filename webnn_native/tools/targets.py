"""A model or a graph, as the tools take either."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TypeAlias

from numpy.typing import ArrayLike

from ..context import MLContext
from ..graph import MLGraph
from ..ir.data_types import Array
from ..model import Model
from .inputs import made_up_inputs

Target: TypeAlias = Model | MLGraph


def feeds_for(target: Target, inputs: Mapping[str, ArrayLike] | None) -> dict[str, Array]:
    """The user's inputs, or made-up ones, checked and in the types that the target's graphs take."""
    if not isinstance(target, Model | MLGraph):
        raise TypeError(f"the target must be a Model or an MLGraph; got {type(target).__name__}")
    given = made_up_inputs(target.inputs) if inputs is None else inputs
    if isinstance(target, Model):
        return target._read_inputs(given)
    return {name: array.copy() for name, array in target._live().signature.read(given)[0].items()}


def graph_on(target: Target, inputs: Mapping[str, ArrayLike], context: MLContext) -> MLGraph:
    """The target, built again on another context. A model is built for the shapes of `inputs`."""
    if isinstance(target, Model):
        return Model(target._source, context).build(inputs=inputs)
    return MLGraph(context, target._live().source)


def files_of(target: Target) -> Collection[Path]:
    """What the target was read from, which no report on it may replace."""
    return target._source.files if isinstance(target, Model) else target._live().source.files
