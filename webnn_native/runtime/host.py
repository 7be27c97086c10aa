"""A step of a plan that runs ONNX nodes which WebNN cannot express, and the values that only such steps have."""

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ..errors import NotSupportedError, OperationError, ValidationError
from ..importers.plan import HostStep
from ..ir.data_types import Array
from ..signature import NOTHING
from .executable import HostExecutable

_BAD_INDEX = re.compile(r"indices element out of data bounds|invalid indice|Out of range value in index|out of bounds")

Runner = Callable[[list[str], dict[str, Any]], Sequence[Any]]


class Appended:
    """A sequence that shares its list with the one that it was appended to, so that a loop which fills it is linear."""

    def __init__(self, before: Any, item: Array) -> None:
        is_last = isinstance(before, Appended) and before._length == len(before._items)
        self._items: list[Array] = before._items if is_last else list(before)
        self._items.append(item.copy())
        self._length: int = len(self._items)

    def __iter__(self) -> Iterator[Array]:
        return itertools.islice(self._items, self._length)

    def copy(self) -> "Appended":
        return self


def as_in_onnx(value: Any, type: str = "") -> Any:
    """A value of a plan, in the form that users and ONNX's runtimes have."""
    if value is NOTHING:
        return None
    return list(value) if isinstance(value, Appended) else value.view(bool) if type == "bool" else value


class OnHost(HostExecutable):
    def __init__(self, step: HostStep, runner: Runner, reads: list[str]) -> None:
        """`reads` names the user's inputs among the step's."""
        self._step, self._outputs, self._run, self._reads = step, list(step.outputs), runner, reads

    def run(self, inputs: dict[str, Array]) -> dict[str, Array]:
        types = self._step.types
        feeds = {n: v if n in self._step.appends[:1] else as_in_onnx(v, types[n]) for n, v in inputs.items()}
        try:
            results = self._run(self._outputs, feeds)
        except (MemoryError, NotSupportedError):
            raise
        except Exception as error:  # Neither runtime's exceptions have a common base.
            given = f", which reads the inputs {self._reads}," if self._reads else ""
            kind = ValidationError if type(error).__name__ == "InvalidArgument" else OperationError
            raise (IndexError if _BAD_INDEX.search(str(error)) else kind)(
                f"a step on the host{given} failed: {error}"
            ) from error
        return {
            name: NOTHING if value is None else value.view(np.uint8) if types[name] == "bool" else value
            for name, value in zip(self._outputs, results)
        }
