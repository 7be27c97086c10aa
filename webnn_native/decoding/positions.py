"""What a model works out from positions alone, such as rotary angles, as tables with a row for each position.

The rows are those of one run over the whole text. In some models they change with its length: LongRoPE switches to
other factors past a limit. The tokens that were cached under the old rows then have to be computed again.
"""

import weakref
from collections import deque
from collections.abc import Mapping

import numpy as np

from ..ir.data_types import Array
from .host import HostGraph
from .roles import NEW

_LEAST_ROWS = 128
_TABLES_KEPT = 8

Values = Mapping[str, Array]


class Table:
    """The values for every text whose length is in `lengths`."""

    def __init__(self, lengths: range, values: Values, axes: Mapping[str, int | None]) -> None:
        self.lengths, self.values, self._axes = lengths, values, axes
        self._compared: weakref.WeakKeyDictionary[Table, bool] = weakref.WeakKeyDictionary()

    def rows(self, start: int, count: int) -> Values:
        return {
            name: values
            if (axis := self._axes[name]) is None
            else values[(*(slice(None),) * axis, slice(start, start + count))]
            for name, values in self.values.items()
        }

    def agrees_with(self, other: "Table") -> bool:
        """Whether the rows that both have are the same."""
        if other is not self and other not in self._compared:
            count = min(self.lengths[-1], other.lengths[-1])
            pairs = zip(self.rows(0, count).values(), other.rows(0, count).values())
            self._compared[other] = all(np.array_equal(a, b, equal_nan=True) for a, b in pairs)
        return other is self or self._compared[other]


class Positions:
    """The tables of one graph, made as texts reach their lengths."""

    def __init__(self, host: HostGraph, sizes: Mapping[str, int], max_length: int) -> None:
        self._host, self._sizes, self._max_length = host, sizes, max_length
        self.axes = token_axes(host)
        self._tables: deque[Table] = deque(maxlen=_TABLES_KEPT)

    def table(self, length: int) -> Table:
        """Raises `IndexError` for a length that the model has no positions for."""
        for table in self._tables:
            if length in table.lengths:
                return table
        self._tables.appendleft(self._tabulate(length))
        return self._tables[0]

    def _tabulate(self, first: int) -> Table:
        """Lengthens the text for as long as its rows stay the same: by doubling, and at a change by bisection."""
        good, bad = self._whole_run(first, first), min(max(2 * first, _LEAST_ROWS), self._max_length) + 1
        length = first + 1
        while good.lengths[-1] + 1 < bad:
            try:
                longer = self._whole_run(first, length)
            except IndexError:
                longer = None
            if longer is not None and longer.agrees_with(good):
                good, length = longer, min(2 * length, bad - 1)
            else:
                bad, length = length, (good.lengths[-1] + length + 1) // 2
        return good

    def _whole_run(self, first: int, length: int) -> Table:
        return Table(range(first, length + 1), self._host.at(0, length, self._sizes), self.axes)


class TokenByToken(Table):
    """For a graph that is only meant for one token at a time. Each row is what such a step gives."""

    def __init__(self, host: HostGraph, sizes: Mapping[str, int]) -> None:
        super().__init__(range(1, 2), {}, token_axes(host))
        self._host, self._sizes = host, sizes

    def table(self, length: int) -> Table:
        return self

    def rows(self, start: int, count: int) -> Values:
        first, *rest = (self._host.at(past, 1, self._sizes) for past in range(start, start + count))
        if not rest:
            return first
        return {name: np.concatenate([row[name] for row in (first, *rest)], axis) for name, axis in self._axes.items()}


def token_axes(host: HostGraph) -> dict[str, int | None]:
    return {name: v.shape.index(NEW) if NEW in v.shape else None for name, v in host.graph.outputs.items()}
