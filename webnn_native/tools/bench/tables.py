"""The cells of a benchmark's tables, which the terminal and the pages share."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from ..reports import milliseconds
from ..results import BenchResult


class Table(NamedTuple):
    title: str
    headers: Sequence[str]
    rows: Sequence[Sequence[str | None]]


def number(value: float | None, form: str, unit: float = 1) -> str | None:
    return None if value is None else format(value / unit, form)


def share(value: float | None) -> str | None:
    """Only all is 100%."""
    return None if value is None else f"{value if value == 1 else min(value, 0.99):.0%}"


def in_words(figures: Mapping[str, Mapping[str, float]]) -> str | None:
    """The worst of the outputs, by each measure that users know."""
    found = {
        kind: [own[kind] for own in figures.values() if kind in own] for kind in ("top1", "kl", "cosine", "differing")
    }
    worst = {kind: max(values) for kind, values in found.items() if values}
    words = [f"same top class {1 - worst['top1']:.0%}, KL {worst.get('kl', 0):.2g}"] if "top1" in worst else []
    words += [f"cosine {1 - worst['cosine']:.5f}"] if "cosine" in worst else []
    return ", ".join(words + ([f"{worst['differing']:.1%} differ"] if "differing" in worst else [])) or None


def _interval(r: BenchResult) -> str | None:
    return r.median_interval and " to ".join(str(milliseconds(bound)) for bound in r.median_interval)


_Columns = Mapping[str, Callable[[BenchResult], str | None]]
_TABLES: Mapping[str, _Columns] = {
    "Speed": {
        "median, ms": lambda r: milliseconds(r.median),
        "interval": _interval,
        "p90": lambda r: milliseconds(r.p90),
        "p95": lambda r: milliseconds(r.p95),
        "p99": lambda r: milliseconds(r.p99),
        "throughput": lambda r: None if r.throughput is None else f"{r.throughput:,.1f}/s at batch {r.batch}",
        "speed": lambda r: None if r.speed is None else f"{r.speed:.2f}x",
    },
    "Generation": {
        "prompt": lambda r: None if r.prompt_tokens is None else f"{r.prompt_tokens} tokens",
        "time to first token, ms": lambda r: milliseconds(r.first_token),
        "tokens/s": lambda r: number(r.tokens_per_second, ".1f"),
    },
    "Start, memory and accuracy": {
        "cold start, ms": lambda r: number(r.cold_start, ".0f", 1e-3),
        "warm start, ms": lambda r: number(r.warm_start, ".0f", 1e-3),
        "memory, MB": lambda r: number(r.peak_memory, ".0f", 2**20),
        "on device": lambda r: share(r.on_device),
        "error": lambda r: number(r.accuracy, ".2g"),
        "accuracy": lambda r: in_words(r.figures or {}),
        "largest error": lambda r: number(r.error, ".1e"),
    },
}


def tables(rows: Sequence[BenchResult]) -> Iterator[Table]:
    """Those that have something to show, each with the columns that have."""
    names: _Columns = {
        **({"model": lambda r: r.model} if len({r.model for r in rows}) > 1 else {}),
        "backend": lambda r: r.backend,
        "device": lambda r: r.device,
        **({"precision": lambda r: r.precision} if {r.precision for r in rows} != {"exact"} else {}),
    }
    for title, columns in _TABLES.items():
        if filled := {header: cell for header, cell in columns.items() if any(map(cell, rows))}:
            shown = [row for row in rows if any(cell(row) for cell in filled.values())]
            yield Table(title, [*names, *filled], [[cell(r) for cell in {**names, **filled}.values()] for r in shown])


def title(row: BenchResult, with_model: bool) -> str:
    model = f"{row.model} on " if with_model else ""
    device = [row.device] if row.device not in ("cpu", None) else []
    rest = ", ".join([*device, *([row.precision] if row.precision != "exact" else [])])
    return f"{model}{row.backend}{f' ({rest})' if rest else ''}"
