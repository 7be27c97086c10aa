"""`bench`: every model at every precision on every backend, timed in turns."""

import contextlib
import math
import os
import time
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from ...autotune.timing import seconds_of_other_processes, take_turns
from ...autotune.tolerances import relative_error
from ...backends.base import PRECISIONS, Backend
from ...context import MLContext
from ...errors import FallbackWarning
from ...ir.data_types import Array
from ...ops.call import Call
from ...placement import Placement
from ...text import printable
from ..accuracy import Example
from ..baseline_runtime import baseline_runtime_for
from ..parity.backends import BackendCheck
from ..parity.baseline import Baseline
from ..parity.outside import judge_baseline_runtime
from ..parity.report import Comparison
from ..recording import record
from ..results import BenchResult, ModelRecord
from ..subjects import Subject, off_device
from ..targets import Target, as_arrays, contenders, feeds_for, files_of
from .contenders import CANNOT_RUN, Built, Contender
from .costs import PASSES, CostMeter, Work
from .report import BenchReport
from .starts import measure_start
from .workloads import batch_of, generation, is_language_model, larger_batch

_Key = TypeVar("_Key", bound=Hashable)

# Without `runs`: this many, or as many as fit in the time.
_RUNS, _SECONDS_EACH, _LEAST_RUNS = 100, 3.0, 3
_SECONDS_FOR_A_BATCH = 1.0
_STRETCHES = 6  # The median lies between the least and the greatest of six others, 97 times in 100.
_TOLERATED_LOAD = 0.15  # Of a core.
_TICKS_SECONDS = 0.02  # The system counts the others' time in ticks.
_FIGURES_KEPT = 8
_MOST_SECONDS_REBUILT, _MOST_BYTES_REBUILT = 1.5, 128 << 20  # A larger model has one build for all of its passes.
MAX_BATCH = 4096


class Plan(NamedTuple):
    """What to measure of each model. `options` are those of `create_context`."""

    backends: Sequence[str] | None
    precisions: Sequence[str | None]
    runs: int | None
    batch: int | None
    options: Mapping[str, Any]

    @classmethod
    def checked(cls, backends: Any, precisions: Any, runs: Any, batch: Any, options: Mapping[str, Any]) -> "Plan":
        call, rest = Call(None, "bench", ""), dict(options)
        if "backend" in rest:
            call.fail("name the backends in backends=[...]")
        if (single := rest.pop("precision", None)) is not None and precisions is not None:
            call.fail("give precision or precisions, not both")
        names = None if backends is None else call.check_items("backends", backends)
        listed = [single] if precisions is None else call.check_items("precisions", precisions)
        if not listed or not (names is None or names):
            call.fail(f"{'backends' if listed else 'precisions'} must name at least one")
        return cls(
            names,
            list(dict.fromkeys(p if p is None else call.check_choice("precision", p, PRECISIONS) for p in listed)),
            None if runs is None else call.check_integer("runs", runs, 1),
            None if batch is None else call.check_integer("batch", batch, 1, MAX_BATCH),
            rest,
        )


def bench(
    target: Target | Sequence[Target],
    inputs: Mapping[str, ArrayLike] | None = None,
    *,
    examples: Iterable[Mapping[str, ArrayLike]] = (),
    backends: Sequence[str] | None = None,
    precisions: Sequence[str] | None = None,
    runs: int | None = None,
    batch: int | None = None,
    **context_options: Any,
) -> BenchReport:
    """Build a `Model` or an `MLGraph`, or several, on each backend and device, and time their runs in turns.

    A model's own file is timed too, on ONNX Runtime or LiteRT with the same threads.

    Args:
        target: What to measure. Models with the same inputs and outputs are taken for forms of one original.
        inputs: The data to run them on. Without any, seeded inputs are made up.
        examples: More inputs, over which the error is measured too. Without `inputs`, the first is the one timed.
        backends: Names as `create_context` takes them. None is every backend that is available, but the reference.
        precisions: Each gets rows of its own.
        runs: How many times each is timed. None is 100, or as many as fit in 3 seconds.
        batch: At which throughput is measured, if the model has a dynamic one. None is that of the inputs, or 8 for 1.
        context_options: For `create_context`. Without a `device`, each backend runs on every device that it has.
    """
    plan = Plan.checked(backends, precisions, runs, batch, context_options)
    targets: list[Any] = list(target) if isinstance(target, list | tuple) and target else [target]
    given: list[Any] = [*([] if inputs is None else [inputs]), *examples] or [None]
    subjects = [
        Subject.of(each, given[0])._replace(examples=[feeds_for(each, x) for x in given[1:]]) for each in targets
    ]
    return measure(subjects, plan)


