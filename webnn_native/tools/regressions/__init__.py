"""`compare`: what has become worse between two saved results."""

from ...errors import ValidationError
from ..results import Bench, Parity, ParitySuite, Result
from ..saved import SavedFile
from .answers import compare_parity, compare_suites
from .benchmarks import Limits, compare_benchmarks
from .findings import Findings, paired

__all__ = ["Findings", "Limits", "compare"]

_COMPARED = ("bench", "parity", "parity-suite")


def compare(old: SavedFile, new: SavedFile, limits: Limits) -> Findings:
    if old.kind != new.kind or old.kind not in _COMPARED:
        raise ValidationError(
            f"compare takes two results of one kind, of {', '.join(_COMPARED)}; "
            f"{old.name} is of {old.kind}, and {new.name} of {new.kind}"
        )
    findings = Findings()
    pairs, gone, added = paired(old.parts, new.parts, lambda p: p.worker, lambda p: str(p.machine), lambda _: None)
    for before, after in pairs:
        findings.where = "" if after.worker is None else f"worker {after.worker}: "
        _compare_machines(before, after, findings)
        if isinstance(before, Bench) and isinstance(after, Bench):
            compare_benchmarks(before, after, limits, findings)
        elif isinstance(before, Parity) and isinstance(after, Parity):
            compare_parity(before, after, findings)
        elif isinstance(before, ParitySuite) and isinstance(after, ParitySuite):
            compare_suites(before, after, findings)
    findings.where = ""
    for part in gone:
        findings.fail(f"worker {part.worker} ({part.machine})", "vanished", "it has no result now")
    for part in added:
        findings.note(f"Worker {part.worker} is new.")
    return findings


def _compare_machines(old: Result, new: Result, findings: Findings) -> None:
    if str(old.machine) != str(new.machine):
        findings.note(f"The results are from different machines: {old.machine}, and now {new.machine}.")
    before, after = ({"Python": side.machine.python, **side.machine.packages} for side in (old, new))
    changes = [
        f"{name} {before.get(name, 'none')} to {after.get(name, 'none')}"
        for name in {**before, **after}
        if before.get(name) != after.get(name)
    ]
    if changes:
        findings.note(f"Versions that changed: {', '.join(changes)}.")
