"""Decides how a model's decoders run: on which backend, and whether over a cache in fixed memory."""

import functools
import threading
import weakref
from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import TypeVar

import numpy as np

from ..autotune.candidates import Candidates
from ..autotune.select import Autotuner, Trial, by_trust
from ..autotune.tolerances import precisions_of
from ..compile.model import CompiledModel
from ..errors import NotSupportedError, ValidationError
from ..importers.source import NeedsValues, Source
from ..ir.data_types import Array
from ..ir.graph import SourceGraph
from ..model import Model
from ..passes.optimize.dead_code import prune
from ..passes.target import Target
from .analysis import Analysis
from .as_written import AsWritten
from .engine import Chunk, Engine
from .fixed_cache import FixedCache
from .parts import NoFixedCache
from .roles import PAST, Roles
from .step import TokenStep, keeps_cache_on_host

_Engine = TypeVar("_Engine", bound=Engine)
_TIMED_LENGTH = 160
_TOKEN = np.zeros(1, np.int64)


class Engines:
    """What the decoders of one model share."""

    def __init__(self, source: Source, candidates: Candidates, roles: Roles) -> None:
        self.roles, self._why_untranslated = roles, ""
        self._analyses: dict[str, Analysis] = {}
        self._steps: dict[tuple[str, bool], TokenStep] = {}
        self._lock = threading.Lock()
        self.note = ""  # What the autotuner found.
        try:
            self._source = self._translated(source)
        except NeedsValues as needed:
            self._why_untranslated = f"the values of the inputs {sorted(needed.inputs)} decide shapes"
        except (NotSupportedError, ValidationError) as error:
            self._why_untranslated = str(error)
        # A step stays on the device that was found for it, even where the CPU would need fewer builds.
        cpu = candidates.cpu_to_beat()
        candidates = candidates._replace(device_is_demanded=True, rivals=()).with_each(lambda b: b.for_token_steps())
        self._candidates = {str(candidates.first): candidates}
        if candidates.policy == "fastest" or cpu:
            chains = sorted(
                [[cpu], candidates.chains[0]] if cpu else candidates.chains, key=lambda chain: by_trust(chain[0])
            )
            self._candidates = {str(c[0]): candidates._replace(policy="named", chains=[c]) for c in chains}
        self._threads = candidates.first.settings.threads

    def start(self, model: Model, max_length: int, count: int, given: Mapping[str, Array]) -> list[Engine]:
        """Engines for `count` sequences, which hold `given`."""

        def started(name: str, count: int) -> list[FixedCache]:
            analysis, candidates = self._analysis(name), self._candidates[name]
            is_shared = count > 1 and analysis.independence.of_sequences and not analysis.goes_token_by_token
            is_shared &= keeps_cache_on_host(candidates.first)
            if (name, is_shared) not in self._steps:
                self._steps[name, is_shared] = TokenStep(analysis, candidates, is_shared)
            shares = [count] if is_shared else [1] * count
            return _holding([FixedCache(self._steps[name, is_shared], max_length, share) for share in shares], given)

        def trial(name: str) -> Trial[str]:
            return _one_more_token(name, started(name, 1)[0], min(_TIMED_LENGTH, max_length - 1))

        with self._lock:
            try:
                if self._why_untranslated:
                    raise NoFixedCache(self._why_untranslated)
                if len(self._candidates) > 1:
                    tuner = Autotuner({name: functools.partial(trial, name) for name in self._candidates})
                    winner, note, _ = tuner.fastest(self._threads)
                    self.note = f"fastest for a token: {note}"
                    self._candidates = {winner: self._candidates[winner]}
                    self._steps = {key: step for key, step in self._steps.items() if key[0] == winner}
                return [*started(next(iter(self._candidates)), count)]
            except NoFixedCache as obstacle:
                return self.as_written(model, max_length, count, given, obstacle)

    def as_written(
        self, model: Model, max_length: int, count: int, given: Mapping[str, Array], why: NoFixedCache
    ) -> list[Engine]:
        analysis = None if self._why_untranslated else self._analysis(next(iter(self._candidates)))
        return _holding([AsWritten(model, self.roles, analysis, max_length, str(why)) for _ in range(count)], given)

    def _analysis(self, name: str) -> Analysis:
        if name not in self._analyses:
            self._analyses[name] = Analysis(self._source, self.roles, self._candidates[name].first.target or Target({}))
        return self._analyses[name]

    def _translated(self, source: Source) -> SourceGraph:
        roles = self.roles
        shapes = {name: shape for name, (shape, _) in roles.made.items()} | dict(roles.given)
        shapes |= {name: found.shape for name, found in roles.cache.items()}
        shapes |= {name: value.shape for name, value in roles.constants.items()}
        known = {
            name: value.view(np.uint8) if value.dtype == bool else value for name, value in roles.constants.items()
        }
        translated = source.translate(shapes, known).source
        # A size that the file only names, such as a head's, may be one that an operator insists on.
        sizes = {
            a: b for c in translated.conditions if c.relation == "==" for a, b in (c[::2], c[::-2]) if type(b) is int
        }
        cache = {
            name: found._replace(shape=tuple(size if size == PAST else sizes.get(size, size) for size in found.shape))
            for name, found in roles.cache.items()
        }
        unread = roles.given.keys() - prune(translated.graph).inputs.keys() if roles.encoder_cache else ()
        self.roles = replace(roles, cache=cache, unread=frozenset(unread))
        return translated if cache == roles.cache else self._translated(source)


def _holding(engines: list[_Engine], given: Mapping[str, Array]) -> list[_Engine]:
    for engine in engines:
        engine.give(given)
    return engines


def _one_more_token(name: str, engine: FixedCache, past: int) -> Trial[str]:
    """The cache before it is zeros."""

    def logits() -> dict[str, Array]:
        return {"logits": engine.feed({0: Chunk(_TOKEN, past)}, False)[0].copy()}

    past = past if engine.step.analysis.takes(past, 1) else 1
    try:
        logits()
    except IndexError:  # The model has fewer positions than the user's `max_length`.
        past = 1
        logits()
    return Trial(name, logits, precisions_of(engine.step.graph, engine.program(1).sites))


_ENGINES: weakref.WeakKeyDictionary[CompiledModel, dict[Hashable, Engines]] = weakref.WeakKeyDictionary()
_LOCK = threading.Lock()


def engines_of(model: Model, roles: Roles) -> Engines:
    source, compiled = model._live()
    key = tuple((name, found.output) for name, found in roles.cache.items())
    with _LOCK:
        made = _ENGINES.setdefault(compiled, {})
        if key not in made:
            made[key] = Engines(source, compiled.candidates, roles)
        return made[key]
