"""Runs the rows of a padded batch trimmed and grouped by length, once a trial has shown that the model allows it."""

import itertools
import threading
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np

from .autotune.tolerances import disagreement
from .compile.model import CompiledModel
from .errors import OperationError
from .ir.data_types import Array
from .signature import MLOperandDescriptor

MASK = "attention_mask"

_BESIDE_MASK = (MASK, "input_ids", "position_ids", "token_type_ids")  # Whatever their dimensions are called.
_OF_ANOTHER_TEXT = ("decoder_", "encoder_")
_TOKENS_FOR_A_RUN = 16  # Reading an encoder's weights once takes about as long as computing so many positions.

Group = tuple[Array, int]  # Rows, and the length that they are cut to.


class Padding(NamedTuple):
    """Which positions of a batch the mask leaves `visible`, and the `outputs` that have a value for each position."""

    visible: Array
    outputs: frozenset[str]

    def hide(self, results: Mapping[str, Any]) -> dict[str, Any]:
        """With zeros at the hidden positions."""
        hidden = {name: np.array(value) for name, value in results.items() if self.spans(name, value)}
        for array in hidden.values():
            array[~self.visible] = 0
        return {**results, **hidden}

    def spans(self, name: str, value: Any) -> bool:
        return name in self.outputs and isinstance(value, np.ndarray) and value.shape[:2] == self.visible.shape


def padding_of(inputs: Any, outputs: Mapping[str, MLOperandDescriptor]) -> Padding | None:
    """None if nothing is hidden, and for a mask that is added to the scores, whose zeros hide nothing."""
    mask = np.asarray(inputs.get(MASK, 1) if isinstance(inputs, Mapping) else 1)
    if mask.ndim != 2 or mask.dtype.kind not in "biuf" or mask.all() or not mask.any() or mask.min() < 0:
        return None
    return Padding(mask != 0, frozenset(name for name, found in outputs.items() if _is_dynamic(found, 1)))


def _is_dynamic(found: MLOperandDescriptor, axis: int) -> bool:
    return axis < len(found.shape) and not isinstance(found.shape[axis], int)


def _axes_along_mask(inputs: Mapping[str, MLOperandDescriptor]) -> dict[str, int]:
    """How many of each input's first axes are the mask's. Equal sizes do not show that: two texts may be as long."""
    known = [inputs[name].shape for name in _BESIDE_MASK if name in inputs]

    def is_shared(name: str, axis: int) -> bool:
        found = inputs[name]
        if not _is_dynamic(found, axis) or (axis and name.startswith(_OF_ANOTHER_TEXT)):
            return False
        return any(shape[axis : axis + 1] == found.shape[axis : axis + 1] for shape in known)

    return {name: 1 + is_shared(name, 1) if is_shared(name, 0) else 0 for name in inputs}


