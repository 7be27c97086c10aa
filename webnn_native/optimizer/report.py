"""What `optimize` tried, and what it found."""

import math
import os
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

from ..text import printable, table
from ..tools.reports import save_figure, save_json

_MAX_LISTED = 20
_NOTABLE_PADDING = 0.1


class Trial(NamedTuple):
    backend: str
    precision: str
    lowered: int  # How many operators had that precision.
    speedup: float | None
    error: float | None  # None if it was too slow to be worth measuring.
    outcome: str


class Kept(NamedTuple):
    """An operator that could have had the winning precision, and did not get it."""

    label: str
    op: str
    precision: str
    error: float | None  # What lowering it alone causes, if that was measured.


@dataclass(frozen=True, repr=False)
class Optimization:
    """The `error` to expect on unseen inputs, the `speedup` over the exact model, and the `backend` that won."""

    error: float
    speedup: float
    backend: str
    _max_error: float
    _examples: int
    _precisions: Mapping[str, str]  # Of the operators that were lowered, by label.
    _kept: tuple[Kept, ...]
    _trials: tuple[Trial, ...]
    _seconds: float
    _ran_out_of_time: bool
    _read: Collection[Path]
    # A report that was pickled by release 0.2 lacks these.
    speedup_interval: tuple[float, float] = (0.0, math.inf)
    _held_out: int = 0
    _figures: Mapping[str, Mapping[str, float]] | None = None
    _padding: float = 0.0  # The share of the examples' positions, if it was not skipped.

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it all as JSON."""
        save_json(path, "optimize", self._content(), self._read)

    def _content(self) -> dict[str, Any]:
        content = {name.lstrip("_"): value for name, value in vars(self).items() if name != "_read"}
        return content | {"kept": [k._asdict() for k in self._kept], "trials": [t._asdict() for t in self._trials]}

    def _as_record(self) -> dict[str, Any]:
        """A model is passed on, and a runtime's message may name a user's folders."""
        trials = tuple(trial._replace(outcome=trial.outcome.partition(":")[0]) for trial in self._trials)
        return replace(self, _trials=trials)._content()

    @classmethod
    def _from_record(cls, record: Any, read: Collection[Path]) -> Self | None:
        """None if it is damaged, since the model is right without it."""
        try:
            given = {field.name: record[field.name.lstrip("_")] for field in fields(cls) if field.name != "_read"}
            given["_kept"] = tuple(Kept(**kept) for kept in given["_kept"])
            given["_trials"] = tuple(Trial(**trial) for trial in given["_trials"])
            given["speedup_interval"] = tuple(given["speedup_interval"])
            report = cls(**given, _read=read)
            repr(report)  # Which reads every part of it.
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
            return None
        return report

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draw speed against error for each trial, in the format that the path's suffix names. It needs Matplotlib."""
        from matplotlib.figure import Figure

        figure = Figure(figsize=(7, 4), layout="constrained")
        axes = figure.subplots()
        series: dict[str, list[tuple[float, float]]] = {}
        for trial in self._trials:
            if trial.speedup is not None and trial.error is not None and math.isfinite(trial.error):
                series.setdefault(f"{trial.backend}, {trial.precision}", []).append((trial.error, trial.speedup))
        for name, points in series.items():
            axes.scatter(*zip(*points), label=printable(name).replace("$", r"\$"))
        axes.scatter(self.error, self.speedup, s=200, facecolors="none", edgecolors="black", label="chosen")
        if math.isfinite(self._max_error):
            axes.axvline(self._max_error, color="gray", linestyle="--", label="max_error")
        axes.set(xlabel="error on unseen examples", ylabel="speed over the exact model", ylim=(0, None))
        figure.legend(loc="outside right upper", frameon=False)
        save_figure(path, figure, self._read)

    def __repr__(self) -> str:
        counts = ", ".join(f"{count} in {name}" for name, count in Counter(self._precisions.values()).items())
        low, high = self.speedup_interval
        interval = f" ({low:.2f} to {high:.2f})" if 0 < low < high else ""
        judges = (
            f"{self._held_out} unseen of " * bool(self._held_out)
            + f"{self._examples} example"
            + "s" * (self._examples > 1)
        )
        summary = (
            f"{self.speedup:.2f} times as fast{interval} on {printable(self.backend)}, "
            f"with an error of {self.error:.3g} on {judges} (max_error is {self._max_error:g}).\n"
            + (f"Operators lowered: {counts}." if counts else "The model is exact.")
            + f" The search took {self._seconds:.0f} s{', and ran out of time' * self._ran_out_of_time}."
        )
        trials = (t._replace(speedup=_cell(t.speedup, ".2f"), error=_cell(t.error, ".3g")) for t in self._trials)
        for name, figures in list((self._figures or {}).items())[:_MAX_LISTED]:
            summary += f"\n{printable(name)}: {', '.join(_in_words(figures))}."
        if _NOTABLE_PADDING < self._padding < 1:
            summary += (
                f"\n{self._padding:.0%} of the examples' positions are padding. With skip_padding=True on the context, "
                f"it would be up to {1 / (1 - self._padding):.1f} times as fast again."
            )
        parts = [summary, table(("backend", "precision", "operators", "speed", "error", "outcome"), trials)]
        if self._kept:
            rows = ((*kept[:3], _cell(kept.error, ".3g")) for kept in self._kept[:_MAX_LISTED])
            parts.append(table(("kept its precision", "op", "precision", "error if lowered alone"), rows))
        if len(self._kept) > _MAX_LISTED:
            parts[-1] += f"\nand {len(self._kept) - _MAX_LISTED} more, which `save` lists"
        return "\n\n".join(parts)


def _in_words(figures: Mapping[str, float]) -> Iterator[str]:
    if "top1" in figures:
        yield f"the same top class in {1 - figures['top1']:.0%} of rows, and a KL divergence of {figures['kl']:.2g}"
    elif "channel" in figures:
        yield f"an error of {figures['channel']:.2g} of each channel's spread"
    if "cosine" in figures:
        yield f"a cosine of {1 - figures['cosine']:.5f}"
    if "differing" in figures:
        yield f"{figures['differing']:.1%} of the values differ"


def _cell(value: float | None, form: str) -> Any:
    return None if value is None else format(value, form)
