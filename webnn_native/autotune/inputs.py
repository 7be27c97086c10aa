"""Inputs to try executables on, when the user has given none or too few."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from ..ir import dims
from ..ir.conditions import Condition
from ..ir.data_types import STORAGE, Array
from ..ir.graph import Graph

_REPEATS = 16


def made_up(name: str, shape: Sequence[int], data_type: str, random: "np.random.Generator") -> Array:
    """Integers are 0 or 1, which any table of embeddings has. A mask is all ones, so that no row is masked whole."""
    dtype = np.dtype(STORAGE.get(data_type, data_type))
    if "mask" in name.lower():
        return np.ones(shape, dtype)
    values = random.standard_normal(shape, np.float32) if dtype.kind == "f" else random.integers(0, 2, shape)
    return np.asarray(values, dtype)


def made_up_inputs(graph: Graph, sizes: Mapping[str, int]) -> dict[str, Array]:
    random = np.random.default_rng(0)
    return {
        name: made_up(name, [dims.evaluate(dim, sizes) for dim in value.shape], value.data_type, random)
        for name, value in graph.inputs.items()
    }


def smaller_inputs(
    graph: Graph, conditions: Iterable[Condition], sizes: Mapping[str, int], feeds: Mapping[str, Array]
) -> list[dict[str, Array]]:
    """`feeds`, cut down to up to three other shapes at which the graph is valid."""
    found = []
    for less in (1, 2, 3):
        large = [name for name in sizes if sizes[name] > less]
        largest = [name for name in large if sizes[name] == max(sizes.values())]  # They may have to stay equal.
        options = [{**sizes, **{name: sizes[name] - less for name in names}} for names in (largest, large) if names]
        for new in options:
            if all(condition.holds(new) for condition in conditions if condition.names() <= new.keys()):
                cuts = {
                    n: tuple(slice(dims.evaluate(d, new)) for d in value.shape) for n, value in graph.inputs.items()
                }
                found.append({name: np.array(feeds[name][cut], order="C") for name, cut in cuts.items()})
                break
    return found


def larger_batch(
    graph: Graph, conditions: Iterable[Condition], sizes: Mapping[str, int], feeds: Mapping[str, Array]
) -> dict[str, Array] | None:
    """`feeds` with their rows repeated, if the graph has a dynamic batch."""
    batch = {name for value in graph.inputs.values() for dim in value.shape[:1] for name in dims.names_in(dim)}
    new = {name: size * _REPEATS if name in batch else size for name, size in sizes.items()}
    if not batch or not all(condition.holds(new) for condition in conditions if condition.names() <= new.keys()):
        return None
    return {n: np.resize(feeds[n], [dims.evaluate(dim, new) for dim in v.shape]) for n, v in graph.inputs.items()}
