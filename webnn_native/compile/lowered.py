"""What the passes make of a graph. It is remembered, so that a later process goes straight to the backend's own cache.

Weights are kept as their digests. If the backend has lost its entry and reads one, the passes run after all.
"""

import functools
from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

from ..backends.base import Backend
from ..cache import serialization
from ..cache.folders import recall, remember
from ..ir.graph import Graph, Origin
from ..ir.weights import Weight, content_key
from ..passes.target import Fusion, Target

_LEAST_NODES = 16  # Below this the passes take less time than reading an entry.
_LEAST_REFERRED_BYTES = 4096


class Lowered(NamedTuple):
    graph: Graph
    refused: dict[Origin, str]  # Operators that the target cannot run, each with what it lacks.
    merged: dict[Origin, Origin]  # From a duplicate to the operator that does its work.
    idle: set[Origin]  # Operators that were dropped because they change nothing.
    fused: dict[Origin, Fusion]
    precisions: dict[Origin, str]  # Operators that run in bfloat16, int8 or int4.
    saturating: frozenset[str]  # Inputs that were narrowed to int32 and need no check.
    limits: Mapping[str, int]  # The graph is exact only while its inputs keep to these.
    without_nan: tuple[str, ...]  # Inputs in which a NaN would be rounded to a number.


def describe_refusals(refused: Mapping[Origin, str]) -> str:
    by_reason: dict[str, list[str]] = {}
    for origin, reason in refused.items():
        by_reason.setdefault(reason, []).append(str(origin))
    return "; ".join(
        f"{reason}: "
        + ", ".join(name if count == 1 else f"{name} ({count} times)" for name, count in Counter(names).items())
        for reason, names in by_reason.items()
    )


class Prepared(NamedTuple):
    lowered: Lowered
    finished: Graph | None  # The whole of it after the late passes, if it is not to be cut into pieces.


def prepared(graph: Graph, backend: Backend, target: Target, prepare: Callable[[], Prepared]) -> Prepared:
    """On an accelerator the target depends on the device and its driver, so nothing is remembered."""
    settings = backend.settings
    is_model = len(graph.nodes) >= _LEAST_NODES and graph.nodes[-1].origin.imported
    if settings.cache_dir is None or not is_model or backend.device != "cpu" or settings.options or not backend.proven:
        return prepare()
    origins = list(dict.fromkeys(node.origin for node in graph.nodes))
    numbers = {origin: number for number, origin in enumerate(origins)}
    # The passes treat the nodes of one operator together, and some look at what it was.
    written = [(numbers[node.origin], node.origin.op, node.origin.imported) for node in graph.nodes]
    key = ("passes", backend.name, backend.precision, repr((sorted(target.kernels), written)))

    def refer(found: object) -> Hashable | None:
        if isinstance(found, Weight) and found.nbytes >= _LEAST_REFERRED_BYTES:
            return content_key(found), found.shape, found.data_type
        return numbers.get(found) if isinstance(found, Origin) else None

    @functools.cache
    def real_weights() -> dict[str, Weight]:
        lowered, finished = prepare()
        return {content_key(w): w for w in (*lowered.graph.weights(), *(finished.weights() if finished else ()))}

    def resolve(reference: Any) -> object:
        if isinstance(reference, int):
            return origins[reference]
        known_key, shape, data_type = reference
        weight = Weight(lambda: real_weights()[known_key].stored_bytes(), shape, data_type)
        weight.known_key = known_key
        return weight

    if (stored := recall(graph, settings.cache_dir, key)) is not None:
        return serialization.loads(stored, resolve)
    made = prepare()
    if made.finished is not None:
        remember(graph, settings.cache_dir, key, serialization.dumps(made, refer))
    return made
