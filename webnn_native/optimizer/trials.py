"""Builds and runs the forms of a model that the search thinks of, within its time limit."""

import functools
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import ArrayLike

from ..autotune.timing import rank
from ..backends.base import Backend
from ..context import MLContext, create_context
from ..errors import OperationError, ValidationError
from ..model import Model
from ..padding import Padding, padding_of
from ..quantize.accuracy import Judge, Metric, Results, Verdict, as_number
from ..quantize.recipe import GATES, Recipe
from ..quantize.source import QuantizedSource, prepared
from ..signature import MLOperandDescriptor
from .examples import BadExample, Examples, split

_TIMED_SHAPES = 3
# On a busy machine a comparison never settles, and would leave no time for the next ones.
_MOST_TIMING_SECONDS, _TIMING_SHARE = 10.0, 0.03


class OutOfTime(Exception):
    pass


class Speedup(NamedTuple):
    """The best estimate, and an interval that allows for a busy machine."""

    ratio: float = 1.0
    low: float = 1.0
    high: float = 1.0

    def times(self, other: "Speedup") -> "Speedup":
        return Speedup(self.ratio * other.ratio, self.low * other.low, self.high * other.high)


class GatedModel(Model):
    """It is run as any other. `open` has the places of the gated operators that are in their lower precision."""

    open: Sequence[int] = ()

    @property
    def inputs(self) -> dict[str, MLOperandDescriptor]:
        return {name: found for name, found in self._inputs.items() if name != GATES}

    def run(self, inputs: Mapping[str, ArrayLike]) -> Results:
        gates = np.zeros(cast(tuple[int], self._inputs[GATES].shape), np.float32)
        gates[list(self.open)] = 1
        return super().run({**inputs, GATES: gates})


