"""What the passes make of a graph."""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from ..ir.graph import Graph, Origin
from ..passes.target import Fusion


class Lowered(NamedTuple):
    graph: Graph
    refused: dict[Origin, str]  # Operators that the target cannot run, each with what it lacks.
    merged: dict[Origin, Origin]  # From a duplicate to the operator that does its work.
    idle: set[Origin]  # Operators that were dropped because they change nothing.
    fused: dict[Origin, Fusion]
    precisions: dict[Origin, str]  # Operators that run in bfloat16, int8 or int4.
    saturating: frozenset[str]  # Inputs that were narrowed to int32 and need no check.
    limits: Mapping[str, int]  # The graph is exact only while its inputs keep to these.


def describe_refusals(refused: Mapping[Origin, str]) -> str:
    by_reason: dict[str, list[str]] = {}
    for origin, reason in refused.items():
        by_reason.setdefault(reason, []).append(str(origin))
    return "; ".join(
        f"{reason}: "
        + ", ".join(name if count == 1 else f"{name} ({count} times)" for name, count in Counter(names).items())
        for reason, names in by_reason.items()
    )
