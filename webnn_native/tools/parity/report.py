"""What `parity` found."""

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...errors import InvalidStateError
from ...ir.data_types import Array
from ...ir.graph import Node
from ...text import printable, table
from ..reports import describe_models, save_json
from ..results import ModelRecord, OffDevice
from .reproduction import check_destination, write_reproduction

CAUSES = {
    "operator": "It is wrong by itself: given the same inputs, the reference computes something else.",
    "accumulated": "It is right for the inputs that it got: error built up before it, and passes the tolerance here.",
    "combination": "It is right by itself, and wrong together with the operators before it, as when they are fused.",
    "failure": "The backend fails once this operator is part of the graph.",
    "outside": "The reference differs from this outside result. The fault is in either, or in how the model was read.",
    "unavailable": "",
}


def describe_input(role: str, data_type: str, array: Array) -> str:
    finite = array[np.isfinite(array)]
    text = f"{role}: {data_type} {list(array.shape)}"
    if finite.size:
        text += f", from {finite.min():.6g} to {finite.max():.6g}"
    return text + (f", {array.size - finite.size} not finite" if finite.size < array.size else "")


@dataclass(frozen=True)
class Mismatch:
    """The first operator that goes wrong on a `backend`: its `op` and `label`, or None if no operator is to blame.

    `cause` is `"operator"` if it is wrong by itself, `"accumulated"` if error built up before it, `"combination"` if it
    is wrong only together with others, `"failure"` if the backend raises, `"outside"` if the reference differs from
    the baseline or from `expected`, or the inputs are rejected, and `"unavailable"` if nothing could be checked.
    """

    backend: str
    op: str | None
    label: str | None
    cause: str
    _details: Sequence[str] = field(default=(), repr=False)
    _operator: tuple[Node, Sequence[Array]] | None = field(default=None, repr=False, compare=False)
    _options: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)
    _read: Collection[Path] = field(default=(), repr=False, compare=False)

    def save_reproduction(self, path: str | os.PathLike[str]) -> None:
        """Write a script that checks this one operator, with the inputs that it got in a `.npz` file beside it."""
        if self._operator is None:
            raise InvalidStateError(f"the mismatch on {self.backend} is not in one operator of that backend")
        check_destination(Path(path), self._read)
        write_reproduction(Path(path), *self._operator, self._options)

    def _summary(self) -> str:
        where = f"; the first operator to go wrong is {self.op} [{self.label}]" if self.op else ""
        return "".join(self._details[-1:]) + where

    def __str__(self) -> str:
        operator = f"{self.op} [{self.label}]" if self.label else self.op
        title = f"{self.backend}: the first operator to go wrong is {operator}" if self.op else f"{self.backend}:"
        cause = CAUSES[self.cause] if self.op else ""
        lines = [title, *(f"  {line}" for line in (cause, *self._details) if line)]
        return "\n".join(map(printable, lines))


class Comparison(NamedTuple):
    backend: str
    device: str | None
    status: str  # "ok", "mismatch", "failed" or "skipped".
    largest_error: float | None = None
    note: str = ""
    mismatch: Mismatch | None = None
    accuracy: float | None = None  # The error against the float meaning, in `optimize`'s terms.
    off_device: Sequence[OffDevice] | None = None

    def noting(self, note: str) -> "Comparison":
        return self._replace(note="; ".join(filter(None, (self.note, note))))

    def faulted(self, mismatch: Mismatch, status: str = "mismatch") -> "Comparison":
        return self._replace(status=status, mismatch=mismatch)


def unavailable(name: str, device: str | None, why: str) -> Comparison:
    return Comparison(name, device, "failed", None, "", Mismatch(name, None, None, "unavailable", [why]))


class ParityReport:
    """The result of `parity`. It prints as a table, and then an account of each mismatch."""

    def __init__(
        self, comparisons: Sequence[Comparison], settings: Mapping[str, Any], model: ModelRecord, read: Collection[Path]
    ) -> None:
        self._model, self._read = model, read
        self._comparisons = comparisons
        self._settings = dict(settings)

    @property
    def ok(self) -> bool:
        """Whether everything that was compared agrees, and every backend that was named ran."""
        return self.first_mismatch is None

    @property
    def first_mismatch(self) -> Mismatch | None:
        """The mismatch of the first backend that has one."""
        return next((found.mismatch for found in self._comparisons if found.mismatch), None)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the report as JSON, with a format version and a description of this machine."""
        results = [
            found._asdict()
            | {"mismatch": found.mismatch and _record(found.mismatch)}
            | {"off_device": None if found.off_device is None else [asdict(group) for group in found.off_device]}
            for found in self._comparisons
        ]
        content = {
            "ok": self.ok,
            "first_mismatch": self.first_mismatch and _record(self.first_mismatch),
            **describe_models([self._model]),
            **self._settings,
            "results": results,
        }
        save_json(path, "parity", content, self._read)

    def __repr__(self) -> str:
        rows = [
            (name, device, status, *(None if e is None else f"{e:.3g}" for e in (accuracy, largest)), note)
            for name, device, status, largest, note, _, accuracy, _ in self._comparisons
        ]
        summary = table(("against the reference", "device", "result", "error", "largest error", "note"), rows)
        return "\n\n".join([summary, *(str(found.mismatch) for found in self._comparisons if found.mismatch)])


def _record(mismatch: Mismatch) -> dict[str, Any]:
    names = ("backend", "op", "label", "cause")
    return {name: getattr(mismatch, name) for name in names} | {"details": list(mismatch._details)}