class PaddingSkipper:
    """Only the padding at the end of a row is cut, so no position changes its number."""

    def __init__(self, model: CompiledModel, inputs: Mapping[str, MLOperandDescriptor]) -> None:
        self._model, self._axes = model, _axes_along_mask(inputs)
        self._is_allowed = self._axes.get(MASK) == 2
        self._tried: set[Hashable] = set()
        self._trying = threading.Lock()

    def run(self, inputs: Any) -> dict[str, Array]:
        if not self._is_allowed or (padding := padding_of(inputs, self._model.outputs)) is None:
            return self._model.run(inputs)
        feeds, (count, width) = self._model.read_inputs(inputs), padding.visible.shape
        lengths = width - padding.visible[:, ::-1].argmax(1)  # A row that is all hidden keeps its width.
        # A model may change its ways with the length, so each power of two has its own trial.
        kind = width.bit_length(), frozenset((name, self._rank_along(name, x, padding)) for name, x in feeds.items())
        if kind not in self._tried:
            with self._trying:  # A trial that passes must not undo one that has just failed.
                if self._is_allowed and kind not in self._tried:
                    self._is_allowed = self._passes_trial(feeds, padding, lengths)
                    self._tried.add(kind)
        if not self._is_allowed:
            return self._model.run(feeds)
        groups = _groups(lengths) if self._model.candidates.first.takes_dynamic_dimensions else _buckets(lengths, width)
        gains = lengths.min() < width and not (len(groups) == 1 and groups[0][1] == width)
        return (gains and self._in_groups(feeds, padding, groups, count)) or padding.hide(self._model.run(feeds))

    def _passes_trial(self, feeds: Mapping[str, Array], padding: Padding, lengths: Array) -> bool:
        """On a few rows, neither what the padding holds nor cutting it off changes what is visible.

        The verdict serves later batches, which may have more rows and more padding. So the last row is made up: the
        start and the end token of the fullest one, and then mostly padding.
        """
        order, width, fullest = np.argsort(lengths), padding.visible.shape[1], padding.visible.sum(1).argmax()
        rows, places = np.array([*np.unique([order[0], order[-1]]), fullest]), np.flatnonzero(padding.visible[fullest])
        some, lengths = self._cut(feeds, padding, (rows, width)), lengths[rows]
        places = np.append(places[:-1][: width // 4], places[-1])
        lengths[-1], first_hidden = len(places), divmod(padding.visible.argmin(), width)
        for name in (name for name, array in feeds.items() if self._rank_along(name, array, padding) == 2):
            some[name][-1] = feeds[name][first_hidden]
            some[name][-1, : len(places)] = feeds[name][fullest, places]
        padding = padding._replace(visible=some[MASK] != 0)
        try:
            expected = padding.hide(self._model.run(some))
        except (TypeError, IndexError, OperationError):
            self._model.run(feeds)  # If it is the user's inputs that are at fault, this says so and decides nothing.
            return False
        refilled = {name: array.copy() for name, array in some.items() if self._rank_along(name, array, padding) == 2}
        for array in (array for name, array in refilled.items() if name != MASK):
            array[~padding.visible] = np.resize(array[padding.visible], array[~padding.visible].shape)
        # Rounding to few bits would excuse a leak in the second comparison, but it is the same on both sides of this.
        if disagreement(padding.hide(self._model.run(some | refilled)), expected, ()):
            return False
        alone = self._in_groups(some, padding, [(np.array([i]), n) for i, n in enumerate(lengths)], len(rows))
        precisions = {str(site.data_type) for _, site in self._model.sites()}
        return alone is not None and not disagreement(alone, expected, precisions)

    def _in_groups(
        self, feeds: Mapping[str, Array], padding: Padding, groups: list[Group], count: int
    ) -> dict[str, Array] | None:
        """None if the model does not take a group, or its results do not fit together."""
        results: dict[str, Array] = {}
        for rows, length in groups:
            try:
                parts = self._model.run(self._cut(feeds, padding, (rows, length)))
            except (TypeError, IndexError, OperationError):
                return None
            for name, part in parts.items():
                lead = (len(rows), length) if name in padding.outputs else (len(rows),)
                if not isinstance(part, np.ndarray) or part.shape[: len(lead)] != lead:
                    return None
                shape = (count, padding.visible.shape[1])[: len(lead)] + part.shape[len(lead) :]
                if name not in results:
                    results[name] = np.zeros(shape, part.dtype)
                if results[name].shape != shape:
                    return None
                if name in padding.outputs:
                    part[~padding.visible[rows, :length]] = 0
                results[name][(rows, slice(length))[: len(lead)]] = part
        return results

    def _cut(self, feeds: Mapping[str, Array], padding: Padding, group: Group) -> dict[str, Array]:
        cuts = (group[0], slice(group[1]))
        return {
            name: np.ascontiguousarray(value[cuts[:rank]])
            if (rank := self._rank_along(name, value, padding))
            else value
            for name, value in feeds.items()
        }

    def _rank_along(self, name: str, value: Any, padding: Padding) -> int:
        """2 for an input that has a value for each position, 1 for each row, and otherwise 0."""
        sizes = zip(getattr(value, "shape", ())[: self._axes.get(name, 0)], padding.visible.shape)
        return len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], sizes)))


def _groups(lengths: Array) -> list[Group]:
    """The cheapest way to group rows that are neighbours by length."""
    distinct, counts = np.unique(lengths, return_counts=True)
    before = np.concatenate([[0], counts.cumsum()])
    costs, starts = np.zeros(len(distinct) + 1), []
    for end, length in enumerate(distinct, 1):
        options = costs[:end] + _TOKENS_FOR_A_RUN + (before[end] - before[:end]) * length
        starts.append(int(options.argmin()))
        costs[end] = options.min()
    order, groups, end = np.argsort(lengths, kind="stable"), [], len(distinct)
    while end:
        groups.append((order[before[starts[end - 1]] : before[end]], int(distinct[end - 1])))
        end = starts[end - 1]
    return groups


def _buckets(lengths: Array, width: int) -> list[Group]:
    """For a backend that compiles for each shape: single rows, at powers of two."""
    rounded = (min(max(1 << (int(length) - 1).bit_length(), _TOKENS_FOR_A_RUN), width) for length in lengths)
    return [(np.array([row]), length) for row, length in enumerate(rounded)]
