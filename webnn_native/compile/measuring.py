"""Trying compiled graphs out: inputs to run them on, how far apart their answers are, and how long they take."""

import time
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import TypeVar

import numpy as np

from ..ir import dims
from ..ir.conditions import Condition
from ..ir.data_types import STORAGE, Array
from ..ir.graph import Graph

_Name = TypeVar("_Name", bound=Hashable)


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


def relative_error(actual: Mapping[str, Array], expected: Mapping[str, Array]) -> float:
    """The largest difference in any output, over that output's largest finite magnitude."""
    worst = 0.0
    for name, wanted in expected.items():
        differ = (actual[name] != wanted) & ~(np.isnan(actual[name]) & np.isnan(wanted))
        if differ.any():
            with np.errstate(all="ignore"):
                distance = np.abs(actual[name][differ].astype(np.float64) - wanted[differ]).max()
                error = distance / np.abs(wanted[np.isfinite(wanted)].astype(np.float64)).max(initial=0)
            worst = max(worst, np.inf if np.isnan(error) else float(error))
    return worst


def take_turns(
    contenders: Mapping[_Name, Callable[[], object]],
    rounds: int,
    seconds_each: float = np.inf,
    least_rounds: int = 3,
    after_round: Callable[[], object] = lambda: None,
) -> dict[_Name, list[float]]:
    """Seconds for each call. Changing who starts spreads the machine's drift; one that has had its time sits out."""
    times: dict[_Name, list[float]] = {name: [] for name in contenders}
    for turn in range(rounds):
        names = [name for name in contenders if turn < least_rounds or sum(times[name]) < seconds_each]
        for index in range(turn, turn + len(names)):
            name = names[index % len(names)]
            start = time.perf_counter()
            contenders[name]()
            times[name].append(time.perf_counter() - start)
        after_round()
    return times
