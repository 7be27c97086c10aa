"""Finds the fastest form of a model whose error is allowed.

Each precision is first tried on every operator that can take it. Only one that is faster than the best so far, and too
wrong, is worked on further. The best model and one challenger are all that is built at any time.
"""

import math
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from ..autotune.timing import LEAST_LEAD
from ..context import MLContext
from ..errors import NotSupportedError, OperationError
from ..ir.data_types import Array
from ..ir.graph import Value
from ..model import Model
from ..passes.optimize.precision.weighted import Kind
from ..quantize.analysis import Analysis
from ..quantize.operators import Operator
from ..quantize.recipe import PAIRED, STATIC, STATIC_7, Place, Recipe, family
from ..quantize.source import structure_of
from ..quantize.treatments import Choice, exact_recipe, make_recipe
from ..quantize.unexercised import unexercised_values
from .kernels import has_kernel, overflows_in_onnx_runtime
from .report import Kept, Trial
from .sensitivity import Ladder, measure_sensitivity
from .trials import OutOfTime, Speedup, Trials

_CALIBRATION_SHARE = 0.2
_LEAST_WIN = 1 + LEAST_LEAD
_LEAST_SHARE = 0.25  # Of the work, for which a backend has to have kernels to be worth a build.
_MAX_GUESSES = 5
_BEST = "the best so far"
# Smoothing that adds operators costs time, so it is brought in by steps, and only if the error needs it.
_SMOOTHING_GAINS = (2.0, 1.15)
# 4 bits pay where reading the weights is the limit, which is where each is used for few rows.
_MAX_INT4_ROWS = 16
# No runtime is this much faster than another in float32.
_MAX_EXACT_SPEEDUP = 1.6
_STAGES = (("int8", STATIC, "bfloat16", "float16"), (PAIRED, STATIC_7, "int4"))
_WIDER = {PAIRED: "int8", STATIC_7: STATIC, "int4": "int8"}


class _Plan(NamedTuple):
    """One precision on one backend, for `operators`. All others are as `base` has them."""

    backend: str
    precision: str
    operators: Sequence[Operator] = ()
    base: Choice = Choice({})
    base_error: float = 0.0

    def choice(self, operators: Sequence[Operator] | None = None) -> Choice:
        chosen = self.operators if operators is None else operators
        own = {operator: "int8" if operator.kind is Kind.TABLE else self.precision for operator in chosen}
        return self.base._replace(precisions={**self.base.precisions, **own})


class Outcome(NamedTuple):
    plan: _Plan
    choice: Choice
    speedup: Speedup
    error: float | None  # None if it was too slow to be worth measuring.
    figures: Mapping[str, Mapping[str, float]] = {}


def _extent(choice: Choice) -> tuple[int, int]:
    return Counter(choice.precisions.values())["int4"], len(choice.precisions)


