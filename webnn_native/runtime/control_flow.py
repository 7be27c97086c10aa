"""Branches and loops. The host decides what runs next, and the bodies run wherever they were compiled."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..errors import ValidationError
from ..ir.data_types import Array
from .executable import Executable


class If(Executable):
    """Its bodies take their inputs from among its own, and have the same outputs."""

    def __init__(self, condition: str, then: Executable, otherwise: Executable) -> None:
        self._condition, self._then, self._otherwise = condition, then, otherwise

    def run(self, inputs: dict[str, Array]) -> dict[str, Array]:
        return (self._then if _number(inputs[self._condition]) else self._otherwise).run(inputs)


class Along(NamedTuple):
    """A value that a loop reads or writes one slice at a time."""

    name: str
    axis: int
    backward: bool


class Loop(Executable):
    """A loop in Python, so that one which never ends yields to Ctrl-C.

    The body reads the loop's inputs, and its `parameters`: the iteration's number, the carried values, and a slice of
    each scanned one. Its outputs are, in order: whether to go on, the next carried values, and a slice of each stacked.
    """

    def __init__(
        self,
        body: Executable,
        parameters: Sequence[str],
        number_shape: tuple[int, ...],
        *,
        count: str | None,
        condition: str | None,
        carried: Mapping[str, str],
        scanned: Sequence[Along],
        stacked: Sequence[Along],
        empty: Callable[[str, dict[str, Array]], Array],
    ) -> None:
        """`carried` maps outputs to the inputs that they start as. `empty` makes a stacked output of no iterations."""
        self._body, self._parameters, self._number_shape = body, parameters, number_shape
        self._count, self._condition, self._empty = count, condition, empty
        self._carried, self._scanned, self._stacked = carried, scanned, stacked

    def run(self, inputs: dict[str, Array]) -> dict[str, Array]:
        scanned = [np.moveaxis(inputs[name], axis, 0)[:: -1 if back else 1] for name, axis, back in self._scanned]
        if len(lengths := {len(array) for array in scanned}) > 1:
            raise ValidationError(f"the inputs of a Scan must be equally long; got {sorted(lengths)}")
        count = lengths.pop() if scanned else None if self._count is None else _number(inputs[self._count])
        goes_on = self._condition is None or _number(inputs[self._condition])
        carried = [inputs[name].copy() for name in self._carried.values()]
        rows: list[list[Array]] = []
        given = dict(inputs)
        for number in itertools.count() if count is None else range(count):
            if not goes_on:
                break
            slices = (np.array(array[number], array.dtype, order="C") for array in scanned)
            given.update(zip(self._parameters, (np.full(self._number_shape, number, np.int64), *carried, *slices)))
            flag, *results = self._body.run(given).values()
            goes_on, carried = _number(flag), results[: len(carried)]
            if self._stacked:
                rows.append(results[len(carried) :])
        outputs = dict(zip(self._carried, carried))
        for index, (name, axis, backward) in enumerate(self._stacked):
            column = [row[index] for row in rows][:: -1 if backward else 1]
            if len(shapes := {array.shape for array in column}) > 1:
                raise ValidationError(f"what a loop stacks must keep its shape; got {sorted(shapes)[:2]}")
            outputs[name] = np.ascontiguousarray(np.stack(column, axis)) if column else self._empty(name, inputs)
        return outputs


def _number(array: Array) -> Any:
    if array.size != 1:
        raise ValidationError(f"a condition or a count must have one element; got the shape {list(array.shape)}")
    return array.item()