def measure(subjects: Sequence[Subject], plan: Plan, suite: int | None = None) -> BenchReport:
    from tqdm import tqdm

    families: dict[Hashable, list[Subject]] = {}
    for subject in _named_apart(subjects):
        families.setdefault((subject.inputs_hash(), frozenset(subject.target.outputs)), []).append(subject)
    models: list[ModelRecord] = []
    rows: list[tuple[BenchResult, bool]] = []
    with (
        warnings.catch_warnings(action="ignore", category=FallbackWarning),
        tqdm(leave=False, disable=None, bar_format="{desc} {elapsed}") as progress,
    ):
        for members in families.values():
            family = _Family(members, plan, progress)
            models += family.records()
            rows += family.measure()
    setting = {
        "threads": plan.options.get("threads"),
        "precision": plan.precisions[0] if len(plan.precisions) == 1 else None,
        "cached": plan.options.get("cache_dir") is not None,
        "skip_padding": bool(plan.options.get("skip_padding")),
        "suite": suite,
    }
    own, baselines = ([row for row, is_ours in rows if is_ours == wanted] for wanted in (True, False))
    return BenchReport(models, own, baselines, setting, [file for s in subjects for file in files_of(s.target)])


def _named_apart(subjects: Iterable[Subject]) -> Iterator[Subject]:
    seen = Counter[str]()
    for subject in subjects:
        seen[subject.name] += 1
        yield subject._replace(name=f"{subject.name} ({count})") if (count := seen[subject.name]) > 1 else subject


def _runs_of(contender: Contender, context: MLContext) -> dict[str, Callable[[], object]]:
    runs: dict[str, Callable[[], object]] = {"run": contender.build(context).run}
    if is_language_model(target := contender.subject.target) and (found := generation(target, context)):
        runs |= {"first token": found.first_token, "token": found.token}
    return runs


