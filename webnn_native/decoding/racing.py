"""`"fastest"` for a decoder: the backend that takes the least time for one more token."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from ..compile.agreement import disagreement
from ..compile.timing import rank
from ..errors import NotSupportedError, OperationError
from .fixed_cache import FixedCache

_RACED_LENGTH = 160
_TOKEN = np.zeros(1, np.int64)


def race(start: Callable[[str], FixedCache], names: Sequence[str], max_length: int) -> tuple[str, str]:
    """The winner, and how each candidate did."""
    runs: dict[str, Callable[[], object]] = {}
    left_out: dict[str, str] = {}
    trusted = first_error = None
    for name in names:
        try:
            engine = start(name)
            past = _deepest(engine, min(_RACED_LENGTH, max_length - 1))
            results, program = {"logits": engine.feed(_TOKEN, past).copy()}, engine.program(1)
        except (NotSupportedError, OperationError) as error:
            first_error, left_out[name] = first_error or error, "could not run it"
            continue
        trusted = trusted or (program, results)
        if fault := disagreement(engine.step.graph, (program, trusted[0]), results, trusted[1]):
            left_out[name] = fault
        else:
            runs[name] = functools.partial(engine.feed, _TOKEN, past)
    if first_error is not None and not runs:
        raise first_error
    ranking = rank(runs, next(iter(runs)), threads=engine.step.backend.settings.threads)
    outcomes = {name: f"{1000 * seconds:.3g} ms" for name, seconds in ranking.seconds.items()} | left_out
    return ranking.winner, "fastest for a token: " + ", ".join(map(" ".join, outcomes.items()))


def _deepest(engine: FixedCache, past: int) -> int:
    """The model may have fewer positions than the user's `max_length`. The cache before them is zeros."""
    try:
        engine.feed(_TOKEN, past)
    except IndexError:
        return 1
    return past
