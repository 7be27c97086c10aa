"""Measures one model or graph on several backends."""

import contextlib
import functools
import os
import time
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from ..autotune.timing import take_turns
from ..autotune.tolerances import relative_error
from ..context import MLContext, create_context
from ..errors import FallbackWarning, NotSupportedError, OperationError
from ..ir.data_types import Array
from ..model import Model
from ..ops.call import Call
from ..text import printable, table
from .baseline_runtime import BaselineRuntime, baseline_runtime_for
from .recording import Recording, record
from .reports import Bar, milliseconds, plot_times, save_json
from .targets import Run, Target, again_on, as_arrays, contenders, describe_feeds, feeds_for, files_of
from .tolerances import Tolerances

_Key: TypeAlias = tuple[str, str | None]  # A backend and a device.

# Without `runs`: this many, or as many as fit in the time.
_RUNS, _SECONDS_EACH, _LEAST_RUNS = 100, 3.0, 3


@dataclass(frozen=True)
class BenchResult:
    """One backend on one device. Times are in seconds. If it could not run, `failure` says why, and the rest is None.

    `peak_memory` is the most that the build and the first run added to private memory, in bytes. `fallback_share` is
    the part of the operators that ran on another backend or device. `error` is the largest difference from the
    reference, over the largest magnitude in that output.
    """

    backend: str
    device: str | None
    build: float | None = None
    first_run: float | None = None
    median: float | None = None
    p95: float | None = None
    runs: int | None = None
    peak_memory: int | None = None
    fallback_share: float | None = None
    error: float | None = None
    failure: str | None = None


class _Row(NamedTuple):
    result: BenchResult
    speed: float | None = None  # Over the baseline runtime's.
    within_tolerance: bool | None = None

    def record(self) -> dict[str, Any]:
        return asdict(self.result) | {"speed": self.speed, "within_tolerance": self.within_tolerance}


class BenchReport:
    """What `bench` measured: `results` has a record for each backend and device.

    It prints as a table. For a model, that starts with the baseline on the original file, and has each speed as a
    ratio to it.
    """

    def __init__(
        self, rows: Sequence[_Row], runtime: _Row | None, setting: Mapping[str, Any], read: Collection[Path] = ()
    ) -> None:
        self.results = tuple(row.result for row in rows)
        self._own, self._baseline, self._rows = rows, runtime, [*filter(None, [runtime]), *rows]
        self._setting, self._read = dict(setting), read

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the results as JSON, with a format version and a description of the machine."""
        results = {"results": [row.record() for row in self._own], "stock": self._baseline and self._baseline.record()}
        save_json(path, "bench", self._setting | results, self._read)

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draw the medians and 95th percentiles, in the format that the path's suffix names. It needs Matplotlib."""
        results = (row.result for row in self._rows)
        bars = [Bar(f"{r.backend}, {r.device}", r.median, r.p95) for r in results if r.median and r.p95]
        plot_times(path, bars, "ms a run: median, and a line to the 95th percentile", self._read)

    def __repr__(self) -> str:
        def cell(value: float | None, unit: float, form: str) -> str | None:
            return None if value is None else format(value * unit, form)

        times = ("build, ms", "first, ms", "median, ms", "p95, ms")
        rows = [
            (
                *(r.backend, r.device, cell(r.build, 1e3, ".0f")),
                *(milliseconds(seconds) for seconds in (r.first_run, r.median, r.p95)),
                *(cell(r.peak_memory, 2**-20, ".0f"), cell(r.fallback_share, 1, ".0%"), cell(r.error, 1, ".1e")),
                speed and f"{speed:.2f}x",
            )
            for r, speed, _ in self._rows
        ]
        lines = ["error: the largest difference from the exact reference, over the largest magnitude in that output"]
        if any(row.speed for row in self._rows):
            lines.append(f"speed: how many times as fast as {self._rows[0].result.backend} on the original file")
        for r, _, within_tolerance in self._rows:
            if r.failure:
                lines.append(f"{r.backend} did not run: {r.failure}")
            elif not within_tolerance:
                lines.append(f"{r.backend} is beyond the tolerance of its precision; `parity` tells why")
        shown = table(("backend", "device", *times, "peak, MB", "fell back", "error", "speed"), rows)
        return "\n".join([shown, "", *map(printable, lines)])


