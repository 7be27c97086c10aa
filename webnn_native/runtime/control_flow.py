"""Branches and loops. The host decides what runs next, and the bodies run wherever they were compiled."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..errors import ValidationError
from ..ir.data_types import Array
from .buffer import Buffer
from .executable import Buffers, Executable


@dataclass(eq=False)
class If(Executable):
    """Its bodies take their inputs from among its own, and have the same outputs."""

    condition: str
    then: Executable
    otherwise: Executable

    def dispatch(self, inputs: Buffers, outputs: Buffers) -> None:
        (self.then if _number(inputs[self.condition]) else self.otherwise).dispatch(inputs, outputs)


class Along(NamedTuple):
    """A value that a loop reads or writes one slice at a time."""

    name: str
    axis: int
    backward: bool


@dataclass(eq=False)
class Loop(Executable):
    """What it carries stays on the body's device. The slices that it reads and stacks go through the host.

    The body reads the loop's inputs, and its `parameters`: the iteration's number, the carried values, and a slice of
    each scanned one. Its outputs are, in order: whether to go on, the next carried values, and a slice of each stacked.
    """

    body: Executable
    parameters: Sequence[str]
    number_shape: tuple[int, ...]
    count: str | None
    condition: str | None
    carried: Mapping[str, str]  # From outputs to the inputs that they start as.
    scanned: Sequence[Along]
    stacked: Sequence[Along]
    empty: Callable[[str, Buffers], Array]  # Makes a stacked output of no iterations.

    def dispatch(self, inputs: Buffers, outputs: Buffers) -> None:
        scanned = [np.moveaxis(inputs[n].on_host(), axis, 0)[:: -1 if back else 1] for n, axis, back in self.scanned]
        if len(lengths := {len(array) for array in scanned}) > 1:
            raise ValidationError(f"the inputs of a Scan must be equally long; got {sorted(lengths)}")
        count = lengths.pop() if scanned else None if self.count is None else _number(inputs[self.count])
        goes_on = self.condition is None or _number(inputs[self.condition])
        carried = initial = [inputs[name] for name in self.carried.values()]
        rows: list[list[Array]] = []
        given = dict(inputs)
        for number in itertools.count() if count is None else range(count):
            if not goes_on:
                break
            slices = (Buffer(np.array(array[number], array.dtype, order="C")) for array in scanned)
            given.update(
                zip(self.parameters, (Buffer(np.full(self.number_shape, number, np.int64)), *carried, *slices))
            )
            made = {name: Buffer() for name in self.body.output_names}
            self.body.dispatch(given, made)
            flag, *results = made.values()
            goes_on, carried = _number(flag), results[: len(carried)]
            if self.stacked:
                rows.append([result.on_host() for result in results[len(carried) :]])
        finals = dict(zip(self.carried, [Buffer(b.read()) for b in initial] if carried is initial else carried))
        for index, (name, axis, backward) in enumerate(self.stacked):
            column = [row[index] for row in rows][:: -1 if backward else 1]
            if len(shapes := {array.shape for array in column}) > 1:
                raise ValidationError(f"what a loop stacks must keep its shape; got {sorted(shapes)[:2]}")
            finals[name] = Buffer(np.ascontiguousarray(np.stack(column, axis)) if column else self.empty(name, inputs))
        for name, buffer in outputs.items():
            buffer.take(finals[name])


def _number(buffer: Buffer) -> Any:
    if (array := buffer.on_host()).size != 1:
        raise ValidationError(f"a condition or a count must have one element; got the shape {list(array.shape)}")
    return array.item()