class Search:
    def __init__(self, trials: Trials, max_error: float, backends: Sequence[str], precisions: Sequence[str]) -> None:
        """The first of `backends` gives the exact results, and the speed to beat."""
        self._trials, self._max_error, self._backends, self._precisions = trials, max_error, backends, precisions
        # One precision is a way to aim at another device, and an NPU has no exact model to fall back on.
        self._speed_decides = len(precisions) > 1 and trials.own_backend.device != "npu"
        self._is_for_tokens = trials.texts is not None and trials.texts.is_decoder
        if self._is_for_tokens and "int4" in precisions:  # As on a context, what cannot bear 4 bits has 8.
            self._precisions = precisions = [*precisions, "int8"]
        structure = structure_of(trials.source, trials.examples[0], self._exact_context()._candidates)
        # Calibrating for fixed scales watches every value, and a transformer cannot bear them anyway.
        kinds = Counter(operator.kind for operator in structure.operators)
        is_convolutional = 2 * kinds[Kind.CONVOLUTION] > kinds[Kind.MATMUL]
        self._tries_static = STATIC in precisions and (is_convolutional or "int8" not in precisions)
        # A lone example judges, so it only shows the sizes. With no limit there is nothing to judge.
        learns = bool(trials.calibrating) or max_error == math.inf
        self._tries_static &= learns
        self._watched = [trials.examples[index] for index in trials.calibrating or trials.held_out]
        unexercised = unexercised_values(structure, self._watched) if self._tries_static else set()
        self._analysis = Analysis(structure, learns, self._tries_static, unexercised, trials.tick)
        self._sensitivities: dict[str, dict[Operator, float]] = {}
        self._fitting: dict[str, Outcome] = {}  # For each precision, the last that was within the error.
        self._model: Model | None = None  # The best one, unless its memory was needed.
        self._best_recipe = self._write(Choice({}))
        self.best = Outcome(_Plan(backends[0], "exact"), Choice({}), Speedup(), 0.0)
        self._error_when_exact = 0.0
        self.log: list[Trial] = []
        self.ran_out_of_time = False

    def run(self) -> Model:
        try:
            self._calibrate()
            self._start_exact()
            self._search()
            self._time_the_best()
        except OutOfTime:
            self.ran_out_of_time = True
        return self._model or self._trials.load(self._best_recipe, self._context(self.best.plan))

    def kept(self) -> list[Kept]:
        """The worst first."""
        plan, precisions = self.best.plan, self.best.choice.precisions
        errors, wanted = self._sensitivities.get(plan.precision, {}), plan.choice().precisions
        kept = [
            Kept(operator.label, operator.op, precisions.get(operator, "exact"), errors.get(operator))
            for operator in wanted
            if precisions.get(operator) != wanted[operator]
        ]
        return sorted(kept, key=lambda found: -(found.error or 0))

    def _exact_context(self) -> MLContext:
        if self._trials.own_backend.device == "npu":
            return self._trials.context("auto", device="cpu")
        return self._trials.context(self._backends[0])

    def _context(self, plan: _Plan) -> MLContext:
        if (plan.backend, plan.precision) == (self._backends[0], "exact"):
            return self._exact_context()
        return self._trials.context(plan.backend, "float16" if plan.precision == "float16" else "exact")

    def _best_model(self) -> Model:
        self._model = self._model or self._trials.build(self._best_recipe, self._context(self.best.plan))
        return self._model

    def _watch(self, operators: Iterable[Operator], places: Mapping[Value, Place]) -> Iterator[tuple[Value, Array]]:
        trials, names = self._trials, {f"webnn_native.watched.{index}": value for index, value in enumerate(places)}
        latest = time.monotonic() + _CALIBRATION_SHARE * trials.seconds_left
        recipe = exact_recipe(operators)._replace(watched={name: places[value] for name, value in names.items()})
        with trials.build(recipe, self._exact_context()) as model:
            for example in self._watched:
                results, padding = trials.run(model, example), trials.skipped_padding(example)
                for name in (name for name in names if name in results):
                    array = results.pop(name)
                    has_padding = padding is not None and array.ndim == 3 and array.shape[:2] == padding.visible.shape
                    yield names[name], array[padding.visible][None] if padding and has_padding else array
                if time.monotonic() > latest:
                    break

    def _calibrate(self) -> None:
        if set(self._precisions) != {"exact"}:
            self._trials.doing = "calibrating"
            self._analysis.calibrate(self._watch, len(self._watched))

    def _start_exact(self) -> None:
        trials = self._trials
        trials.doing = "running the exact model"
        self._error_when_exact = trials.learn_exact(self._best_model()).error
        self.best = self.best._replace(error=self._error_when_exact)
        self.log.append(Trial(self._backends[0], "exact", 0, 1.0, self.best.error, "the speed to beat"))

    def _search(self) -> None:
        for stage in _STAGES:
            self._pursue([plan for precision in stage for plan in self._plans(precision)])
        for backend in self._backends[1:] if self._speed_decides or not self.best.choice.precisions else ():
            if self.best.speedup.ratio < _MAX_EXACT_SPEEDUP:
                self._attempt(_Plan(backend, "exact"), Choice({}))

    def _time_the_best(self) -> None:
        """Each was timed against the best before it, and the intervals of such a chain multiply."""
        if sum(trial.outcome == _BEST for trial in self.log) > 1:
            self._trials.doing, best = "timing the result", self._best_model()
            with self._trials.build(self._write(Choice({})), self._exact_context()) as exact:
                self.best = self.best._replace(speedup=self._trials.speed(best, exact))

    def _pursue(self, plans: Sequence[_Plan]) -> None:
        outcomes = [outcome for plan in plans if (outcome := self._attempt(plan, plan.choice()))]
        for outcome in sorted(outcomes, key=lambda outcome: -outcome.speedup.ratio):
            if self._is_promising(outcome):
                smoothed = self._smooth(outcome)
                # Runtimes have the narrow floats only for a whole graph, so no operator can be spared.
                if self._is_promising(smoothed) and outcome.plan.precision not in ("bfloat16", "float16"):
                    self._spare_the_worst(smoothed)

    def _is_promising(self, outcome: Outcome) -> bool:
        return outcome.error is not None and outcome.error > self._max_error and self._would_win(outcome)

    def _would_win(self, outcome: Outcome) -> bool:
        is_first = not self._speed_decides and outcome.plan.precision not in self.best.choice.precisions.values()
        return is_first or outcome.speedup.ratio > _LEAST_WIN * self.best.speedup.ratio

    def _plans(self, precision: str) -> list[_Plan]:
        name = family(precision)
        if name not in self._precisions or (name == STATIC and not self._tries_static):
            return []
        if name != precision and not self._speed_decides:
            return []
        takers = self._analysis.takers(precision)
        if all(operator.kind is Kind.TABLE for operator in takers) and precision != "int8":
            return []
        if "int8" not in self._precisions and name != STATIC:
            takers = [operator for operator in takers if operator.kind is not Kind.TABLE]
        if self._speed_decides and "int8" in self._precisions and not self._may_pay(name, takers):
            return []
        # An operator that cannot bear narrower weights falls back on wider ones, where those are known to fit.
        wider = self._fitting.get(_WIDER.get(precision, ""))
        base, error = (wider.choice, wider.error) if wider else (Choice({}), self._error_when_exact)
        if precision == "int4":  # Beside reading the weights, smoothing costs nothing.
            base = base._replace(least_gain=min(_SMOOTHING_GAINS, default=math.inf))
        plans = []
        for backend_name in self._backends:
            backend = self._trials.context(backend_name)._candidates.first
            operators = [operator for operator in takers if has_kernel(backend, operator, precision)]
            if operators and (not self._speed_decides or self._work(operators) >= _LEAST_SHARE * self._work(takers)):
                own = {o: given for o, given in base.precisions.items() if has_kernel(backend, o, given)}
                plans.append(_Plan(backend_name, precision, operators, base._replace(precisions=own), error or 0.0))
        # The likeliest winner goes first, so that the errors of the others need not be measured.
        plans.sort(key=lambda plan: (-len(plan.operators), plan.backend != "tflite"))
        return plans if self._speed_decides else [p for p in plans if len(p.operators) == len(plans[0].operators)]

    def _work(self, operators: Sequence[Operator], *kinds: Kind) -> float:
        counted = kinds or set(Kind) - {Kind.TABLE}
        return sum(self._analysis.cost(operator) for operator in operators if operator.kind in counted)

    def _may_pay(self, precision: str, operators: Sequence[Operator]) -> bool:
        """Whether it stands a chance beside int8."""
        if precision == "int4":
            weights = sum(math.prod(operator.rows.shape) for operator in operators if operator.kind is Kind.MATMUL)
            return self._is_for_tokens or self._work(operators, Kind.MATMUL) <= _MAX_INT4_ROWS * weights
        return precision != STATIC or self._work(operators, Kind.CONVOLUTION) > self._work(operators, Kind.MATMUL)

    def _smooth(self, outcome: Outcome) -> Outcome:
        plan = outcome.plan
        inputs = list(filter(None, map(self._analysis.shared_input, plan.operators)))
        for gain in _SMOOTHING_GAINS if family(plan.precision) in ("int8", "int4") else ():
            before = outcome.choice.least_gain
            changes = gain < before and any(found.smoothing(gain) is not found.smoothing(before) for found in inputs)
            if changes and self._is_promising(outcome):
                plan = plan._replace(base=plan.base._replace(least_gain=gain))
                tried = self._attempt(plan, plan.choice(), "smoothed")
                if tried is not None and (tried.error or math.inf) < (outcome.error or 0):
                    outcome = tried
        return outcome

    def _spare_the_worst(self, outcome: Outcome) -> None:
        plan, analysis = outcome.plan, self._analysis
        operators = [o for o in plan.operators if plan.base.precisions.get(o) != outcome.choice.precisions[o]]
        if plan.precision not in self._sensitivities:
            self._trials.doing = f"measuring each operator in {plan.precision}"
            if self._model is not None:  # The model that measures has all the weights twice.
                self._model.destroy()
                self._model = None
            try:
                errors = measure_sensitivity(analysis, self._trials, outcome.choice, operators, self._context(plan))
            except (NotSupportedError, OperationError) as error:
                self._log_failure(plan, 1, error)
                return
            self._sensitivities[plan.precision] = errors
        costs = {operator: analysis.cost(operator) for operator in operators}
        ladder = Ladder(self._sensitivities[plan.precision], costs, plan.base_error, outcome.error or math.inf)
        for _ in range(_MAX_GUESSES):
            count = ladder.guess(self._max_error)
            tried = count and self._attempt(plan, plan.choice(ladder.operators[:count]), always_measures=True)
            if not count or not tried or tried.error is None:
                return
            if tried.error > self._max_error and not self._would_win(tried):
                return  # Sparing more would make it slower still.
            ladder.record(count, tried.error, tried.error <= self._max_error)

    def _attempt(self, plan: _Plan, choice: Choice, note: str = "", always_measures: bool = False) -> Outcome | None:
        """Measures a choice, and keeps it if it is the best so far. None if the backend cannot run it."""
        trials, lowered = self._trials, sum(own == plan.precision for own in choice.precisions.values())
        trials.doing = f"{plan.precision} on {plan.backend}"
        rival, recipe = self._best_model(), self._write(choice)
        try:
            model = trials.build(recipe, self._context(plan))
            speedup = self.best.speedup.times(trials.speed(model, rival))
            # Without regard to speed, the choice that lowers more is the better. A language model's size counts too.
            is_as_good = self._is_for_tokens and plan.backend == self.best.plan.backend and plan.precision == "int4"
            is_as_good &= speedup.ratio * _LEAST_WIN > self.best.speedup.ratio
            lowers_more = (is_as_good or not self._speed_decides) and _extent(choice) > _extent(self.best.choice)
            wins = lowers_more or speedup.ratio > _LEAST_WIN * self.best.speedup.ratio
            is_first_base = plan.precision in _WIDER.values() and all(t.precision != plan.precision for t in self.log)
            is_measured = wins or always_measures or is_first_base
            error, figures = trials.verdict(model, self._max_error) if is_measured else (None, {})
        except (NotSupportedError, OperationError) as failure:
            self._log_failure(plan, lowered, failure)
            return None
        outcome, fits = Outcome(plan, choice, speedup, error, figures), error is None or error <= self._max_error
        verdict = "too wrong" if not fits else _BEST if wins else "no faster"
        precision = f"{plan.precision}, {note}" if note else plan.precision
        self.log.append(Trial(plan.backend, precision, lowered, speedup.ratio, error, verdict))
        if error is not None and fits:
            self._fitting[plan.precision] = outcome
        if wins and fits:
            model, self._model, self.best, self._best_recipe = rival, model, outcome, recipe
        model.destroy()
        return outcome

    def _log_failure(self, plan: _Plan, lowered: int, error: Exception) -> None:
        self.log.append(Trial(plan.backend, plan.precision, lowered, None, None, f"failed: {error!s:.120}"))

    def _write(self, choice: Choice) -> Recipe:
        is_static = STATIC in choice.precisions.values()
        return make_recipe(self._analysis, choice, unsigned=is_static and overflows_in_onnx_runtime())
