"""Checks the examples that `optimize` is given."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from ..errors import ValidationError
from ..model import Model

MAX_EXAMPLES = 100_000


class BadExample(ValidationError):
    def __init__(self, index: int, problem: str) -> None:
        super().__init__(index, problem)
        self.index, self.problem = index, problem

    def __str__(self) -> str:
        return f"optimize: example {self.index} {self.problem}"


def read_examples(model: Model, examples: Any) -> list[Mapping[str, Any]]:
    if isinstance(examples, Mapping | str | bytes) or not isinstance(examples, Iterable):
        advice = "; for one example, give [example]" if isinstance(examples, Mapping) else ""
        raise TypeError(f"optimize: examples must be an iterable of input dicts; got {type(examples).__name__}{advice}")
    found: list[Mapping[str, Any]] = []
    for index, example in enumerate(examples):
        if index == MAX_EXAMPLES:
            raise TypeError(f"optimize: there may be {MAX_EXAMPLES} examples at most; a few dozen are usually enough")
        try:
            inputs = model._read_inputs(example)
        except (TypeError, OverflowError, IndexError) as error:
            raise BadExample(index, f"does not fit the model: {error}") from error
        for name, array in inputs.items():
            if isinstance(array, np.ndarray) and array.dtype.kind == "f" and np.isnan(array).any():
                raise BadExample(index, f"has NaN in its input {name!r}")
        found.append(copy.deepcopy(inputs))  # A generator may fill the same arrays again.
    if not found:
        raise TypeError("optimize: there are no examples; give at least one dict of real inputs")
    return found
