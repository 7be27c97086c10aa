"""Where each operator of a graph runs."""

from collections.abc import Iterable, Sequence
from dataclasses import astuple, dataclass
from typing import overload

from .text import table


@dataclass(frozen=True)
class OperatorPlacement:
    """One operator as the user wrote it, with the `backend` and `device` that run it, and the `reason`.

    `data_type` is the type that it is computed in. An operator that was folded, or that no output needs, has no
    backend, device or type.
    """

    op: str
    label: str
    backend: str | None
    device: str | None
    data_type: str | None
    reason: str


class Placement(Sequence[OperatorPlacement]):
    """A record for each operator, in the order in which they were written. It prints as a table."""

    def __init__(self, records: Iterable[OperatorPlacement]) -> None:
        self._records = tuple(records)

    @overload
    def __getitem__(self, index: int) -> OperatorPlacement: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[OperatorPlacement]: ...
    def __getitem__(self, index: int | slice) -> OperatorPlacement | Sequence[OperatorPlacement]:
        return self._records[index]

    def __len__(self) -> int:
        return len(self._records)

    def __repr__(self) -> str:
        return table(("op", "label", "backend", "device", "data type", "reason"), map(astuple, self))
