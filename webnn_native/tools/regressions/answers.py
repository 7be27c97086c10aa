"""Two results of `parity`, of a model or of the built-in suite."""

from ..bench.tables import number
from ..results import Parity, ParityRow, ParitySuite, SuiteRow
from .findings import OF_A_MEAN, OF_AN_ELEMENT, Findings, change, compare_inputs, paired


def compare_parity(old: Parity, new: Parity, findings: Findings) -> None:
    _note_precisions(old, new, findings)
    _, has_values = compare_inputs(old.models[0], new.models[0], findings)
    pairs, gone, added = paired(old.results, new.results, _title, lambda row: row.backend)
    for row in gone:
        if row.status == "ok" and not row.backend.startswith("stock "):  # A model of another format has another.
            findings.fail(_title(row), "the backend vanished", "it has no row now")
    for row in added:
        if row.mismatch and row.mismatch.cause != "unavailable":
            findings.fail(_title(row), "a new mismatch", _why(row))
    for before, after in pairs:
        name, is_absent = (
            _title(after),
            after.status == "skipped" or (after.mismatch and after.mismatch.cause == "unavailable"),
        )
        if is_absent and before.status == "ok":
            findings.fail(name, "the backend vanished", _why(after))
        elif not is_absent and after.status != "ok" and before.status in ("ok", "skipped"):
            findings.fail(name, "a new mismatch", _why(after))
        elif after.status in ("mismatch", "failed"):
            findings.note(f"{name} failed before too: {_why(after)}")
        elif has_values and before.accuracy is not None and after.accuracy is not None:
            findings.check_error(name, before.accuracy, after.accuracy, OF_A_MEAN)
        elif has_values:
            findings.check_error(name, before.largest_error, after.largest_error, OF_AN_ELEMENT)
        if before.device and after.device and before.device != after.device and before.status == "ok":
            findings.fail(name, "it left its device", f"it ran on the {before.device}")
        elif before.off_device is not None and after.off_device is not None:
            findings.check_placement(name, before.off_device, after.off_device)
        errors = (number(row.largest_error, ".3g") for row in (before, after))
        findings.show(name, {"result": change(before.status, after.status), "largest error": change(*errors)})


def compare_suites(old: ParitySuite, new: ParitySuite, findings: Findings) -> None:
    _note_precisions(old, new, findings)
    if left := set(old.operators) - set(new.operators):
        findings.note(f"{len(left)} operators were not run this time, and are not compared.")
    pairs, gone, _ = paired([row for row in old.results if row.cases], new.results, _title)
    for row in gone:
        findings.fail(_title(row), "the backend vanished", "it has no result now")
    for before, after in pairs:
        if not after.cases:
            findings.fail(_title(after), "the backend vanished", after.failure or "it ran no case")
            continue
        was, now = _cases(before, left), _cases(after, left)
        for case in (case for case in {**was, **now} if was.get(case, ("ok",))[0] == "ok"):
            status, detail = now.get(case, ("no longer supported", "the backend does not claim it"))
            if status != "ok" and (case in now or after.networks or not case.startswith("the network")):
                findings.fail(f"{_title(after)}, {case}", status, detail or "it agreed with the reference")
        counts = (f"{sum(status == 'ok' for status, _ in side.values())} of {len(side)}" for side in (was, now))
        findings.show(_title(after), {"cases that agree": change(*counts)})


def _cases(row: SuiteRow, left_out: set[str]) -> dict[str, tuple[str, str | None]]:
    cases = {f"{c.op} in {c.data_type}": (c.status, c.detail) for c in row.cases if c.op not in left_out}
    return cases | {f"the network {n.name}": (n.status, n.detail) for n in row.networks}


def _note_precisions(old: Parity | ParitySuite, new: Parity | ParitySuite, findings: Findings) -> None:
    if (before := old.precision or "exact") != (after := new.precision or "exact"):
        findings.note(f"The precision was {before}, and is now {after}.")


def _title(row: ParityRow | SuiteRow) -> str:
    return row.backend if row.device in ("cpu", None) else f"{row.backend} ({row.device})"


def _why(row: ParityRow) -> str:
    if row.mismatch is None:
        return row.note
    where = f"the first operator to go wrong is {row.mismatch.op} [{row.mismatch.label}]; " if row.mismatch.op else ""
    return where + "".join(row.mismatch.details[-1:])
