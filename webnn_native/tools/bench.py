"""Measures one model or graph on several backends."""

import contextlib
import functools
import os
import time
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ..backends.registry import available_backends
from ..compile.measuring import relative_error, take_turns
from ..context import MLContext, create_context
from ..errors import FallbackWarning, NotSupportedError, OperationError
from ..files import protect_inputs, staged
from ..ir.data_types import Array
from ..ops.call import Call
from ..text import printable, table
from .reports import save_json
from .targets import Target, feeds_for, files_of, graph_on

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


class BenchReport:
    """What `bench` measured: `results` has a record for each backend and device. It prints as a table."""

    def __init__(self, results: Sequence[BenchResult], setting: Mapping[str, Any], read: Collection[Path] = ()) -> None:
        self._read = read
        self.results = tuple(results)
        self._setting = dict(setting)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the results as JSON, with a format version and a description of the machine."""
        save_json(path, "bench", {**self._setting, "results": [asdict(result) for result in self.results]}, self._read)

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draw the medians and 95th percentiles, in the format that the path's suffix names. It needs Matplotlib."""
        from matplotlib.figure import Figure

        timed = [(f"{r.backend}, {r.device}", r.median, r.p95) for r in self.results if r.median and r.p95]
        medians = [1000 * median for _, median, _ in timed]
        tails = [1000 * (p95 - median) for _, median, p95 in timed]
        figure = Figure(figsize=(7, 1.3 + 0.45 * len(timed)), layout="constrained")
        axes = figure.subplots()
        bars = axes.barh(range(len(timed)), medians, xerr=[[0] * len(tails), tails], capsize=3)
        axes.bar_label(bars, [f"{median:.4g}" for median in medians], padding=4)
        axes.set_yticks(range(len(timed)), [printable(name) for name, _, _ in timed], parse_math=False)
        axes.set(xlabel="ms a run: median, and a line to the 95th percentile", xmargin=0.15)
        axes.invert_yaxis()
        picture = Path(path)
        if picture.suffix.lower()[1:] not in (formats := figure.canvas.get_supported_filetypes()):
            raise TypeError(f"plot: the path must end in one of {', '.join(formats)}; got {picture.name!r}")
        protect_inputs([picture], self._read)
        with staged(picture) as target:
            figure.savefig(target, dpi=150)

    def __repr__(self) -> str:
        def cell(value: float | None, unit: float, form: str) -> str | None:
            return None if value is None else format(value * unit, form)

        headers = (
            "backend",
            "device",
            "build, ms",
            "first, ms",
            "median, ms",
            "p95, ms",
            "peak, MB",
            "fell back",
            "error",
        )
        rows = [
            (
                *(r.backend, r.device, cell(r.build, 1e3, ".0f")),
                *(
                    cell(seconds, 1e3, ".3f" if seconds and seconds < 0.01 else ".1f")
                    for seconds in (r.first_run, r.median, r.p95)
                ),
                *(cell(r.peak_memory, 2**-20, ".0f"), cell(r.fallback_share, 1, ".0%"), cell(r.error, 1, ".1e")),
            )
            for r in self.results
        ]
        failures = [printable(f"{r.backend} did not run: {r.failure}") for r in self.results if r.failure]
        return "\n".join([table(headers, rows), *failures])


def bench(
    target: Target,
    inputs: Mapping[str, ArrayLike] | None = None,
    *,
    backends: Sequence[str] | None = None,
    runs: int | None = None,
    **context_options: Any,
) -> BenchReport:
    """Build a `Model` or an `MLGraph` on each backend and device, and time their runs in turns.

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
    contenders = _contenders(names, context_options.pop("device", None))
    results: dict[tuple[str, str | None], BenchResult] = {}
    timed: dict[tuple[str, str | None], Callable[[], dict[str, Array]]] = {}
    with contextlib.ExitStack() as stack:
        for backend, device in tqdm(contenders, "building", leave=False, disable=None):
            try:
                context = stack.enter_context(create_context(backend=backend, device=device, **context_options))
                results[backend, device], timed[backend, device] = _start(backend, context, target, feeds)
            except (NotSupportedError, OperationError, OverflowError) as error:
                results[backend, device] = BenchResult(backend, device, failure=str(error))
        exact = stack.enter_context(create_context(backend="reference"))
        expected = exact.compute(graph_on(target, feeds, exact), feeds)
        with tqdm(desc="timing", total=rounds, leave=False, disable=None) as progress:
            times = take_turns(timed, rounds, _SECONDS_EACH if runs is None else np.inf, _LEAST_RUNS, progress.update)
        for key, run in timed.items():
            median, p95 = map(float, np.percentile(times[key], [50, 95]))
            error_found = relative_error(run(), expected)
            results[key] = replace(results[key], median=median, p95=p95, runs=len(times[key]), error=error_found)
    setting = {
        "inputs": {name: {"shape": array.shape, "data_type": array.dtype.name} for name, array in feeds.items()},
        "inputs_made_up": inputs is None,
        **{name: context_options.get(name) for name in ("threads", "precision")},
        "cached": context_options.get("cache_dir") is not None,
    }
    return BenchReport(list(results.values()), setting, files_of(target))


def _contenders(names: Sequence[str] | None, device: str | None) -> list[tuple[str, Any]]:
    if names is not None and device is not None:
        return [(name, device) for name in dict.fromkeys(names)]
    devices = {info.name: info.devices for info in available_backends()}
    if names is None:
        found = [(name, each) for name in devices for each in devices[name] if device in (None, each)]
        return found or [("auto", device)]
    return [(name, each) for name in dict.fromkeys(names) for each in devices.get(name) or (None,)]


def _start(
    name: str, context: MLContext, target: Target, feeds: dict[str, Array]
) -> tuple[BenchResult, Callable[[], dict[str, Array]]]:
    from .memory import PeakMemory

    with PeakMemory() as memory, warnings.catch_warnings(action="ignore", category=FallbackWarning):
        start = time.perf_counter()
        run = functools.partial(context.compute, graph := graph_on(target, feeds, context), feeds)
        built = time.perf_counter()
        run()
        ran = time.perf_counter()
    own, fell_back = graph.placement._running()
    device = (own and own[0].device) or context._candidates.first.device
    share = len(fell_back) / max(len(own) + len(fell_back), 1)
    return BenchResult(name, device, built - start, ran - built, peak_memory=memory.added, fallback_share=share), run
