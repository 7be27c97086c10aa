"""Checks and converts what goes into and comes out of a runtime that cannot hold every value."""

from collections.abc import Container, Mapping, Sequence

import numpy as np

from ..errors import ValidationError
from ..ir import arrays
from ..ir.data_types import Array
from ..ir.graph import Graph
from .buffer import Buffer
from .executable import Buffers, Executable


class PastLimit(OverflowError):
    """An input fits its type, but the backend would not compute exactly with it."""


class Boundary(Executable):
    """`executable` runs `narrowed`, exactly while some inputs keep to their `limits`. This has the types of `declared`.

    Only the tensors that are checked or converted cross to the host, and all are checked before anything runs.
    """

    def __init__(
        self,
        executable: Executable,
        declared: Graph,
        narrowed: Graph,
        saturating: Container[str],
        limits: Mapping[str, int],
        without_nan: Sequence[str],
        backend: str,
        defers_wide_inputs: bool,
    ) -> None:
        self._executable, self._saturating, self._limits, self._backend = executable, saturating, limits, backend
        self._narrowed = [n for n, v in declared.inputs.items() if v.data_type != narrowed.inputs[n].data_type]
        self._widened = {
            n: v.data_type for n, v in declared.outputs.items() if v.data_type != narrowed.outputs[n].data_type
        }
        self._without_nan, self._defers_wide_inputs = without_nan, defers_wide_inputs
        self.is_needed = bool(self._narrowed or self._widened or limits or without_nan)

    def run(self, inputs: dict[str, Array]) -> dict[str, Array]:
        results = self._executable.run(inputs | self._narrow(inputs))
        return results | {name: self._widen(name, results[name]) for name in self._widened}

    def dispatch(self, inputs: Buffers, outputs: Buffers) -> None:
        narrowed = self._narrow(
            {name: inputs[name].on_host() for name in (*self._narrowed, *self._limits, *self._without_nan)}
        )
        results = {name: Buffer() for name in self._widened}
        self._executable.dispatch({**inputs, **{n: Buffer(a) for n, a in narrowed.items()}}, {**outputs, **results})
        for name, result in results.items():
            outputs[name].hold(self._widen(name, result.on_host()))

    def _narrow(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        for name in (name for name in self._without_nan if np.isnan(inputs[name].min(initial=0))):
            index = np.argwhere(np.isnan(inputs[name]))[0].tolist()
            raise ValidationError(f"input {name!r} has NaN at index {index}, which int8 and int4 cannot carry")
        for name, limit in self._limits.items():
            array = inputs[name]
            if int(array.min(initial=0)) < -limit or int(array.max(initial=0)) > limit:
                index = np.argwhere((array < -limit) | (array > limit))[0].tolist()
                raise PastLimit(
                    f"input {name!r} has the value {array[tuple(index)]} at index {index}, and {self._backend} "
                    f"computes this graph exactly only from {-limit} to {limit}"
                )
        try:
            return {
                name: arrays.saturate(inputs[name])
                if name in self._saturating
                else arrays.convert(inputs[name], "int32", f"input {name!r}")
                for name in self._narrowed
            }
        except OverflowError as error:
            if self._defers_wide_inputs:
                raise PastLimit(f"{error}, and {self._backend} has no int64") from None
            raise

    def _widen(self, name: str, array: Array) -> Array:
        return arrays.convert(array, self._widened[name], f"output {name!r}")
