"""One sequence of a language model."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping

import numpy as np
from numpy.typing import ArrayLike

from ..ir import arrays
from ..ir.data_types import Array
from ..model import Model
from ..placement import Placement
from .sampling import Sampler, checked_count
from .sequences import Sequences


class Decoder:
    """One sequence of a language model, with its key-value cache kept in place between calls.

    `cache` maps the model's cache inputs to their outputs, where these are not `past_key_values.*` and `present.*`.
    A decoder is for one thread at a time. Decoders of one model share its weights, and may run at once.
    """

    def __init__(self, model: Model, *, max_length: int, cache: Mapping[str, str] | None = None) -> None:
        if not isinstance(model, Model):
            raise TypeError(f"model must be a Model, as load gives; got {type(model).__name__}")
        self._model, self._max_length = model, checked_count("max_length", max_length, 1)
        self._sequences = Sequences(model, max_length=self._max_length, cache=cache)
        self._logits: Array | None = None  # After the last of the tokens.

    @property
    def length(self) -> int:
        """How many tokens it holds: all that were fed, and all that `generate` has given."""
        return len(self._sequences.tokens(0))

    @property
    def placement(self) -> Placement:
        """Where each of the model's operators ran in the last step."""
        return self._sequences.placement

    def feed(self, ids: ArrayLike, inputs: Mapping[str, ArrayLike] | None = None) -> Array:
        """Add tokens, and return the logits after the last one, as a vector.

        `inputs` are the model's other inputs, such as an encoder's output. Each holds until it is replaced.
        """
        tokens = _integers(ids, "ids")
        if inputs is not None:
            self._sequences.check(0, tokens)
            self._logits = None
            self._sequences.give(inputs)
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
        listed = list(stop) if isinstance(stop, Iterable) else [stop]
        if any(np.size(item) > 1 for item in listed):
            raise TypeError("stop must be single token ids; LanguageModel stops at a string of several tokens")
        stops = set(_integers([one for item in listed for one in np.ravel(item)], "stop"))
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
                self._logits = None
                self._sequences.append(0, token)
                yield token

        return tokens()

    def reset(self, length: int = 0) -> None:
        """Forget the tokens after the first `length`. The `inputs` stay."""
        if checked_count("length", length, 0) > self.length:
            raise ValueError(f"the decoder holds {self.length} tokens, so it cannot keep {length}")
        if length < self.length:
            self._logits = None
            self._sequences.truncate(0, int(length))

    def __repr__(self) -> str:
        return f"<Decoder of {self._model._name}, with {self.length} of {self._max_length} tokens>"

    def _logits_after(self, tokens: list[int]) -> Array:
        self._model._live()
        if tokens or self._logits is None:
            self._logits = None
            self._logits = self._sequences.feed({0: tokens})[0][0]
        return self._logits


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
