"""Where each operator of a graph runs."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import astuple, dataclass
from enum import Enum
from typing import NamedTuple, overload

from .ir.graph import Origin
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


class Kind(Enum):
    """How an operator runs, or why it does not. The value is the wording, around the site's `detail`."""

    NATIVE = "native"
    DECOMPOSED = "decomposed into {}"
    FUSED = "fused into {}"
    REWRITTEN = "rewritten as a part of {}"
    SHARED = "shares the result of {}"
    FALLBACK = "fallback: {}"
    FOLDED = "folded"
    IDLE = "folded: it changes nothing"
    EMPTY = "folded: its result is empty"
    UNUSED = "no output depends on it"
    PENDING = "not built yet: the first run gives the shape"


class Site(NamedTuple):
    """Where one of the user's operators runs. One that does not run has only a kind."""

    kind: Kind
    detail: str = ""
    backend: str | None = None
    device: str | None = None
    data_type: str | None = None
    notes: tuple[str, ...] = ()
    # For a runtime that chooses devices by itself. Finding out is slow, so it waits until a placement is read.
    ask_device: Callable[[], str | None] | None = None

    def settled(self) -> "Site":
        if self.ask_device is None:
            return self
        chosen = self.ask_device()
        moved = (f"{self.backend} chose the {chosen.upper()}",) if chosen and chosen != self.device else ()
        return self._replace(device=chosen, notes=(*moved, *self.notes), ask_device=None)

    def noting(self, note: str) -> "Site":
        return self if self.backend is None else self._replace(notes=(*self.notes, note))

    def as_fallback(self, cause: str) -> "Site":
        return self if self.backend is None else self._replace(kind=Kind.FALLBACK, detail=cause)

    @property
    def reason(self) -> str:
        return "; ".join((self.kind.value.format(self.detail), *self.notes))


class Placement(Sequence[OperatorPlacement]):
    """A record for each operator, in the order in which they were written. It prints as a table."""

    def __init__(self, sites: Iterable[tuple[Origin, Site]]) -> None:
        self._sites = tuple((origin, site.settled()) for origin, site in sites)
        self._records = tuple(
            OperatorPlacement(
                origin.op.lstrip("_"), origin.label, site.backend, site.device, site.data_type, site.reason
            )
            for origin, site in self._sites
        )

    def _running(self) -> tuple[list[Site], list[Site]]:
        """The operators that run where they were asked to, and those that fell back."""
        running = [site for _, site in self._sites if site.backend is not None]
        return [s for s in running if s.kind is not Kind.FALLBACK], [s for s in running if s.kind is Kind.FALLBACK]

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
