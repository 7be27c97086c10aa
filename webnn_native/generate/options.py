"""The options of one call, checked."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypedDict

from ..decoding.sampling import Sampler, checked_count
from ..errors import ValidationError

MAX_NEW_TOKENS = 256
_NARROWING = ("top_k", "top_p", "min_p")


class Options(TypedDict, total=False):
    max_new_tokens: int
    stop: str | Iterable[str] | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    seed: int | None
    json_schema: Mapping[str, Any] | str | bool | None
    speculate: bool


@dataclass(frozen=True)
class Sampling:
    """With the names of generation_config.json."""

    do_sample: bool = False
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    seed: int | None = None

    def __post_init__(self) -> None:
        checked_count("top_k", self.top_k, 0)
        if self.seed is not None:
            checked_count("seed", self.seed, 0)
        penalty: object = self.repetition_penalty
        if not isinstance(penalty, numbers.Real):
            raise ValidationError(f"repetition_penalty must be a number; got {penalty!r}")
        if not 0 < self.repetition_penalty < math.inf:
            raise ValueError(f"repetition_penalty must be above 0, and finite; got {penalty}")
        self._sampler(self.temperature)

    def overridden_by(self, options: Mapping[str, Any]) -> Sampling:
        """An option that only has a meaning in sampling asks for it."""
        names = ("temperature", *_NARROWING, "repetition_penalty", "seed")
        given = {name: options[name] for name in names if options.get(name) is not None}
        return replace(self, do_sample=self.do_sample or bool(given.keys() & {"temperature", *_NARROWING}), **given)

    def sampler(self) -> Sampler:
        return self._sampler(self.temperature if self.do_sample else 0)

    def _sampler(self, temperature: float) -> Sampler:
        return Sampler(temperature, self.top_k or None, self.top_p, self.seed, self.min_p)


@dataclass(frozen=True)
class Request:
    max_new_tokens: int
    stops: tuple[str, ...]
    sampling: Sampling
    speculate: bool

    @classmethod
    def of(cls, options: Options, defaults: Sampling) -> Request:
        if unknown := sorted(options.keys() - Options.__optional_keys__):
            raise ValidationError(f"there is no option {unknown[0]!r}; there are {', '.join(Options.__annotations__)}")
        count = checked_count("max_new_tokens", options.get("max_new_tokens", MAX_NEW_TOKENS), 0)
        return cls(count, _stops(options.get("stop")), defaults.overridden_by(options), options.get("speculate", True))


def _stops(stop: object) -> tuple[str, ...]:
    stops = () if stop is None else tuple(stop) if isinstance(stop, Iterable) and not isinstance(stop, str) else (stop,)
    if not all(isinstance(text, str) for text in stops):
        raise ValidationError(f"stop must be a string or strings; got {stop!r:.200}")
    if "" in stops:
        raise ValueError("a stop string cannot be empty")
    return tuple(dict.fromkeys(map(str, stops)))
