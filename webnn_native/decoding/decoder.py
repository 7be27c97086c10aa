"""One sequence of a language model."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping

import numpy as np
from numpy.typing import ArrayLike

from ..ir import arrays
from ..ir.data_types import Array
from ..model import Model
from ..placement import Placement
from ..runtime.executable import DeviceLost
from .engines import engines_of
from .fixed_cache import FixedCache
from .given import checked, completed
from .growing_cache import GrowingCache
from .roles import find_roles
from .sampling import Sampler, checked_count


class Decoder:
    """One sequence of a language model, with its key-value cache kept in place between calls.

    `cache` maps the model's cache inputs to their outputs, where these are not `past_key_values.*` and `present.*`.
    A decoder is for one thread at a time. Decoders of one model share its weights, and may run at once.
    """

    def __init__(self, model: Model, *, max_length: int, cache: Mapping[str, str] | None = None) -> None:
        if not isinstance(model, Model):
            raise TypeError(f"model must be a Model, as load gives; got {type(model).__name__}")
        self._model, self._max_length = model, checked_count("max_length", max_length, 1)
        self._engines = engines_of(model, find_roles(model._name, model.inputs, model.outputs, cache))
        self._roles = self._engines.roles
        self._engine: FixedCache | GrowingCache | None = None  # Started once the model has all its inputs.
        self._given: dict[str, Array] = {}
        self._tokens: list[int] = []
        self._cached = 0  # How many of the tokens are in the cache. One that was given gets there when it is needed.
        self._logits: Array | None = None  # After the last of the tokens.
        if not self._roles.given:
            self._give({})

    @property
    def length(self) -> int:
        """How many tokens it holds: all that were fed, and all that `generate` has given."""
        return len(self._tokens)

    @property
    def placement(self) -> Placement:
        """Where each of the model's operators ran in the last step."""
        sites, note = [] if self._engine is None else self._engine.sites(), self._engines.note
        return Placement((origin, site.noting(note) if note else site) for origin, site in sites)

    def feed(self, ids: ArrayLike, inputs: Mapping[str, ArrayLike] | None = None) -> Array:
        """Add tokens, and return the logits after the last one, as a vector.

        `inputs` are the model's other inputs, such as an encoder's output. Each holds until it is replaced.
        """
        tokens = _token_ids(ids)
        if self.length + len(tokens) > self._max_length:
            raise ValueError(f"{len(tokens)} tokens after {self.length} are more than max_length, {self._max_length}")
        if not (tokens or self._tokens):
            raise ValueError("the decoder holds no tokens yet, so ids must have at least one")
        if inputs is not None or self._engine is None:
            self._give(checked(self._model, self._roles, {} if inputs is None else inputs))
        return self._logits_after(tokens).copy()

    def generate(
        self,
        ids: ArrayLike,
        *,
        max_new_tokens: int,
        stop: Iterable[int] = (),
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int | None = None,
        adjust: Callable[[Array], ArrayLike | None] | None = None,
        inputs: Mapping[str, ArrayLike] | None = None,
    ) -> Iterator[int]:
        """Feed `ids` now, and return an iterator of the tokens that follow them.

        It ends at a token in `stop`, which is not given, or when `max_length` tokens are held. At a `temperature` of 0
        each token is the likeliest. `adjust` gets the logits before each choice, and changes them or returns others.
        """
        count, sampler = checked_count("max_new_tokens", max_new_tokens, 0), Sampler(temperature, top_k, top_p, seed)
        stops = set(_integers(list(stop) if isinstance(stop, Iterable) else stop, "stop"))
        if adjust is not None and not callable(adjust):
            raise TypeError(f"adjust must be a function of the logits; got {type(adjust).__name__}")
        self.feed(ids, inputs)

        def tokens() -> Iterator[int]:
            for _ in range(count):
                if not 0 < self.length < self._max_length:
                    return
                logits = self._logits_after([])
                if (token := sampler.choose(logits if adjust is None else _adjusted(logits, adjust))) in stops:
                    return
                self._tokens.append(token)
                self._logits = None
                yield token

        return tokens()

    def reset(self, length: int = 0) -> None:
        """Forget the tokens after the first `length`. The `inputs` stay."""
        if checked_count("length", length, 0) > self.length:
            raise ValueError(f"the decoder holds {self.length} tokens, so it cannot keep {length}")
        if length < self.length:
            del self._tokens[length:]
            self._cached, self._logits = min(self._cached, int(length)), None

    def __repr__(self) -> str:
        return f"<Decoder of {self._model._name}, with {self.length} of {self._max_length} tokens>"

    def _logits_after(self, tokens: list[int]) -> Array:
        self._model._live()
        if tokens or self._logits is None:
            assert self._engine is not None
            # With nothing new, the last token runs again for its logits.
            start = self._cached = min(self._cached, self.length + len(tokens) - 1)
            self._logits = None
            with self._watching_the_device():
                self._logits = self._engine.feed(np.array(self._tokens[start:] + tokens, np.int64), start)
            self._tokens += tokens
            self._cached = self.length
        return self._logits

    def _give(self, inputs: dict[str, Array]) -> None:
        if self._engine is not None and not inputs:
            return
        if self._cached < self.length:  # A token that was given belongs with the inputs that it came from.
            self._logits_after([])
        given = self._given | inputs
        complete = completed(self._model, self._roles, given)
        with self._watching_the_device():
            if self._engine is None:
                self._engine = self._engines.start(self._model, self._max_length, complete)
            else:
                self._engine.give(complete)
        self._given, self._logits = given, None

    @contextlib.contextmanager
    def _watching_the_device(self) -> Iterator[None]:
        try:
            yield
        except DeviceLost as error:
            self._model._context._lose(str(error))
            raise


def _integers(value: object, name: str) -> list[int]:
    """One sequence, also as the single row that tokenizers give."""
    array = arrays.as_array(value, name)
    if array.size and array.dtype.kind not in "iuO":
        raise TypeError(f"{name} must be integers; got {array.dtype.name}")
    if array.ndim > 2 or (array.ndim == 2 and len(array) != 1):
        raise TypeError(f"{name} must be one sequence; got the shape {list(array.shape)}")
    return [int(item) for item in array.reshape(-1).tolist()]


def _adjusted(logits: Array, adjust: Callable[[Array], ArrayLike | None]) -> Array:
    own = logits.copy()
    result = adjust(own)
    adjusted = own if result is None else arrays.as_array(result, "the result of adjust")
    if adjusted.shape != logits.shape:
        raise TypeError(f"adjust must return None or {len(logits)} logits; got the shape {list(adjusted.shape)}")
    return adjusted


def _token_ids(ids: ArrayLike) -> list[int]:
    tokens = _integers(ids, "ids")
    if tokens and not 0 <= min(tokens) <= max(tokens) < 2**31:
        raise IndexError(f"ids must be the numbers of tokens; got {min(tokens) if min(tokens) < 0 else max(tokens)}")
    return tokens
