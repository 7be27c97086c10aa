"""The part of a page below its advice, as titles, sentences and tables that either template can lay out."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from ..bench.tables import Table, number, tables, title
from ..parity.report import CAUSES
from ..reports import milliseconds, shortened
from ..results import Bench, BenchResult, Case, Info, Inspect, OfModel, Optimize, Parity, ParitySuite, Profile, Result
from ..saved import SavedFile

_MOST_OPERATORS, _MOST_FAULTS, _MOST_DETAILS, _MOST_CHARACTERS = 15, 100, 12, 400


class Source(NamedTuple):
    name: str
    result: Result


class Marked(str):
    """A cell that a page may colour by its `mark`, or fill with a bar as long as its `share`."""

    mark: str
    share: float | None

    def __new__(cls, text: str, mark: str, share: float | None = None) -> "Marked":
        marked = super().__new__(cls, text)
        marked.mark, marked.share = mark, share
        return marked


class Part(NamedTuple):
    """What one result adds to a section."""

    title: str
    lines: Sequence[str]
    tables: Sequence[Table]


class Section(NamedTuple):
    title: str
    parts: Sequence[Part]


def sources(files: Sequence[SavedFile]) -> list[Source]:
    return [
        Source(file.name if part.worker is None else f"{file.name}, worker {part.worker}", part)
        for file in files
        for part in file.parts
    ]


def sections(files: Sequence[SavedFile], found: Sequence[Source]) -> Iterator[Section]:
    makers: dict[str, tuple[Any, Callable[[Any], Part]]] = {
        "Measurements": (Bench, _measurements),
        "Operators that fell back": (Bench | Parity, _off_device),
        "Operators that took the time": (Profile, _profile),
        "Parity": (Parity, _parity),
        "Conformance": (ParitySuite, _conformance),
        "What optimize tried": (Optimize, _trials),
        "What each backend would do": (Inspect, _outlooks),
        "Backends": (Info, _backends),
    }
    for heading, (kind, make) in makers.items():
        made = [(name, make(result)) for name, result in found if isinstance(result, kind)]
        parts = [part._replace(title=f"{name}: {part.title}") for name, part in made if part.lines or part.tables]
        if parts:
            yield Section(heading, parts)
    lost = [
        f"Worker {each.worker} of {file.name} gave no result: {_cut(each.reason)}"
        for file in files
        for each in file.lost
    ]
    yield Section("Machines and models", [Part("", lost, [t for t in (_machines(found), _models(found)) if t.rows])])


def _measurements(result: Bench) -> Part:
    places = {model.name: place for place, model in enumerate(result.models)}
    rows, several = sorted((*result.baselines, *result.results), key=lambda row: places[row.model]), len(places) > 1
    lines = [f"The row {title(row, several)} did not run: {_cut(row.failure)}" for row in rows if row.failure]
    lines += [f"The row {title(row, several)} is beyond the tolerance: {_cut(row.fault)}" for row in rows if row.fault]
    threads = f", with threads={result.threads}" if result.threads else ""
    return Part(f"{result.machine}{threads}", lines, list(tables(rows)))


def _off_device(result: Bench | Parity) -> Part:
    rows: list[tuple[str | None, ...]] = []
    for row in result.results:
        name = title(row, len(result.models) > 1) if isinstance(row, BenchResult) else f"{row.backend} ({row.device})"
        for group in row.off_device or ():
            labels = ", ".join(map(shortened, filter(None, group.labels[:_MOST_DETAILS])))
            rows.append((name, shortened(group.op), str(group.count), _cut(group.reason), labels or None))
    headers = "row", "operator", "count", "reason", "such as"
    return Part(str(result.machine), _left_out(rows), [Table("", headers, rows[:_MOST_FAULTS])] if rows else [])


def _profile(result: Profile) -> Part:
    kinds, longest = defaultdict[str, float](float), max((row.seconds for row in result.rows), default=0) or 1
    for row in result.rows:
        kinds[row.op] += row.seconds / result.run
    rows = [
        (
            shortened(row.op),
            shortened(row.label),
            milliseconds(row.seconds),
            Marked(f"{part:.1%}", "bar", row.seconds / longest),
        )
        for row in sorted(result.rows, key=lambda row: -row.seconds)[:_MOST_OPERATORS]
        for part in [row.seconds / result.run]
    ]
    shares = ", ".join(f"{shortened(op)} {part:.0%}" for op, part in Counter(kinds).most_common(5))
    line = f"A run takes {milliseconds(result.run)} ms on {result.backend} ({result.device}): {shares}."
    return Part(result.models[0].name, [line], [Table("", ("operator", "label", "ms", "share"), rows)])


def _parity(result: Parity) -> Part:
    rows = [
        (
            r.backend,
            r.device,
            _status(r.status),
            number(r.accuracy, ".2g"),
            number(r.largest_error, ".3g"),
            _cut(r.note) or None,
        )
        for r in result.results
    ]
    found, lines = [Table("", ("backend", "device", "result", "error", "largest error", "note"), rows)], []
    for row in result.results:
        if (fault := row.mismatch) and fault.op:
            operator = f"{_cut(fault.op)} [{_cut(fault.label)}]"
            lines.append(
                f"On {row.backend}, the first operator to diverge is {operator}. {CAUSES.get(fault.cause, '')}"
            )
        if fault:
            found.append(Table("", (f"Details on {row.backend}",), [[_cut(d)] for d in fault.details[:_MOST_DETAILS]]))
    agree = ", ".join(row.backend for row in result.results if row.status == "ok") or "none"
    name = f"{result.models[0].name}, {result.precision or 'exact'}"
    return Part(name, [*lines, f"These agree with the reference: {agree}."], found)


def _conformance(result: ParitySuite) -> Part:
    lines, faults, columns = [], [], {}
    for row in result.results:
        name = f"{row.backend}, {row.device}" if row.device else row.backend
        wrong = [
            (name, f"{c.op} in {c.data_type}", _status(c.status), _cut(c.detail)) for c in row.cases if c.status != "ok"
        ]
        count = f"{len(row.cases) - len(wrong)} of {len(row.cases)} cases agree with the reference."
        lines.append(f"On {name}: {_cut(row.failure) or count}")
        faults += wrong + [(name, n.name, _status(n.status), _cut(n.detail)) for n in row.networks if n.status != "ok"]
        if row.cases:
            columns[name] = by_operator = defaultdict[str, list[Case]](list)
            for case in row.cases:
                by_operator[case.op].append(case)
    matrix = [(op, *(_cell(column.get(op, [])) for column in columns.values())) for op in result.operators]
    found = [
        Table("What went wrong", ("backend", "case", "result", "detail"), faults[:_MOST_FAULTS]),
        Table("Each operator, with the number of types that were checked", ("operator", *columns), matrix),
    ]
    return Part(str(result.machine), lines + _left_out(faults), [table for table in found if table.rows and columns])


def _cell(cases: Sequence[Case]) -> str | None:
    faults = ", ".join(f"{case.status} {case.data_type}" for case in cases if case.status != "ok")
    return Marked(_cut(faults), "bad") if faults else Marked(f"ok ({len(cases)})", "good") if cases else None


def _trials(result: Optimize) -> Part:
    rows = [
        (t.backend, t.precision, number(t.speedup, ".2f"), number(t.error, ".3g"), _cut(t.outcome))
        for t in result.trials
    ]
    line = f"The best is {result.speedup:.2f} times as fast, on {result.backend}, with an error of {result.error:.3g}."
    return Part(str(result.machine), [line], [Table("", ("backend", "precision", "speed", "error", "outcome"), rows)])


def _outlooks(result: Inspect) -> Part:
    fates = "native", "decomposed", "fused", "folded", "fallback"
    rows = [
        (o.backend, o.device, *(number(o.counts.get(f), ".0f") for f in fates), _cut(o.note) or None)
        for o in result.backends
    ]
    common = ", ".join(
        f"{count} {shortened(op)}" for op, count in Counter(result.operators).most_common(_MOST_OPERATORS)
    )
    lines = [
        f"Its commonest operators: {common}.",
        *([f"It cannot run: {_cut(result.obstacle)}"] if result.obstacle else []),
    ]
    return Part(result.models[0].name, lines, [Table("", ("backend", "device", *fates, "note"), rows)] if rows else [])


def _backends(result: Info) -> Part:
    rows = [
        (found.name, _cut(", ".join(found.devices)) or None, _cut(found.reason) or None) for found in result.backends
    ]
    return Part(str(result.machine), [], [Table("", ("backend", "devices", "why not"), rows)])


def _machines(found: Sequence[Source]) -> Table:
    names = defaultdict[tuple[str, str, str], list[str]](list)
    for name, result in found:
        machine = result.machine
        versions = ", ".join(f"{package} {version}" for package, version in machine.packages.items())
        names[str(machine), machine.system, f"Python {machine.python}, {_cut(versions)}"].append(name)
    return Table(
        "", ("results", "machine", "system", "versions"), [("; ".join(own), *key) for key, own in names.items()]
    )


def _models(found: Sequence[Source]) -> Table:
    rows = {
        (
            model.name,
            number(model.bytes, ",.1f", 2**20),
            model.hash and model.hash[:16],
            _cut(", ".join(f"{name} {each.shape}" for name, each in model.inputs.items()))
            + " (made up)" * model.inputs_made_up,
        ): None
        for _, result in found
        if isinstance(result, OfModel)
        for model in result.models
    }
    return Table("", ("model", "MB", "hash", "inputs"), list(rows))


def _status(status: str) -> str:
    return Marked(status, {"ok": "good", "skipped": ""}.get(status, "bad"))


def _cut(text: str | None) -> str:
    return f"{text[:_MOST_CHARACTERS]}..." if text and len(text) > _MOST_CHARACTERS else text or ""


def _left_out(rows: Sequence[object]) -> list[str]:
    return [f"The first {_MOST_FAULTS} of {len(rows)} are shown."] if len(rows) > _MOST_FAULTS else []
