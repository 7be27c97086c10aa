"""What to ship, on which machine: the fastest row that is right, and within the error that the user allows."""

from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from ..bench.tables import Table, number, share, title
from ..reports import milliseconds
from ..results import Bench, BenchResult, ModelRecord, Parity
from .sections import Source

_MOST_RANKED = 30


class Entry(NamedTuple):
    row: BenchResult
    name: str
    pace: float  # Runs or tokens a second.
    error: float
    obstacle: str | None  # Why it is not to be shipped.

    @property
    def time(self) -> str:
        row = self.row
        return f"{row.tokens_per_second:.1f} tokens/s" if row.tokens_per_second else f"{milliseconds(row.median)} ms"

    @property
    def facts(self) -> list[tuple[str, str]]:
        row = self.row
        facts = {
            "generation" if row.tokens_per_second else "median run": self.time,
            "to the first token": row.first_token and f"{milliseconds(row.first_token)} ms",
            "the speed of the stock runtime": None if row.tokens_per_second else row.speed and f"{row.speed:.2f}x",
            "error": f"{self.error:.2g}",
            "memory": None if row.peak_memory is None else f"{number(row.peak_memory, '.0f', 2**20)} MB",
            "on the device": share(row.on_device),
        }
        return [(value, label) for label, value in facts.items() if value]


class Ranking(NamedTuple):
    """The forms of one model in one result, the fastest first."""

    source: Source
    entries: list[Entry]
    pick: Entry | None
    made_up: bool


class Advice(NamedTuple):
    """For one original on one shape of inputs. The best machine's ranking is the first."""

    original: str
    rankings: list[Ranking]

    @property
    def machines(self) -> Table:
        rows = [(found.source.name, str(found.source.result.machine), *_cells(found.pick)) for found in self.rankings]
        return Table("On each machine", ("result", "machine", "ship", "speed", "error"), rows)

    @property
    def caveats(self) -> list[str]:
        return list(_caveats(self.rankings[0]))


def advise(sources: Sequence[Source], max_error: float) -> list[Advice]:
    faulted = {
        (str(result.machine), _identity(result.models[0]), row.backend, row.device, result.precision or "exact")
        for _, result in sources
        if isinstance(result, Parity)
        for row in result.results
        if row.status == "mismatch"
    }
    found: dict[Hashable, Advice] = {}
    for source in sources:
        if not isinstance(result := source.result, Bench):
            continue
        models = {model.name: model for model in result.models}
        families: dict[str, list[Entry]] = {model.original: [] for model in result.models}
        for row in (row for row in (*result.results, *result.baselines) if row.median and not row.failure):
            model = models[row.model]
            is_faulted = (str(result.machine), _identity(model), row.backend, row.device, row.precision) in faulted
            families[model.original].append(_entry(row, is_faulted, max_error))
        for name, entries in families.items():
            original = models.get(name) or ModelRecord(name=name, original=name)
            key = _identity(original), str(sorted(str(each.shape) for each in original.inputs.values()))
            found.setdefault(key, Advice(name, [])).rankings.append(_ranked(source, entries, original.inputs_made_up))
    for advice in found.values():
        advice.rankings.sort(key=_order)
    return list(found.values())


def _identity(model: ModelRecord) -> str:
    return model.hash or model.name


def _order(ranking: Ranking) -> tuple[bool, float]:
    return (True, 0) if ranking.pick is None else (not ranking.pick.row.tokens_per_second, -ranking.pick.pace)


def _entry(row: BenchResult, is_faulted: bool, max_error: float) -> Entry:
    assert row.median is not None
    error = next((error for error in (row.accuracy, row.error) if error is not None), float("nan"))
    obstacles = {
        "it is beyond the tolerance of its precision": row.within_tolerance is False,
        "parity found a mismatch": is_faulted,
        f"its error is above {max_error:g}": not error <= max_error,
    }
    obstacle = next((text for text, applies in obstacles.items() if applies), None)
    return Entry(row, title(row, with_model=True), row.tokens_per_second or 1 / row.median, error, obstacle)


def _ranked(source: Source, entries: list[Entry], made_up: bool) -> Ranking:
    generating = [entry for entry in entries if entry.row.tokens_per_second]  # The baseline runtime has no decoder.
    ranked = sorted(generating or entries, key=lambda entry: -entry.pace)
    pick = next((entry for entry in ranked if entry.obstacle is None), None)
    shown = [entry for place, entry in enumerate(ranked) if place < _MOST_RANKED or entry is pick]
    return Ranking(source, shown, pick, made_up)


def _cells(pick: Entry | None) -> tuple[str | None, ...]:
    return ("nothing", None, None) if pick is None else (pick.name, pick.time, f"{pick.error:.2g}")


def _caveats(ranking: Ranking) -> Iterator[str]:
    entries, pick = ranking.entries, ranking.pick
    if not entries:
        yield "No backend ran it."
    elif (first := entries[0]) is not pick:
        yield f"The fastest is {first.name}, at {first.time}, but {first.obstacle}."
    if pick is None:
        return
    second = next((entry for entry in entries if entry.obstacle is None and entry is not pick), None)
    own, other = pick.row.median_interval, second and second.row.median_interval
    if second and own and other and other[0] <= own[1] and not pick.row.tokens_per_second:
        yield f"The lead over {second.name} is within the noise."
    if pick.row.random_outputs:
        yield "Some of its outputs are random, and their accuracy could not be measured."
    if pick.row.was_busy:
        yield "Other programs kept the machine busy while it was timed."
    if ranking.made_up:
        yield "The inputs were made up. Check the error on real ones before you ship."
