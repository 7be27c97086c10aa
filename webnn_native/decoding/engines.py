"""Decides how a model's decoders run: on which backend, and whether over a cache in fixed memory."""

import functools
import statistics
import threading
import weakref
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace

import numpy as np

from ..compile.candidates import Candidates
from ..compile.measuring import relative_error, take_turns
from ..compile.models import CompiledModel
from ..errors import NotSupportedError, OperationError, ValidationError
from ..importers.source import NeedsValues, Source
from ..ir.data_types import Array
from ..ir.graph import SourceGraph
from ..model import Model
from ..runtime.executable import DeviceLost
from .fixed_cache import FixedCache
from .growing_cache import GrowingCache
from .parts import NoFixedCache
from .roles import LENGTHS, NEW, PAST, Roles
from .step import Steps

_RACED_LENGTH, _ROUNDS, _SECONDS_EACH = 200, 30, 1.0
_LEAST_LEAD = 1.03  # Over the first candidate. Less than that is noise.


class Engines:
    """What the decoders of one model share."""

    def __init__(self, source: Source, candidates: Candidates, roles: Roles) -> None:
        self.roles, self._why_growing = roles, ""
        self._steps: dict[str, Steps] = {}
        self._lock = threading.Lock()
        self.note = ""  # How the race went.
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
            self._candidates = {str(c[0]): candidates._replace(policy="named", chains=[c]) for c in candidates.chains}

    def start(self, model: Model, max_length: int, given: Mapping[str, Array]) -> FixedCache | GrowingCache:
        """An engine that holds `given`."""

        def started(name: str) -> FixedCache:
            if name not in self._steps:
                self._steps[name] = Steps(self._source, self.roles, self._candidates[name])
            engine = FixedCache(self._steps[name].up_to(max_length), max_length)
            engine.give(given)
            return engine

        with self._lock:
            try:
                self._check_lengths(max_length)
                if len(self._candidates) > 1:
                    winner, self.note = _race(started, list(self._candidates), max_length)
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
        if cache == roles.cache:
            return translated
        self.roles = replace(roles, cache=cache)
        return self._translated(source)

    def _check_lengths(self, max_length: int) -> None:
        if self._why_growing:
            raise NoFixedCache(self._why_growing)
        ends = [{str(NEW): 1, str(PAST): past} for past in (0, max_length - 1)]
        for condition, origin in self._source.conditions.items():
            if condition.names() <= LENGTHS and not all(map(condition.holds, ends)):
                raise NoFixedCache(f"{origin} needs {condition}")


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


def _race(start: Callable[[str], FixedCache], names: list[str], max_length: int) -> tuple[str, str]:
    """The backend that takes the least time for a token, and how each did."""
    token, past = np.zeros(1, np.int64), min(_RACED_LENGTH, max_length - 1)
    runs: dict[str, Callable[[], object]] = {}
    left_out: dict[str, str] = {}
    expected = first_error = None
    for name in names:
        try:
            engine = start(name)
            found = {"logits": engine.run_step(token, 0).copy()}
        except (NotSupportedError, OperationError) as error:
            if isinstance(error, DeviceLost):
                raise
            first_error, left_out[name] = first_error or error, "could not run it"
            continue
        expected = expected or found
        # Backends round differently at fewer bits, so there only a gross fault shows.
        if relative_error(found, expected) > (0.05 if engine.step.backend.precision == "exact" else 0.5):
            left_out[name] = "gave another answer"
            continue
        runs[name] = functools.partial(engine.run_step, token, past)
        runs[name]()
    if first_error is not None and not runs:
        raise first_error
    times = take_turns(runs, _ROUNDS, _SECONDS_EACH)
    first = next(iter(times))
    # Each time is taken against the first candidate's in the same round, which cancels the machine's drift.
    ratios = {name: statistics.median(a / b for a, b in zip(own, times[first])) for name, own in times.items()}
    best = min(ratios, key=ratios.__getitem__)
    outcomes = {name: f"{1000 * statistics.median(times[first]) * ratio:.3g} ms" for name, ratio in ratios.items()}
    note = "fastest for a token: " + ", ".join(map(" ".join, (outcomes | left_out).items()))
    return best if ratios[best] * _LEAST_LEAD < 1 else first, note
