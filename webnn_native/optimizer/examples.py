"""Checks the examples that `optimize` is given, and holds some of them out."""

import copy
import pickle
import random
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import xxhash

from ..errors import ValidationError
from ..generate.model_files import TokenizerName
from ..model import Model
from .texts import Texts

MAX_EXAMPLES = 100_000
MAX_CALIBRATING = 64


class BadExample(ValidationError):
    def __init__(self, index: int, problem: str) -> None:
        super().__init__(index, problem)
        self.index, self.problem = index, problem

    def __str__(self) -> str:
        return f"optimize: example {self.index} {self.problem}"


class Examples(NamedTuple):
    inputs: Sequence[Mapping[str, Any]]
    texts: Texts | None = None  # If they were given as strings.


def read_examples(model: Model, examples: Any, tokenizer: TokenizerName) -> Examples:
    if isinstance(examples, Mapping | str | bytes) or not isinstance(examples, Iterable):
        advice = "; for one example, give [example]" if isinstance(examples, Mapping | str) else ""
        raise TypeError(
            f"optimize: examples must be an iterable of input dicts or texts; got {type(examples).__name__}{advice}"
        )
    found: list[Mapping[str, Any]] = []
    strings: list[str] = []
    stream = model if model._state is None else model._with_own_state()
    for index, example in enumerate(examples):
        if index == MAX_EXAMPLES:
            raise TypeError(f"optimize: there may be {MAX_EXAMPLES} examples at most; a few dozen are usually enough")
        if isinstance(example, str) and not found:
            strings.append(example)
            continue
        if strings or isinstance(example, str):
            raise BadExample(index, "is of another kind than those before it; give either texts or input dicts")
        try:
            inputs = stream._read_inputs(example)
            if stream is not model:  # Each example has the state that those before it lead to.
                stream.run(example)
        except (TypeError, OverflowError, IndexError) as error:
            raise BadExample(index, f"does not fit the model: {error}") from error
        for name, array in inputs.items():
            if isinstance(array, np.ndarray) and array.dtype.kind == "f" and np.isnan(array).any():
                raise BadExample(index, f"has NaN in its input {name!r}")
        found.append(copy.deepcopy(inputs))  # A generator may fill the same arrays again.
    if strings:
        texts = Texts(model, tokenizer)
        return Examples(texts.examples(strings), texts)
    if found and tokenizer is not None:
        raise TypeError("optimize: tokenizer is for examples that are texts")
    if not found:
        raise TypeError("optimize: there are no examples; give at least one dict of real inputs")
    return Examples(found)


def split(examples: Sequence[Mapping[str, Any]]) -> tuple[list[int], list[int]]:
    """The places of those that calibrate, and of the others. A repeated example counts once, and a lone one judges."""
    distinct = list({xxhash.xxh3_128_digest(pickle.dumps(example)): i for i, example in enumerate(examples)}.values())
    random.Random(0).shuffle(distinct)  # They may come sorted, or with two kinds in turn.
    count = min(len(distinct) // 2, MAX_CALIBRATING)
    return sorted(distinct[:count]), sorted(distinct[count:])
