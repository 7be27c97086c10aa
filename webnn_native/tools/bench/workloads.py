"""What is timed beside a run on the user's inputs: a larger batch, and a language model's prompt and tokens."""

import contextlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ...context import MLContext
from ...decoding.decoder import Decoder
from ...decoding.roles import find_roles
from ...errors import ValidationError
from ...ir.data_types import Array
from ...model import Model
from ..subjects import Subject
from ..targets import Target
from .contenders import CANNOT_RUN

_DEFAULT_BATCH = 8
_PROMPT_TOKENS = 128, 32, 8  # The longest that the model has positions for.


def batch_of(subject: Subject) -> int:
    """The first axis of the first input that has more than one."""
    return next((len(feed) for feed in subject.feeds.values() if isinstance(feed, np.ndarray) and feed.ndim > 1), 1)


def larger_batch(subject: Subject, size: int | None) -> dict[str, Array] | None:
    """The inputs with their rows repeated. None if they are the batch to time, or the model takes no other."""
    own = batch_of(subject)
    wanted = size or (own if own > 1 or is_language_model(subject.target) else _DEFAULT_BATCH)
    shapes = {name: found.shape for name, found in subject.target.inputs.items() if found.shape}
    first = next((shape[0] for shape in shapes.values() if len(shape) > 1), 1)
    if wanted == own or isinstance(first, int):
        return None

    def repeated(name: str, feed: Array) -> Array:
        for axis, dim in enumerate(shapes.get(name, ())):
            is_batch = not isinstance(dim, int) and (axis == 0 or (dim == first and dim is not None))
            if is_batch and isinstance(feed, np.ndarray) and feed.shape[axis : axis + 1] == (own,):
                return feed.take(range(wanted), axis, mode="wrap")
        return feed

    return {name: repeated(name, feed) for name, feed in subject.feeds.items()} if own else None


def is_language_model(target: Target) -> bool:
    """Whether a `Decoder` can run it on token ids alone."""
    try:
        roles = find_roles("", target.inputs, target.outputs, None)
    except ValidationError:
        return False
    return isinstance(target, Model) and roles.zero_state.issuperset(roles.given)


class Generation(NamedTuple):
    prompt_tokens: int
    first_token: Callable[[], object]
    token: Callable[[], object]


def generation(target: Target, context: MLContext) -> Generation | None:
    """None if the decoder cannot run it after all, which costs a row only these figures."""
    assert isinstance(target, Model)
    for length in _PROMPT_TOKENS:
        with contextlib.suppress(IndexError, TypeError, *CANNOT_RUN):
            return _generation(Model(target._source, context), length)
    return None


def _generation(model: Model, length: int) -> Generation:
    longest = length + length // 2
    vocabulary = find_roles(model._name, model.inputs, model.outputs, None).vocabulary
    ids = np.random.default_rng(0).integers(vocabulary or 2, size=longest)
    reader, writer = Decoder(model, max_length=longest), Decoder(model, max_length=longest)

    def first_token() -> None:
        reader.reset()
        reader.feed(ids[:length])

    def token() -> None:
        if writer.length == longest:
            writer.reset(length)
        writer.feed(ids[writer.length :][:1])

    # Every shape is built before the clock starts.
    writer.feed(ids[:-1])
    token()
    token()
    first_token()
    return Generation(length, first_token, token)
