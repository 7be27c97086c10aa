"""What a model keeps from one run to the next.

Graphs stay pure: each variable is an input and an output that the user does not see. So a graph can be run any number
of times to check or time it, and only a run that has succeeded moves the state on.
"""

import threading
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ..ir.data_types import Array
from ..ir.weights import Weight
from ..signature import check_names
from .source import Source, StateInput, Variable, inner_type

_Run = Callable[[Mapping[str, Any]], dict[str, Array]]
PlainVariables = Mapping[str, tuple[str, Array, bool]]  # The fields of each `Variable`, as a pickle has them.


def has_state(source: Source) -> bool:
    return any(isinstance(declared, StateInput) for declared in source.inputs.values())


def declare_state(source: Source, variables: PlainVariables) -> None:
    """For a source that has just been read from a format which has no state."""
    source.variables = {
        name: Variable(output, Weight.copying(initial, inner_type(source.inputs[name].type)), is_transient)
        for name, (output, initial, is_transient) in variables.items()
    }
    declared = source._declared_inputs
    source._declared_inputs = {**declared, **{name: StateInput(*declared[name]) for name in variables}}
    source._fix(source.fixed)


class State:
    def __init__(self, source: Source) -> None:
        self.variables = source.variables
        self._inputs = [name for name in source.inputs if name not in self.variables]
        self._cut_inputs = source.cut_inputs
        self._initial = {name: variable.initial.array() for name, variable in self.variables.items()}
        self._transient = {name: self._initial[name] for name, found in self.variables.items() if found.is_transient}
        self._lock = threading.Lock()
        self.reset()

    def reset(self) -> None:
        with self._lock:
            # With the shapes of the inputs that led to it. The pair is replaced whole, and never changed.
            self.held: tuple[Mapping[str, Array], list[tuple[int, ...]] | None] = self._initial, None

    def as_plain_data(self) -> PlainVariables:
        return {name: (found.output, self._initial[name], found.is_transient) for name, found in self.variables.items()}

    def feeds(self, inputs: Any) -> Mapping[str, Any]:
        """The user's inputs and the state."""
        if self._is_among(inputs):
            return inputs
        check_names(inputs, self._inputs, "input", self._cut_inputs)
        values, shapes = self.held
        is_resized = self._transient and shapes is not None and shapes != self._shapes(inputs)
        return {**inputs, **values, **(self._transient if is_resized else {})}

    def run(self, run: _Run, inputs: Any) -> dict[str, Array]:
        """Runs take turns, since each starts where the last ended."""
        with self._lock:
            results = run(self.feeds(inputs))
            values = {name: results.pop(variable.output) for name, variable in self.variables.items()}
            if not self._is_among(inputs):
                # A model often gives its state as an output too, and the user may then write to that.
                theirs = [array for array in (*results.values(), *inputs.values()) if isinstance(array, np.ndarray)]
                for name, array in values.items():
                    if any(np.may_share_memory(array, other) for other in theirs):
                        values[name] = array.copy()
                self.held = values, self._shapes(inputs)
            return results

    def _is_among(self, inputs: Any) -> bool:
        """The tools give the state with the inputs, so that each of their runs is the same and leaves no trace."""
        return isinstance(inputs, Mapping) and all(name in inputs for name in self.variables)

    def _shapes(self, inputs: Mapping[str, Any]) -> list[tuple[int, ...]]:
        return [np.shape(inputs[name]) for name in self._inputs] if self._transient else []
