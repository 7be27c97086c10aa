"""Two results of `bench`."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..bench.tables import number, share, title
from ..reports import milliseconds
from ..results import Bench, BenchResult
from . import slowdown
from .findings import OF_A_MEAN, OF_AN_ELEMENT, Findings, change, compare_inputs, paired

_MEMORY_NOISE = 16 << 20
_LOST_THREADS = 1.5  # Threads' times differ by less than this between runs on a quiet machine.


class Limits(NamedTuple):
    """As shares of the old figure."""

    slowdown: float
    memory: float


def compare_benchmarks(old: Bench, new: Bench, limits: Limits, findings: Findings) -> None:
    is_alike = str(old.machine) == str(new.machine)
    if not is_alike:
        findings.note("Time and memory are shown, but cannot be judged between machines.")
    for setting in ("threads", "skip_padding", "suite"):
        if (before := getattr(old, setting)) != (after := getattr(new, setting)):
            findings.note(f"The setting {setting} was {before}, and is now {after}.")
    pairs, gone, added = paired(old.models, new.models, lambda m: m.name, lambda m: m.hash, lambda _: None)
    for model in gone:
        findings.fail(model.name, "vanished", "the model has no result now")
    for model in added:
        findings.note(f"{model.name} is new.")
    old_rows, new_rows = _by_model(old), _by_model(new)
    for was, model in pairs:
        has_shapes, has_values = compare_inputs(was, model, findings)
        rows = _Rows(old, new, limits, findings, is_alike and has_shapes, has_values)
        rows.compare(old_rows[was.name], new_rows[model.name])


def _by_model(result: Bench) -> Mapping[str, list[BenchResult]]:
    rows = defaultdict[str, list[BenchResult]](list)
    for row in result.results:
        rows[row.model].append(row)
    return rows


class _Rows(NamedTuple):
    old: Bench
    new: Bench
    limits: Limits
    findings: Findings
    judges_time: bool
    judges_error: bool

    def compare(self, old: Sequence[BenchResult], new: Sequence[BenchResult]) -> None:
        findings, several = self.findings, len(self.new.models) > 1
        ran = [row for row in old if row.failure is None]
        pairs, gone, added = paired(ran, new, lambda r: (r.backend, r.device, r.precision))
        # One precision is compared with the other, as one model is. A backend that failed may not know its device.
        is_single = len({r.precision for r in old}) == len({r.precision for r in new}) == 1
        more, gone, added = paired(gone, added, *[lambda r: (r.backend, r.device)] * is_single)
        for row in gone:
            if row.backend != "reference":  # It used to be timed unasked.
                failed = (r.failure for r in added if r.backend == row.backend and r.failure)
                findings.fail(title(row, several), "the backend vanished", next(failed, "it has no row now"))
        for row in added:
            if row.fault:
                findings.fail(title(row, several), "lost accuracy", f"it is new, and beyond its tolerance: {row.fault}")
            elif row.failure is None:
                findings.note(f"{title(row, several)} is new.")
        for before, after in (*pairs, *more):
            if before.precision != after.precision:
                findings.note(f"The precision was {before.precision}, and is now {after.precision}.")
            if after.failure is not None:
                findings.fail(title(after, several), "the backend vanished", after.failure)
            else:
                self._compare(title(after, several), before, after)

    def _compare(self, name: str, old: BenchResult, new: BenchResult) -> None:
        ratio = self._check_time(name, old, new) if self.judges_time else None
        # Format version 1 measured memory in a process that had already freed some.
        if self.judges_time and self.old.format_version == self.new.format_version:
            self._check_memory(name, old, new)
        self._check_accuracy(name, old, new)
        if old.tokens_per_second and not new.tokens_per_second:
            self.findings.fail(name, "generation vanished", "a Decoder no longer runs it")
        if old.off_device is not None and new.off_device is not None:
            self.findings.check_placement(name, old.off_device, new.off_device)
        if (old.off_device is None or not new.off_device) and (new.fallback_share or 0) > (old.fallback_share or 0):
            shares = f"{old.fallback_share or 0:.1%} of the operators fell back, and now {new.fallback_share:.1%}"
            self.findings.fail(name, "an operator left its device", shares)
        errors = (old.error, new.error) if None in (old.accuracy, new.accuracy) else (old.accuracy, new.accuracy)
        cells = {
            "median, ms": change(milliseconds(old.median), milliseconds(new.median)),
            "time, corrected": None if ratio is None else f"{ratio - 1:+.0%}",
            "memory, MB": change(*(number(row.peak_memory, ".0f", 2**20) for row in (old, new))),
            "on device": change(share(old.on_device), share(new.on_device)),
            "error": change(*(number(error, ".2g") for error in errors)),
        }
        self.findings.show(name, cells)

    def _check_time(self, name: str, old: BenchResult, new: BenchResult) -> float | None:
        """Returns how many times as long a run takes."""
        has_threads = self.old.threads == self.new.threads
        before, after = old.costs or {}, new.costs or {}
        if "run" not in before or "run" not in after:
            self.findings.note("A result of format version 1 has no yardstick, so plain medians are compared.")
            if new.was_busy:
                self.findings.note("The machine was busy for the new result, so its times are not judged.")
            return (
                self._judge(name, "a run", slowdown.of_medians(old, new)) if has_threads and not new.was_busy else None
            )
        has_same_numpy = self.old.machine.packages.get("numpy") == self.new.machine.packages.get("numpy")
        count, ratios = len(self.findings.regressions), {}
        for work in (work for work in before if work in after):
            if before[work].clock != after[work].clock and new.was_busy:
                self.findings.note(f"{name} now waits for something, and the machine was busy. Measure it again.")
            elif work == "run" or old.prompt_tokens == new.prompt_tokens:
                found = slowdown.of_costs(before[work], after[work], has_same_numpy)
                ratios[work] = self._judge(name, "the first token" if work == "first token" else f"a {work}", found)
        machine = slowdown.machine_change(before["run"], after["run"])
        threads = has_threads and count == len(self.findings.regressions) and slowdown.of_threads(old, new, machine)
        if threads and threads.least > max(_LOST_THREADS, 1 + self.limits.slowdown):
            return self._judge(name, "a run on all its threads", threads)
        return ratios.get("run")

    def _judge(self, name: str, work: str, found: slowdown.Slowdown) -> float:
        how = f"{work} takes {found.ratio - 1:.0%} longer, and the limit is {self.limits.slowdown:.0%}"
        if found.ratio > 1 + self.limits.slowdown and found.least > 1:
            self.findings.fail(name, "slower", how)
        elif found.ratio > 1 + self.limits.slowdown:
            self.findings.note(f"{name}: {how}, but its times vary by more than that. Measure it again.")
        return found.ratio

    def _check_memory(self, name: str, old: BenchResult, new: BenchResult) -> None:
        if old.peak_memory is None or new.peak_memory is None:
            return
        if new.peak_memory - old.peak_memory > max(self.limits.memory * old.peak_memory, _MEMORY_NOISE):
            self.findings.fail(name, "more memory", f"{old.peak_memory >> 20} MB, and now {new.peak_memory >> 20} MB")

    def _check_accuracy(self, name: str, old: BenchResult, new: BenchResult) -> None:
        if new.within_tolerance is False and old.within_tolerance is not False:
            self.findings.fail(name, "lost accuracy", f"it is beyond its tolerance now: {new.fault or 'see parity'}")
        elif self.judges_error and not self.findings.check_error(name, old.accuracy, new.accuracy, OF_A_MEAN):
            self.findings.check_error(name, old.error, new.error, OF_AN_ELEMENT)
