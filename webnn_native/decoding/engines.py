"""Decides how a model's decoders run: on which backend, and whether over a cache in fixed memory."""

import functools
import threading
import weakref
from collections.abc import Hashable, Mapping
from dataclasses import replace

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
from .fixed_cache import FixedCache
from .growing_cache import GrowingCache
from .parts import NoFixedCache
from .roles import LENGTHS, NEW, PAST, Roles
from .step import TokenSteps

_TIMED_LENGTH = 160
_TOKEN = np.zeros(1, np.int64)


class Engines:
    """What the decoders of one model share."""

    def __init__(self, source: Source, candidates: Candidates, roles: Roles) -> None:
        self.roles, self._why_growing = roles, ""
        self._steps: dict[str, TokenSteps] = {}
        self._lock = threading.Lock()
        self.note = ""  # What the autotuner found.
        try:
            self._source = self._translated(source)
        except NeedsValues as needed:
            self._why_growing = f"the values of the inputs {sorted(needed.inputs)} decide shapes"
        except (NotSupportedError, ValidationError) as error:
            self._why_growing = str(error)
        # A step stays on the device that was found for it, even where the CPU would need fewer builds.
        candidates = candidates._replace(device_is_demanded=True)
        self._candidates = {str(candidates.first): candidates}
        if candidates.policy == "fastest":
            chains = sorted(candidates.chains, key=lambda chain: by_trust(chain[0]))
            self._candidates = {str(c[0]): candidates._replace(policy="named", chains=[c]) for c in chains}
        self._threads = candidates.first.settings.threads

    def start(self, model: Model, max_length: int, given: Mapping[str, Array]) -> FixedCache | GrowingCache:
        """An engine that holds `given`."""

        def started(name: str) -> FixedCache:
            if name not in self._steps:
                self._steps[name] = TokenSteps(self._source, self.roles, self._candidates[name])
            engine = FixedCache(self._steps[name].up_to(max_length), max_length)
            engine.give(given)
            return engine

        def trial(name: str) -> Trial[str]:
            return _one_more_token(name, started(name), min(_TIMED_LENGTH, max_length - 1))

        with self._lock:
            try:
                self._check_lengths(max_length)
                if len(self._candidates) > 1:
                    tuner = Autotuner({name: functools.partial(trial, name) for name in self._candidates})
                    winner, note, _ = tuner.fastest(self._threads)
                    self.note = f"fastest for a token: {note}"
                    self._candidates, self._steps = {winner: self._candidates[winner]}, {winner: self._steps[winner]}
                return started(next(iter(self._candidates)))
            except NoFixedCache as obstacle:
                engine = GrowingCache(model, self.roles, str(obstacle))
        engine.give(given)
        return engine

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

    def _check_lengths(self, max_length: int) -> None:
        if self._why_growing:
            raise NoFixedCache(self._why_growing)
        ends = [{str(NEW): 1, str(PAST): past} for past in (0, max_length - 1)]
        for condition, origin in self._source.conditions.items():
            if condition.names() <= LENGTHS and not all(map(condition.holds, ends)):
                raise NoFixedCache(f"{origin} needs {condition}")


def _one_more_token(name: str, engine: FixedCache, past: int) -> Trial[str]:
    """The cache before it is zeros."""
    try:
        engine.feed(_TOKEN, past)
    except IndexError:  # The model has fewer positions than the user's `max_length`.
        past = 1
    precisions = precisions_of(engine.step.graph, engine.program(1).sites)
    return Trial(name, lambda: {"logits": engine.feed(_TOKEN, past).copy()}, precisions)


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
