"""Finds out what a model's attention masks hide, by computing them, and checks that as texts grow."""

import threading
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from ..ir.data_types import Array
from ..ir.graph import Graph, Value
from .host import HostGraph
from .parts import NoFixedCache, between
from .roles import LENGTHS, Roles

_HIDES = -1e4  # Beside a score that is not hidden, the weight of one so low is 0.
_BAND = 128  # The rows that are checked at once.
_LONGEST_WHOLE = 512  # Up to this length a mask is checked as one run over the whole text makes it.
_LONGEST_PROBED, _MOST_PROBED_ELEMENTS = 1 << 17, 1 << 22


class Visibility(NamedTuple):
    """All that decides which keys an attention operator's queries see."""

    mask: Value | None
    is_causal: bool  # Whether the operator itself hides later tokens.
    window: int | None
    last_positions: Value | None


class Mask:
    """One `Visibility`. A plain mask hides later tokens and those before a `window`, and adds nothing to the others."""

    def __init__(self, seen: Visibility, graph: Graph, roles: Roles) -> None:
        self._seen = seen
        values = {"mask": seen.mask, "last": seen.last_positions}
        own = between(graph.nodes, graph.inputs, {name: value for name, value in values.items() if value is not None})
        names = {name for node in own.nodes for name in node.dimension_names()}
        if not own.inputs.keys() <= roles.made.keys() - {roles.ids} or not names <= LENGTHS:
            raise NoFixedCache("its attention mask depends on more than the lengths")
        self.host = HostGraph(own, roles)
        self.heads = seen.mask.shape[:2] if seen.mask is not None else (1, 1)
        self.is_plain, self.window = True, seen.window
        self._token_by_token, self._checked = False, 0
        self._lock = threading.Lock()

    def added(self, past: int, count: int) -> Array:
        """What is added to the scores, as `[heads or 1, count, past + count]`."""
        found, seen = self.host.at(past, count, {}), self._seen
        if "last" in found and (found["last"] != past + count - 1).any():
            raise NoFixedCache("its attention is told other positions than those of the tokens")
        mask = found.get("mask", np.zeros((1, 1, 1, 1), np.float32)).astype(np.float32)
        mask = np.broadcast_to(mask, (*mask.shape[:2], count, past + count)).reshape(-1, count, past + count)
        return np.where(in_window(past, count, seen.window), mask, -np.inf) if seen.is_causal else mask

    def classify(self, takes: Callable[[int, int], bool], token_by_token: bool) -> None:
        """A window or a bias by distance shows at the end of a long text. `takes` tells if the model takes a step."""
        self._token_by_token, length = token_by_token, _LONGEST_PROBED
        while (row := self._last_row(length, takes)) is None:
            if (length := length // 2) == 0:
                raise NoFixedCache("its attention mask cannot be computed")
        seen = int((row[0] > _HIDES).sum())
        self.window = seen if 0 < seen < length else self._seen.window
        start = min(length, 2 if token_by_token else _BAND)
        probes = [(length - 1, row[:, None]), *self._bands(0, start)]
        self.is_plain = all(self._is_as_expected(past, rows) for past, rows in probes)
        self.check(start)

    def check(self, length: int, max_length: int = 0) -> None:
        """Raises `NoFixedCache` unless the mask is what it was taken for, in texts up to this length."""
        if length <= self._checked or (self._checked and not self.host.graph.outputs):
            return
        with self._lock:
            ahead = length if self._token_by_token else max(length, min(length + _BAND, max_length))
            try:
                self._check_up_to(ahead)
            except IndexError:
                self._check_up_to(length)

    def reach(self, length: int) -> Array:
        """For each token of a text, the last one that it or any before it sees."""
        seen = self.added(0, length).max(0) > _HIDES
        return np.maximum.accumulate(length - 1 - seen[:, ::-1].argmax(1))

    def _check_up_to(self, length: int) -> None:
        for past, rows in self._bands(self._checked, length):
            count = rows.shape[1]
            if (rows[:, ~in_window(past, count, None)] > _HIDES).any():
                raise NoFixedCache("a token attends to later ones")
            if not (rows.diagonal(past, 1, 2) > _HIDES).all():
                raise NoFixedCache("a token does not attend to itself")
            if not (self._is_as_expected(past, rows) if self.is_plain else self._is_as_in_steps(past, rows)):
                raise NoFixedCache("its attention mask changes with the length of the text")
        self._checked = max(self._checked, length)

    def _bands(self, start: int, end: int) -> Iterable[tuple[int, Array]]:
        if self._token_by_token:
            return ((past, self.added(past, 1)) for past in range(start, end))
        if end <= _LONGEST_WHOLE:
            return [(0, self.added(0, end))]
        # Each begins with the last row of the one before, which shows whether that sees the next token.
        return ((past, self.added(past, min(_BAND + 1, end - past))) for past in range(max(start - 1, 0), end, _BAND))

    def _last_row(self, length: int, takes: Callable[[int, int], bool]) -> Array | None:
        if not takes(length - 1, 1) or self.host.most_elements(length - 1, 1) > _MOST_PROBED_ELEMENTS:
            return None
        try:
            return self.added(length - 1, 1)[:, 0]
        except IndexError:
            return None

    def _is_as_expected(self, past: int, rows: Array) -> bool:
        return bool(np.where(in_window(past, rows.shape[1], self.window), rows == 0, rows <= _HIDES).all())

    def _is_as_in_steps(self, past: int, rows: Array) -> bool:
        """Whether a row is the same in a step of its own. A number that is added to all of it changes nothing."""
        for index in {0, rows.shape[1] // 2, rows.shape[1] - 1}:
            pair = rows[:, index, : past + index + 1], self.added(past + index, 1)[:, 0]
            together, alone = (np.where(row > _HIDES, row - row[:, -1:], _HIDES) for row in pair)
            if not np.allclose(together, alone, rtol=1e-5, atol=1e-3):
                return False
        return True


def in_window(past: int, count: int, window: int | None) -> Array:
    """For each of `count` tokens after `past`, which tokens are itself or at most `window - 1` before it."""
    causal = np.tri(count, past + count, past, bool)
    return causal if window is None else causal & ~np.tri(count, past + count, past - window, bool)