def bench(
    target: Target,
    inputs: Mapping[str, ArrayLike] | None = None,
    *,
    backends: Sequence[str] | None = None,
    runs: int | None = None,
    **context_options: Any,
) -> BenchReport:
    """Build a `Model` or an `MLGraph` on each backend and device, and time their runs in turns.

    A model's own file is timed too, on ONNX Runtime or LiteRT with the same threads.

    Args:
        target: What to measure. A model is built for the shapes of the inputs.
        inputs: The data to run it on. Without any, seeded inputs are made up.
        backends: Names as `create_context` takes them. None is every backend that is available.
        runs: How many times each is timed. None is 100, or as many as fit in 3 seconds.
        context_options: For `create_context`. Without a `device`, each backend runs on every device that it has.
    """
    from tqdm import tqdm

    call = Call(None, "bench", "")
    if "backend" in context_options:
        call.fail("name the backends in backends=[...]")
    rounds = _RUNS if runs is None else call.check_integer("runs", runs, 1)
    names = None if backends is None else call.check_items("backends", backends)
    if names is not None and not names:
        call.fail("backends must name at least one")
    feeds = feeds_for(target, inputs)
    reference, runtime = record(target, feeds, bool(context_options.get("skip_padding"))), baseline_runtime_for(target)
    starts: dict[_Key, Callable[[], _Started]] = {}
    with contextlib.ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore", category=FallbackWarning))

        def start_backend(name: str, device: Any) -> _Started:
            context = stack.enter_context(create_context(backend=name, device=device, **context_options))
            return _start_backend(name, context, target, feeds, reference)

        for key in contenders(names, context_options.pop("device", None)):
            starts[key] = functools.partial(start_backend, *key)
        if runtime is not None:
            threads = context_options.get("threads")
            starts[runtime.name, "cpu"] = functools.partial(_start_baseline, runtime, target, feeds, threads, reference)
        rows: dict[_Key, _Row] = {}
        started: dict[_Key, _Started] = {}
        for key, start in tqdm(starts.items(), "building", leave=False, disable=None):
            try:
                started[key] = start()
            except (NotSupportedError, OperationError, OverflowError) as error:
                rows[key] = _Row(BenchResult(*key, failure=str(error)))
        with tqdm(desc="timing", total=rounds, leave=False, disable=None) as progress:
            timed = {key: found.run for key, found in started.items()}
            times = take_turns(timed, rounds, _SECONDS_EACH if runs is None else np.inf, _LEAST_RUNS, progress.update)
        peer = times.get((runtime.name, "cpu")) if runtime else None
        rows |= {key: _finished(found, times[key], peer, reference) for key, found in started.items()}
    setting = {
        **describe_feeds(feeds, made_up=inputs is None),
        **{name: context_options.get(name) for name in ("threads", "precision")},
        "cached": context_options.get("cache_dir") is not None,
    }
    baseline_row = rows.pop((runtime.name, "cpu")) if runtime else None
    return BenchReport([rows[key] for key in starts if key in rows], baseline_row, setting, files_of(target))


class _Started(NamedTuple):
    result: BenchResult
    run: Run
    tolerances: Tolerances


def _measure_start(name: str, build: Callable[[], Run]) -> tuple[BenchResult, Run]:
    from .memory import PeakMemory

    with PeakMemory() as memory:
        start = time.perf_counter()
        run = build()
        built = time.perf_counter()
        run()
        ran = time.perf_counter()
    return BenchResult(name, "cpu", built - start, ran - built, peak_memory=memory.added, fallback_share=0), run


def _start_baseline(
    runtime: BaselineRuntime, target: Target, feeds: dict[str, Array], threads: int | None, reference: Recording
) -> _Started:
    result, run = _measure_start(
        runtime.name, lambda: runtime.start(feeds, list(target.outputs), threads, optimized=True)
    )
    return _Started(result, run, reference.tolerances(runtime.precision))


def _start_backend(
    name: str, context: MLContext, target: Target, feeds: dict[str, Array], reference: Recording
) -> _Started:
    built: Target

    def build() -> Run:
        nonlocal built
        built, run = again_on(target, feeds, context)
        if isinstance(built, Model) and (reference.on_host or reference.padding):  # Only a run tells its shapes.
            built.warmup(feeds)
        elif isinstance(built, Model):
            built = built.build(inputs=feeds)
            return functools.partial(context.compute, built, feeds)
        return run

    result, run = _measure_start(name, build)
    backend, (own, fell_back) = context._candidates.first, built.placement._running()
    share = len(fell_back) / max(len(own) + len(fell_back), 1)
    result = replace(result, device=(own and own[0].device) or backend.device, fallback_share=share)
    return _Started(result, run, reference.tolerances(backend.precision, half=backend.in_float16))


def _finished(started: _Started, times: Sequence[float], peer: Sequence[float] | None, reference: Recording) -> _Row:
    median, p95 = map(float, np.percentile(times, [50, 95]))
    outputs = reference.hide(as_arrays(started.run()))
    differences = reference.differences(outputs, started.tolerances.with_steps)
    error = np.inf
    if not any(found.problem for found in differences.values()):
        error = relative_error(outputs, reference.outputs)
    # Runs of one round met the same load on the machine, so their ratio is steadier than that of the medians.
    speed = None if peer is None else float(np.median([theirs / ours for ours, theirs in zip(times, peer)]))
    result = replace(started.result, median=median, p95=p95, runs=len(times), error=error)
    return _Row(result, speed, not any(found.wrong for found in differences.values()))