class Trials:
    def __init__(
        self,
        original: Model,
        given: Examples,
        metric: Metric | str | None,
        evaluate: Callable[[Model], float] | None,
        seconds: float,
        show: Callable[[str], None],
    ) -> None:
        """`show` is told what is going on, at least once for each run."""
        self.examples = examples = given.inputs
        self.texts = given.texts
        self.source = prepared(original._source, original.outputs, {name for example in examples for name in example})
        self.exact: list[Results] = []
        self.doing = ""
        self.calibrating, self.held_out = split(examples)
        self._has_own_metric = callable(metric)
        judged = self.texts.judged_outputs if self.texts and not self._has_own_metric else original.outputs
        self.judge = Judge(judged, metric)
        self._original, self._evaluate, self._exact_score, self._show = original, evaluate, math.nan, show
        self._deadline = time.monotonic() + seconds
        # A runtime cannot be stopped in a build or a run, so none is begun that is likely to end too late.
        self.slowest_build = self._last_run = self.evaluating_seconds = 0.0
        by_shape = {tuple(getattr(x, "shape", ()) for x in example.values()): example for example in examples}
        self._timed = list(by_shape.values())[:_TIMED_SHAPES]

    @property
    def seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    def context(self, backend: str, precision: str | None = "exact", device: str | None = None) -> MLContext:
        """With the original's device and threads. Nothing is cached, since most builds are dropped at once."""
        given, own = self._original._context._arguments, self.own_backend
        device = device or own.device
        options: dict[str, Any] = {
            "backend": backend,
            "device": device,
            "precision": None if device == "npu" else precision,
            "cache_dir": None,
            "backend_options": given.get("backend_options") if (backend, device) == (own.name, own.device) else None,
        }
        return create_context(**given | options)

    @property
    def own_backend(self) -> Backend:
        return self._original._context._candidates.first

    def load(self, recipe: Recipe, context: MLContext) -> Model:
        # The reference only simulates, so it is nobody's first choice.
        first = context._candidates.first
        hint = None if first.name == "reference" else first.name
        source = QuantizedSource(self.source, recipe, hint, self._original._interface.home)
        model = (GatedModel if recipe.gated else Model)(source, context)
        if recipe.watched:
            model._skipper = None
        return model

    def build(self, recipe: Recipe, context: MLContext) -> Model:
        """It has run once."""
        self._require(self.slowest_build)
        start = time.monotonic()
        model = self.load(recipe, context)
        self._run(model, self.examples[0])
        self.slowest_build, self._last_run = max(self.slowest_build, time.monotonic() - start), 0.0
        return model

    def run(self, model: Model, inputs: Mapping[str, Any]) -> Results:
        self._require(self._last_run)
        start = time.monotonic()
        results = self._run(model, inputs)
        self._last_run = time.monotonic() - start
        return results

    def judged(self, results: Results, inputs: Mapping[str, Any]) -> Results:
        """Without the positions that nobody reads, but for a metric of the user's, which gets zeros there."""
        if self.texts is not None and not self._has_own_metric:
            return self.texts.judged(results)
        if (padding := self.skipped_padding(inputs)) is None:
            return results
        if self._has_own_metric:
            return padding.hide(results)
        return {n: value[padding.visible][None] if padding.spans(n, value) else value for n, value in results.items()}

    def skipped_padding(self, inputs: Mapping[str, Any]) -> Padding | None:
        return None if self._original._skipper is None else padding_of(inputs, self._original.outputs)

    def lost_score(self, model: Model) -> float | None:
        """The share of the user's own score. None if there is no `evaluate`."""
        if self._evaluate is None:
            return None
        self._require(self.evaluating_seconds)
        lost = (self._exact_score - self._score(model)) / abs(self._exact_score)
        return math.inf if math.isnan(lost) else max(lost, 0.0)

    def learn_exact(self, model: Model) -> Verdict:
        """Keeps the results that all others are held against. A metric need not give 0 for these."""
        for index, results in self._results(model, range(len(self.examples))):
            self.exact.append(self.judged(results, self.examples[index]))
            self.judge.observe(self.exact[-1])
        if self.texts is not None:
            self._timed = [self.texts.timed(model, self.examples)]
        if self._evaluate is not None:
            start = time.monotonic()
            self._exact_score = self._score(model)
            self.evaluating_seconds = time.monotonic() - start
            if not 0 < abs(self._exact_score) < math.inf:
                raise TypeError(
                    f"optimize: evaluate gives the exact model {self._exact_score}, which has no share to lose"
                )
        return Verdict(self.judge.verdict((self.exact[index],) * 2 for index in self.held_out).error)

    def verdict(self, model: Model, max_error: float) -> Verdict:
        """On the examples that calibration did not see. The others have to be within `max_error` too."""

        def on(indices: Sequence[int], is_bound: bool) -> Verdict:
            pairs = ((self.judged(got, self.examples[i]), self.exact[i]) for i, got in self._results(model, indices))
            return self.judge.verdict(pairs, is_bound)

        verdict = on(self.held_out, is_bound=True)
        if (lost := self.lost_score(model)) is not None:
            return verdict._replace(error=lost)
        if verdict.error <= max_error < math.inf and self.calibrating:
            seen = on(self.calibrating, is_bound=False)
            return seen if seen.error > max_error else verdict
        return verdict

    def _results(self, model: Model, indices: Sequence[int]) -> Iterator[tuple[int, Results]]:
        """A model with state goes through all the examples in order, so the errors that its state gathers count."""
        if model._state is None:
            yield from ((index, self.run(model, self.examples[index])) for index in indices)
            return
        stream, wanted, variables = model._with_own_state(), set(indices), model._state.variables
        for index, example in enumerate(self.examples[: max(indices) + 1]):
            results = self.run(stream, {name: value for name, value in example.items() if name not in variables})
            if index in wanted:
                yield index, results

    def _score(self, model: Model) -> float:
        assert self._evaluate is not None
        try:
            return as_number(self._evaluate(model), "evaluate")
        finally:
            if model._state is not None:
                model._state.reset()

    def speed(self, model: Model, rival: Model) -> Speedup:
        """How many times as fast as `rival`."""
        runs: dict[str, Callable[[], object]] = {
            name: functools.partial(self._run_timed, own) for name, own in (("new", model), ("old", rival))
        }
        seconds = min(_MOST_TIMING_SECONDS, _TIMING_SHARE * self.seconds_left)
        ranking = rank(runs, "old", threads=self.own_backend.settings.threads, most_seconds=seconds)
        old, new = ranking.bounds["old"], ranking.bounds["new"]
        return Speedup(ranking.seconds["old"] / ranking.seconds["new"], old[0] / new[1], old[1] / new[0])

    def _run_timed(self, model: Model) -> None:
        for example in self._timed:
            self.run(model, example)

    def _run(self, model: Model, inputs: Mapping[str, Any]) -> Results:
        try:
            return model.run(inputs)
        except (ValidationError, IndexError) as error:  # Some faults show only in a run, such as an unknown token.
            if len(self.exact) == len(self.examples) or model._state is not None:  # Its examples have all run.
                raise OperationError(str(error)) from error
            index = next(index for index, example in enumerate(self.examples) if example is inputs)
            raise BadExample(index, f"does not fit the model: {error}") from error

    def tick(self) -> None:
        self._require(0)

    def _require(self, seconds: float) -> None:
        self._show(self.doing)
        if self.seconds_left < seconds:
            raise OutOfTime
