"""The suite that ships in the package: every operator and type that each backend claims, beside the reference."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ...backends.registry import available_backends
from ...ops import OPERATORS
from ...text import printable, table
from ..reports import save_json
from .cases import claimed_types
from .worker import Worker


class CaseResult(NamedTuple):
    op: str
    data_type: str
    status: str  # "ok", "wrong" or "crashed".
    detail: str | None


class BackendResult(NamedTuple):
    backend: str
    device: str | None
    cases: list[CaseResult]
    failure: str | None = None  # Why it ran no case.

    @property
    def title(self) -> str:
        return f"{self.backend}, {self.device}" if self.device else self.backend


class SuiteReport:
    def __init__(self, results: Sequence[BackendResult], ops: Sequence[str], settings: Mapping[str, Any]) -> None:
        self._results, self._ops, self._settings = results, ops, settings

    @property
    def ok(self) -> bool:
        return all(not found.failure and all(case.status == "ok" for case in found.cases) for found in self._results)

    def save(self, path: str | os.PathLike[str]) -> None:
        results = [found._asdict() | {"cases": [case._asdict() for case in found.cases]} for found in self._results]
        save_json(path, "parity-suite", {"ok": self.ok, **self._settings, "results": results})

    def __repr__(self) -> str:
        ran = [found for found in self._results if found.cases]
        rows = [(op, *(_cell([case for case in found.cases if case.op == op]) for found in ran)) for op in self._ops]
        lines = []
        for found in self._results:
            faults = [case for case in found.cases if case.status != "ok"]
            lines += [f"{found.title}: {case.op}, {case.data_type}, {case.status}: {case.detail}" for case in faults]
            count = f"{len(found.cases) - len(faults)} of {len(found.cases)} cases agree with the reference"
            lines.append(f"{found.title}: {found.failure or count}")
        grid = [table(("operator", *(found.title for found in ran)), rows), ""] if ran else []
        return "\n".join([*grid, *map(printable, lines)])


def _cell(cases: Sequence[CaseResult]) -> str | None:
    faults = [f"{case.status.upper()} {case.data_type}" for case in cases if case.status != "ok"]
    return ", ".join(faults) or f"ok ({len(cases)})" if cases else None


def run_suite(
    backends: Sequence[str] | None, options: Mapping[str, Any], ops: Sequence[str] | None = None, seed: int = 0
) -> SuiteReport:
    """`options` are those of `create_context`. Without a device among them, each backend runs on each of its own."""
    if unknown := [op for op in ops or () if op not in OPERATORS]:
        raise TypeError(f"there are no operators named {unknown}; they are named as the builder's methods are")
    chosen = list(dict.fromkeys(ops or OPERATORS))
    results = [
        _run_backend(name, {**options, "device": device}, chosen, seed)
        for name, device in _contenders(backends, options.get("device"), options.get("precision") == "float16")
    ]
    return SuiteReport(results, chosen, {"seed": seed, "precision": options.get("precision")})


def _contenders(names: Sequence[str] | None, device: str | None, half: bool) -> list[tuple[str, str | None]]:
    if names is not None and device is not None:
        return [(name, device) for name in dict.fromkeys(names)]
    devices = {info.name: info.devices for info in available_backends()}
    if names is not None:
        return [(name, each) for name in dict.fromkeys(names) for each in devices.get(name) or (None,)]
    found: list[tuple[str, str | None]] = [
        (name, each) for name in devices for each in devices[name] if device in (None, each)
    ]
    return [pair for pair in found if half or pair[0] != "reference"] or [("auto", device)]


def _run_backend(name: str, options: Mapping[str, Any], ops: Sequence[str], seed: int) -> BackendResult:
    from tqdm import tqdm

    with Worker(name, options) as worker:
        status, content = worker.describe()
        if status == "usage":
            raise TypeError(content)
        if status != "ok":
            return BackendResult(name, options["device"], [], content)
        device, limits = content
        claimed = [(op, data_type) for op in ops for data_type in claimed_types(op, limits)]
        cases = [
            CaseResult(op, data_type, *worker.check(op, data_type, limits, seed))
            for op, data_type in tqdm(claimed, printable(f"{name}, {device}"), leave=False, disable=None)
        ]
    return BackendResult(name, device, cases, None if cases else "it claims none of these operators")
