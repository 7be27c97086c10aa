"""The suite that ships in the package: every operator and type that each backend claims, and three networks."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from ...ops import OPERATORS
from ...text import printable, table
from ..reports import milliseconds, save_json
from ..targets import contenders
from .cases import claimed_types
from .networks import NETWORKS, NetworkResult
from .worker import Worker

# A path up to its last separator. A folder's name may have spaces in it.
_FOLDERS = re.compile(r"""(?:\b[A-Za-z]:)?(?:[\\/]+[^\s\\/:'"][^\\/:'"\n]*)+(?=[\\/])""")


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
    networks: Sequence[NetworkResult] = ()

    @property
    def ok(self) -> bool:
        statuses = {case.status for case in self.cases} | {network.status for network in self.networks}
        return not self.failure and statuses <= {"ok"}

    def record(self) -> dict[str, Any]:
        parts = {"cases": [c._asdict() for c in self.cases], "networks": [n._asdict() for n in self.networks]}
        for part in (*parts["cases"], *parts["networks"]):
            part["detail"] = _without_folders(part["detail"])
        return self._asdict() | parts | {"failure": _without_folders(self.failure)}

    @property
    def title(self) -> str:
        return f"{self.backend}, {self.device}" if self.device else self.backend


class SuiteReport:
    def __init__(self, results: Sequence[BackendResult], ops: Sequence[str], settings: Mapping[str, Any]) -> None:
        self._results, self._ops, self._settings = results, ops, settings

    @property
    def ok(self) -> bool:
        return all(found.ok for found in self._results)

    def save(self, path: str | os.PathLike[str]) -> None:
        results = [found.record() for found in self._results]
        save_json(path, "parity-suite", {"ok": self.ok, **self._settings, "operators": self._ops, "results": results})

    def __repr__(self) -> str:
        ran = [found for found in self._results if found.cases]
        rows = [(op, *(_cell([case for case in found.cases if case.op == op]) for found in ran)) for op in self._ops]
        lines = []
        for found in self._results:
            faults = [case for case in found.cases if case.status != "ok"]
            lines += [f"{found.title}: {case.op}, {case.data_type}, {case.status}: {case.detail}" for case in faults]
            lines += [f"{found.title}: {n.name}, {n.status}: {n.detail}" for n in found.networks if n.detail]
            count = f"{len(found.cases) - len(faults)} of {len(found.cases)} cases agree with the reference"
            lines.append(f"{found.title}: {found.failure or count}")
        grid = [table(("operator", *(found.title for found in ran)), rows), ""] if ran else []
        if networks := [_network_row(found.title, network) for found in ran for network in found.networks]:
            headers = "backend", "network", "result", "largest error", "build, ms", "run, ms", "operators ran on"
            grid += [table(headers, networks), ""]
        return "\n".join([*grid, *map(printable, lines)])


def _network_row(title: str, found: NetworkResult) -> tuple[str | None, ...]:
    error = None if found.largest_error is None else f"{found.largest_error:.1e}"
    places = ", ".join(f"{place} ({count})" for place, count in (found.ran_on or {}).items())
    status = found.status if found.status == "ok" else found.status.upper()
    return title, found.name, status, error, milliseconds(found.build), milliseconds(found.median), places or None


def _without_folders(message: str | None) -> str | None:
    """A runtime's message may name a file anywhere, such as a user's delegate, and this report is for passing on."""
    return message and _FOLDERS.sub("...", message)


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
    found = contenders(backends, options.get("device"))
    if backends is None and options.get("precision") in (None, "exact"):  # The reference would meet only itself.
        found = [pair for pair in found if pair[0] != "reference"] or [("auto", options.get("device"))]
    networks = () if ops else NETWORKS
    results = [_run_backend(name, {**options, "device": device}, chosen, networks, seed) for name, device in found]
    return SuiteReport(results, chosen, {"seed": seed, "precision": options.get("precision")})


def _run_backend(
    name: str, options: Mapping[str, Any], ops: Sequence[str], networks: Iterable[str], seed: int
) -> BackendResult:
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
        checked = [worker.check_network(network) for network in networks]
    return BackendResult(name, device, cases, None if cases else "it claims none of these operators", checked)
