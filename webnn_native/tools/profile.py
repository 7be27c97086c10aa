"""Time by operator, on any backend.

The runtimes' own profilers name their own kernels, and LiteRT's Python interface has none. So each operator is timed
alone, in the form that the passes give it, and those times divide the time of a real run.
"""

import os
import warnings
from collections import Counter
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from numpy.typing import ArrayLike

from ..backends.base import Backend
from ..context import create_context
from ..errors import FallbackWarning
from ..ir.graph import Origin
from ..model import Model
from ..text import printable, table
from .operator_timer import OperatorTimer, median_seconds
from .recording import HOST, record
from .reports import Bar, milliseconds, plot_times, save_json, shortened
from .targets import Target, again_on, describe_feeds, feeds_for, files_of

_SECONDS_FOR_A_RUN = 1.0
_SHOWN, _DRAWN, _NAMED_HOST_OPERATORS = 40, 20, 3
_METHOD = (
    "each operator was timed alone after fusion, less the cost of a call, and all were scaled to add up to the median "
    "run. Fused operators count under the last of them"
)


@dataclass(frozen=True)
class ProfileRow:
    """The `seconds` of one run that go to the operator `op` with this `label`."""

    label: str
    op: str
    seconds: float


class ProfileReport:
    """What `profile` measured: `rows` has a record for each operator that runs, slowest first. It prints as a table."""

    def __init__(self, rows: Sequence[ProfileRow], setting: Mapping[str, Any], read: Collection[Path]) -> None:
        self.rows = tuple(sorted(rows, key=lambda row: -row.seconds))
        self._setting, self._read = dict(setting), read

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the rows as JSON, with a format version and a description of the machine."""
        save_json(path, "profile", self._setting | {"rows": [asdict(row) for row in self.rows]}, self._read)

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draw the slowest operators, in the format that the path's suffix names. It needs Matplotlib."""
        bars = [Bar(f"{shortened(row.label)} ({row.op})".strip(), row.seconds) for row in self.rows[:_DRAWN]]
        plot_times(path, bars, f"ms of a run on {self._setting['backend']}", self._read)

    def __repr__(self) -> str:
        setting, total = self._setting, self._setting["run"]
        by_op: dict[str, float] = {}
        for row in self.rows:
            by_op[row.op] = by_op.get(row.op, 0) + row.seconds
        shown = [(row.op, row.label, row.seconds) for row in self.rows[:_SHOWN]]
        if rest := self.rows[_SHOWN:]:
            shown.append(("", f"{len(rest)} more", sum(row.seconds for row in rest)))
        cells = [
            (op, shortened(label), milliseconds(seconds), f"{seconds / total:.1%}") for op, label, seconds in shown
        ]
        kinds = ", ".join(f"{op} {seconds / total:.0%}" for op, seconds in Counter(by_op).most_common(8))
        where = f"{setting['backend']} ({setting['device']})"
        lines = [
            f"A run takes {milliseconds(total)} ms on {where}: {kinds or 'all folded'}.",
            f"Method: {setting['method']}.",
        ]
        return "\n".join([table(("op", "label", "ms", "share"), cells), "", *map(printable, lines)])


def profile(target: Target, inputs: Mapping[str, ArrayLike] | None = None, **context_options: Any) -> ProfileReport:
    """Find how much of a run of a `Model` or an `MLGraph` each operator takes.

    Args:
        target: What to measure.
        inputs: The data to run it on. Without any, seeded inputs are made up.
        context_options: For `create_context`. Without any, those of the target's own context.
    """
    from tqdm import tqdm

    feeds = feeds_for(target, inputs)
    options = context_options or target._context._arguments
    with warnings.catch_warnings(action="ignore", category=FallbackWarning):
        with create_context(**options) as context:
            copy, run = again_on(target, feeds, context)
            if isinstance(copy, Model):
                copy.warmup(feeds)
            total = median_seconds(run, _SECONDS_FOR_A_RUN)
            backend = _busiest(context._candidates.chains, [site.backend for _, site in copy.placement._sites])
        reference = record(target, feeds)
    # The graphs of single operators are not worth keeping in the cache.
    alone: dict[str, Any] = {**options, "backend": backend.name, "device": backend.device, "cache_dir": None}
    with create_context(**alone) as context:
        timer, rows = OperatorTimer(context._candidates.chains[0]), []
        pieces = {id(p): total if reference.whole else timer.whole(p) * p.runs for p in reference.pieces}
        on_host = max(total - sum(pieces.values()), 0) if reference.on_host else 0
        scale = (total - on_host) / (sum(pieces.values()) or 1)
        for piece in reference.pieces:
            parts = tqdm(timer.parts(piece.graph), "timing", leave=False, disable=None)
            times = [(part.origin, timer.alone(part)) for part in parts]
            factor = scale * pieces[id(piece)] / (sum(seconds for _, seconds in times) or 1)
            rows += [(origin.label, origin.op.lstrip("_"), seconds * factor) for origin, seconds in times]
    method = _METHOD
    if reference.on_host:
        rows.append((_host_label(reference.on_host), HOST, on_host))
        method += ". The host steps share one row, which is what the compiled pieces leave of the run"
    setting = {"backend": backend.name, "device": backend.device, "run": total, "method": method}
    return ProfileReport(_merged(rows), describe_feeds(feeds, inputs is None) | setting, files_of(target))


def _busiest(chains: Sequence[Sequence[Backend]], used: Sequence[str | None]) -> Backend:
    """The one that was chosen, if several were candidates."""
    return max((chain[0] for chain in chains), key=lambda backend: used.count(backend.name))


def _host_label(origins: Sequence[Origin]) -> str:
    if len(origins) == 1:
        return origins[0].label
    kinds = [op for op, _ in Counter(origin.op for origin in origins).most_common(_NAMED_HOST_OPERATORS)]
    return f"{len(origins)} operators, such as {', '.join(kinds)}"


def _merged(rows: Sequence[tuple[str, str, float]]) -> list[ProfileRow]:
    """One node of a file may have become several operators. Together they are named for the slowest."""
    groups: dict[Hashable, list[tuple[str, str, float]]] = {}
    for index, row in enumerate(rows):
        groups.setdefault(row[0] or index, []).append(row)
    return [
        ProfileRow(*max(group, key=lambda row: row[2])[:2], sum(row[2] for row in group)) for group in groups.values()
    ]