class _Family:
    """Models that take the same inputs and give outputs of the same names. Their rows take turns."""

    def __init__(self, subjects: Sequence[Subject], plan: Plan, progress: Any) -> None:
        self._subjects, self._plan, self._progress = subjects, plan, progress
        self._say("running the reference")
        skips = bool(plan.options.get("skip_padding"))
        self._baselines = {s.name: Baseline(s.target, s.feeds, None, None, skips) for s in subjects}
        # The original is the first that is not quantised, of those whose outputs have the same shapes.
        ranked = sorted(subjects, key=lambda subject: self._baselines[subject.name].is_quantized)
        shapes = {name: {k: a.shape for k, a in found.outputs.items()} for name, found in self._baselines.items()}
        self._originals = {name: next(s.name for s in ranked if shapes[s.name] == shapes[name]) for name in shapes}
        self._meanings = {
            s.name: [record(s.target, feeds, unrounded=True).outputs for feeds in s.examples]
            for s in subjects
            if s.name in self._originals.values()
        }
        self._rows = {
            contender: BenchResult(
                contender.backend,
                contender.options.get("device"),
                model=contender.subject.name,
                precision=contender.options.get("precision") or "exact",
            )
            for subject in subjects
            for contender in self._contenders(subject)
        }

    def records(self) -> list[ModelRecord]:
        return [subject.record(self._originals[subject.name]) for subject in self._subjects]

    def measure(self) -> list[tuple[BenchResult, bool]]:
        """Each row, and whether it is one of our backends. A step frees what it has built before the next begins."""
        for contender in self._each("starting"):
            with self._failing(contender):
                self._set(contender, **measure_start(contender)._asdict())
        for step in (self._time_runs, self._time_batches, self._time_tokens, self._measure_costs):
            with contextlib.ExitStack() as self._contexts:
                step()
        return [(row, contender.runtime is None) for contender, row in self._rows.items()]

    def _contenders(self, subject: Subject) -> Iterator[Contender]:
        plan, baseline = self._plan, self._baselines[subject.name]
        if runtime := baseline_runtime_for(subject.target):
            options = {"device": "cpu", "threads": plan.options.get("threads")}
            yield Contender(subject, baseline, runtime.name, options, runtime)
        found = contenders(plan.backends, plan.options.get("device"))
        if plan.backends is None:
            found = [pair for pair in found if pair[0] != "reference"] or found
        for precision in plan.precisions:
            for name, device in found:
                yield Contender(subject, baseline, name, {**plan.options, "device": device, "precision": precision})

    def _time_runs(self) -> None:
        runs = {}
        for contender in self._each("building"):
            with self._failing(contender):
                built = contender.build(context := self._context(contender))
                self._judge(contender, context, built)
                runs[contender] = built.run
        times, was_busy = self._take_turns(runs, _SECONDS_EACH)
        peers = {contender.subject.name: found for contender, found in times.items() if contender.runtime}
        for contender, own in times.items():
            median, p90, p95, p99 = np.percentile(own, [50, 90, 95, 99]).tolist()
            # Neighbouring runs share their luck, so the interval comes from stretches of runs and not from single ones.
            medians = [median, *(float(np.median(part)) for part in np.array_split(own, min(_STRETCHES, len(own))))]
            self._set(contender, median=median, median_interval=(min(medians), max(medians)), runs=len(own))
            self._set(contender, p90=p90, p95=p95, p99=p99, was_busy=was_busy)
            self._set(contender, batch=(batch := batch_of(contender.subject) or 1), throughput=batch / median)
            # Runs of one round met the same load on the machine, so their ratio is steadier than that of the medians.
            if peer := peers.get(self._originals[contender.subject.name]):
                self._set(contender, speed=float(np.median([theirs / ours for ours, theirs in zip(own, peer)])))

    def _judge(self, contender: Contender, context: MLContext | None, built: Built) -> None:
        """The verdict is that of `parity`, on the answer of the build that is timed."""
        baseline, outputs, fault = contender.baseline, as_arrays(built.run()), None
        if context is None:
            assert contender.runtime is not None
            differing = baseline.faults(outputs, baseline.tolerances(contender.runtime.precision))
            fault = next(iter(judge_baseline_runtime(baseline, contender.runtime, outputs)[1].values()), None)
            self._set(contender, fallback_share=0.0, on_device=1.0, off_device=[])
        else:
            backend = context._candidates.first
            self._place(contender, backend, built.target.placement)
            tolerances = baseline.tolerances(backend.precision, backend.in_float16)
            if differing := baseline.faults(outputs, tolerances):
                check = BackendCheck(baseline, contender.backend, contender.options, demanded=True)
                mismatch = check.judge(Comparison(contender.backend, None, "ok"), outputs, tolerances).mismatch
                fault = mismatch._summary() if mismatch else None
        random = [name for name in differing if not fault and name in baseline.outputs and baseline.is_unstable(name)]
        self._set(contender, within_tolerance=not fault, fault=fault, random_outputs=random)
        self._measure_error(contender, context, {name: array for name, array in outputs.items() if name not in random})

    def _place(self, contender: Contender, backend: Backend, placement: Placement) -> None:
        (own, fell_back), elsewhere = placement._running(), off_device(placement, backend.device)
        total = max(len(own) + len(fell_back), 1)
        self._set(contender, device=backend.device, precision=backend.precision, off_device=elsewhere)
        self._set(
            contender, fallback_share=len(fell_back) / total, on_device=1 - sum(g.count for g in elsewhere) / total
        )

    def _measure_error(self, contender: Contender, context: MLContext | None, outputs: Mapping[str, Array]) -> None:
        baseline, original = contender.baseline, self._originals[contender.subject.name]
        exact = {name: array for name, array in baseline.outputs.items() if name in outputs}
        more = map(Example, contender.subject.examples, self._meanings[original], contender.answers(context))
        verdict = self._baselines[original].accuracy(outputs, list(more))
        figures = {name: dict(found) for name, found in list(verdict.figures.items())[:_FIGURES_KEPT]}
        self._set(contender, error=relative_error(baseline.recording.hide(outputs), exact))
        self._set(contender, accuracy=verdict.error, figures=figures)

    def _time_batches(self) -> None:
        runs, sizes = {}, {}
        for contender in self._each("building a larger batch"):
            if feeds := larger_batch(contender.subject, self._plan.batch):
                with contextlib.suppress(*CANNOT_RUN, TypeError, IndexError):  # It takes one batch after all.
                    (run := contender.build(self._context(contender), feeds).run)()
                    runs[contender], sizes[contender] = run, batch_of(contender.subject._replace(feeds=feeds))
        for contender, own in self._take_turns(runs, _SECONDS_FOR_A_BATCH)[0].items():
            self._set(contender, batch=sizes[contender], throughput=sizes[contender] / float(np.median(own)))

    def _time_tokens(self) -> None:
        found = {}
        for contender in self._each("building a decoder"):
            context = self._context(contender) if is_language_model(contender.subject.target) else None
            if context and (generating := generation(contender.subject.target, context)):
                found[contender] = generating
        prompts = self._take_turns({key: each.first_token for key, each in found.items()}, _SECONDS_FOR_A_BATCH)[0]
        for contender, own in self._take_turns({key: each.token for key, each in found.items()}, _SECONDS_EACH)[
            0
        ].items():
            self._set(contender, prompt_tokens=found[contender].prompt_tokens)
            self._set(contender, first_token=float(np.median(prompts[contender])))
            self._set(contender, tokens_per_second=1 / float(np.median(own)))

    def _measure_costs(self) -> None:
        meter, works, kept = CostMeter[tuple[Contender, Any]](), dict[tuple[Contender, Any], Work](), set[Contender]()
        for _ in range(PASSES):
            for contender in self._each("timing on one thread"):
                started, size = time.perf_counter(), contender.baseline.recording.weight_bytes
                if contender not in kept and (context := self._context(contender, threads=1)):
                    with self._failing(contender):
                        runs = _runs_of(contender, context)
                        works |= {
                            (contender, name): Work(run, not context.accelerated, size) for name, run in runs.items()
                        }
                if time.perf_counter() - started > _MOST_SECONDS_REBUILT or size > _MOST_BYTES_REBUILT:
                    kept.add(contender)
            if works := {key: work for key, work in works.items() if self._rows[key[0]].failure is None}:
                meter.take_pass(works, self._progress.update)
        for (contender, name), work in works.items():
            self._set(
                contender, costs={**(self._rows[contender].costs or {}), name: meter.cost((contender, name), work)}
            )

    def _take_turns(
        self, runs: Mapping[_Key, Callable[[], object]], seconds: float
    ) -> tuple[dict[_Key, list[float]], bool]:
        """With whether other processes took cores that the runs use."""
        self._say("timing")
        count, cores = self._plan.runs, os.cpu_count() or 1
        started, others = time.perf_counter(), seconds_of_other_processes()
        times = take_turns(runs, count or _RUNS, math.inf if count else seconds, _LEAST_RUNS, self._progress.update)
        load = (seconds_of_other_processes() - others - _TICKS_SECONDS) / max(time.perf_counter() - started, 1e-3)
        return times, load > max(cores - (self._plan.options.get("threads") or cores), 0) + _TOLERATED_LOAD

    def _context(self, contender: Contender, **changed: Any) -> MLContext | None:
        return None if contender.runtime else self._contexts.enter_context(contender.context(**changed))

    def _each(self, doing: str) -> Iterator[Contender]:
        for contender in [contender for contender, row in self._rows.items() if row.failure is None]:
            self._say(f"{doing} on {contender.backend}")
            yield contender

    @contextlib.contextmanager
    def _failing(self, contender: Contender) -> Iterator[None]:
        try:
            yield
        except CANNOT_RUN as error:
            row = self._rows[contender]
            failed = BenchResult(row.backend, row.device, model=row.model, precision=row.precision)
            self._rows[contender] = replace(failed, failure=str(error))

    def _set(self, contender: Contender, **fields: Any) -> None:
        self._rows[contender] = replace(self._rows[contender], **fields)

    def _say(self, doing: str) -> None:
        self._progress.set_description_str(printable(f"{self._subjects[0].name}: {doing}"))
