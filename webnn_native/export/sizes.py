"""The sizes that an exported file allows for its dynamic dimensions."""

import itertools
import math
import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ..errors import NotSupportedError, ValidationError
from ..formats.mil.flexible import MOST_ENUMERATED, USUAL_LARGEST, Enumerated, Ranged
from ..ir import dims
from ..ir.conditions import Condition
from ..ir.graph import Graph, SourceGraph
from ..ops.call import MAX_DIMENSION
from ..passes.specialize import specialize, with_sizes

_MOST_TRIALS = 100_000
_ENDLESS = 1 << 30


class AllowedSizes:
    """`given` is the user's `dims`: for any dynamic dimension a number, a `range` or a list of numbers."""

    def __init__(self, source: SourceGraph, given: object) -> None:
        names = source.graph.dimension_names()
        if not isinstance(given, Mapping) or not names.issuperset(given):
            raise ValidationError(f"export: dims must be a dict with keys from {sorted(names)}; got {given!r}")
        self._given = {name: _choices(name, sizes) for name, sizes in given.items()}
        self._source, self._names = source, sorted(names, key=lambda name: (name not in given, name))
        self._fixed = {name: sizes[0] for name, sizes in self._given.items() if len(sizes) == 1}
        for sizes in ({name: size} for name, choices in self._given.items() for size in _ends(choices)):
            self._require(sizes)
        self._require(self._fixed)

    def graph(self) -> Graph:
        """With numbers for the dimensions that have only one size."""
        graph = self._source.graph
        if not self._fixed:
            return graph
        return specialize(graph, self._kept())

    def excesses(self) -> dict[dims.Dim, str]:
        """By how much each bound is passed, of those that can be while no input is empty. A slice would not fail."""
        found, from_one = {}, {name: dims.named(name) + 1 for name in self._names}
        for condition, origin in self._source.conditions.items():
            # Exporters write the largest integer for a slice that has no end.
            is_endless = any(
                abs(coefficient) >= _ENDLESS for coefficient in dims.coefficients(condition.left - condition.right)
            )
            if condition.relation == "<=" and not is_endless and condition.names() <= from_one.keys():
                excess = with_sizes(condition.left - condition.right, self._kept())
                if not dims.never_negative(-with_sizes(excess, from_one)):
                    found[excess] = f"{origin} needs {condition}"
        return found

    def default(self) -> dict[str, int]:
        """The first sizes at which the graph is valid and nothing in it is empty. A file is loaded at those."""
        conditions, trials = self._conditions(), itertools.count()
        sizes: dict[str, int] = {}
        untried = [iter(self._choices(name)) for name in self._names[:1]]
        while untried and next(trials) < _MOST_TRIALS:
            name = self._names[len(untried) - 1]
            if (size := next(untried[-1], None)) is None:
                untried.pop()
                sizes.pop(name, None)
                continue
            sizes[name] = size
            if _hold(conditions, sizes):
                if len(sizes) == len(self._names):
                    return sizes
                untried.append(iter(self._choices(self._names[len(untried)])))
        if self._names:
            raise NotSupportedError(f"export finds no sizes of {self._names} at which the graph is valid; give dims")
        return sizes

    def for_core_ml(self) -> Enumerated | Ranged | None:
        free = [name for name in self._names if name not in self._fixed]
        listed = [name for name in free if isinstance(self._given.get(name), list)]
        if not listed:
            return Ranged({name: self._bounds(name) for name in free}, self.default()) if free else None
        if listed != free:
            others = sorted(set(free) - set(listed))
            raise NotSupportedError(
                f"Core ML cannot mix lists of sizes with ranges; give a number or a list for {others}"
            )
        if (count := math.prod(len(self._given[name]) for name in free)) > MOST_ENUMERATED:
            raise NotSupportedError(
                f"Core ML takes {MOST_ENUMERATED} shapes at most, and dims has {count}; give ranges"
            )
        every = (dict(zip(free, sizes)) | self._fixed for sizes in itertools.product(*map(self._choices, free)))
        conditions = self._conditions()
        return Enumerated([sizes for sizes in every if _hold(conditions, sizes)] or [self.default()])

    def _kept(self) -> dict[str, dims.Dim]:
        return {name: self._fixed.get(name) or dims.named(name) for name in self._names}

    def _choices(self, name: str) -> Sequence[int]:
        return self._given.get(name, range(1, USUAL_LARGEST + 1))

    def _bounds(self, name: str) -> tuple[int, int]:
        """Unless the user gave them, they keep to what the graph needs, such as its table of positions."""
        choices, default = self._choices(name), self.default()[name]
        if name in self._given:
            return choices[0], choices[-1]
        own = [(names, condition) for names, condition in self._conditions() if name in names]
        lowest, highest = (
            next((size for size in order if _hold(own, {**self._fixed, name: size})), default)
            for order in (choices, reversed(choices))
        )
        return lowest, highest

    def _conditions(self) -> list[tuple[set[str], Condition]]:
        graph = self._source.graph
        values = [*graph.inputs.values(), *(value for node in graph.nodes for value in node.outputs)]
        not_empty = {Condition(1, "<=", dim) for value in values for dim in value.shape if not isinstance(dim, int)}
        return [(condition.names(), condition) for condition in (*self._source.conditions, *not_empty)]

    def _require(self, sizes: Mapping[str, int]) -> None:
        for condition, origin in self._source.conditions.items():
            if condition.names() <= sizes.keys() and not condition.holds(sizes):
                raise ValidationError(f"export: dims allows {dict(sizes)}, but {origin} needs {condition}")


def _hold(conditions: Iterable[tuple[set[str], Condition]], sizes: Mapping[str, int]) -> bool:
    return all(condition.holds(sizes) for names, condition in conditions if names <= sizes.keys())


def _ends(choices: Sequence[int]) -> Sequence[int]:
    return (choices[0], choices[-1]) if isinstance(choices, range) else choices


def _choices(name: str, given: Any) -> Sequence[int]:
    def is_size(size: Any) -> bool:
        return isinstance(size, numbers.Integral) and not isinstance(size, bool) and 0 < int(size) <= MAX_DIMENSION

    sizes = given if isinstance(given, range | list) else [given]
    if not sizes or not all(map(is_size, _ends(sizes))):
        raise ValidationError(f"export: dims[{name!r}] must be a size, a range or a list, from 1 up; got {given!r}")
    if isinstance(sizes, range) and (sizes.step == 1 or len(sizes) > MOST_ENUMERATED):
        return range(min(_ends(sizes)), max(_ends(sizes)) + 1)
    return list(dict.fromkeys(map(int, sizes)))
