"""What a comparison found, and the checks that every kind of result shares."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar

from ...text import printable, table
from ..results import ModelRecord, OffDevice

_Item = TypeVar("_Item")

_HARMLESS_ERROR = 5e-4  # Two correct float32 kernels differ by less.
# How much an error may grow: one that is a mean, and one that is of the single worst element.
OF_A_MEAN, OF_AN_ELEMENT = 1.25, 2.0


class Findings:
    def __init__(self) -> None:
        self.where = ""  # Starts each line.
        self.regressions: list[str] = []
        self._notes: dict[str, None] = {}
        self._rows: list[dict[str, str | None]] = []

    def fail(self, row: str, what: str, how: str) -> None:
        self.regressions.append(f"{self.where}{row}: {what}: {how}")

    def note(self, text: str) -> None:
        self._notes[self.where + text] = None

    def show(self, row: str, cells: dict[str, str | None]) -> None:
        self._rows.append({"": self.where + row, **cells})

    def check_error(self, row: str, old: float | None, new: float | None, growth: float) -> bool:
        """Whether it has failed."""
        if old is None or new is None or not math.isfinite(old) or new <= growth * old + _HARMLESS_ERROR:
            return False
        self.fail(row, "lost accuracy", f"its error went from {old:.3g} to {new:.3g}")
        return True

    def check_placement(self, row: str, old: Sequence[OffDevice], new: Sequence[OffDevice]) -> None:
        """By the kind of operator, since labels change when a model is exported again."""
        more, known = _by_kind(new) - _by_kind(old), {label for group in old for label in group.labels}
        for group in new:
            if count := more.pop(group.op, 0):
                labels = ", ".join(label for label in group.labels if label and label not in known)
                which = f"{count} {group.op}{f' [{labels}]' if labels else ''}"
                self.fail(row, "an operator left its device", f"{which} ({group.reason})")

    def __str__(self) -> str:
        headers = list(dict.fromkeys(header for row in self._rows for header, cell in row.items() if cell))
        shown = table(headers, ([row.get(header) for header in headers] for row in self._rows)) if headers else ""
        count = len(self.regressions)
        verdict = f"{count} regression{'s' * (count > 1)}." if count else "No regression."
        blocks = self._notes, [f"REGRESSION {text}" for text in self.regressions], [verdict]
        return "\n\n".join(filter(None, [shown, *("\n".join(map(printable, lines)) for lines in blocks)]))


def _by_kind(groups: Sequence[OffDevice]) -> Counter[str]:
    counts = Counter[str]()
    for group in groups:
        counts[group.op] += group.count
    return counts


def paired(
    old: Sequence[_Item], new: Sequence[_Item], *keys: Callable[[_Item], Hashable]
) -> tuple[list[tuple[_Item, _Item]], list[_Item], list[_Item]]:
    """Each key in turn pairs those that are left, in order. With the old ones, and the new ones, that stay single."""
    pairs, before, after = [], dict(enumerate(old)), dict(enumerate(new))
    for key in keys:
        waiting = defaultdict[Hashable, list[int]](list)
        for place in reversed(after):
            waiting[key(after[place])].append(place)
        for place in list(before):
            if found := waiting[key(before[place])]:
                pairs.append((place, before.pop(place), after.pop(found.pop())))
    return [pair[1:] for pair in sorted(pairs, key=lambda pair: pair[0])], list(before.values()), list(after.values())


def compare_inputs(old: ModelRecord, new: ModelRecord, findings: Findings) -> tuple[bool, bool]:
    """Whether they have the same shapes, and whether the same values as far as is known."""
    if old.hash and new.hash and old.hash != new.hash:
        findings.note(f"The model changed: {old.name} ({old.hash[:12]}), and now {new.name} ({new.hash[:12]}).")
    shapes = [sorted(str(found.shape) for found in side.inputs.values()) for side in (old, new)]
    if shapes[0] != shapes[1]:
        before, after = (
            ", ".join(f"{name} {found.shape}" for name, found in side.inputs.items()) for side in (old, new)
        )
        findings.note(
            f"{new.name} had different inputs, of other shapes: {before:.200}, and now {after:.200}. "
            "Its time, memory and accuracy are not compared."
        )
        return False, False
    is_known = old.inputs_hash and new.inputs_hash
    if old.inputs_hash != new.inputs_hash if is_known else old.inputs_made_up != new.inputs_made_up:
        findings.note(f"{new.name} had different inputs, of the same shapes. Its accuracy is not compared.")
        return True, False
    return True, True


def change(old: str | None, new: str | None) -> str | None:
    return old and new and (old if old == new else f"{old} -> {new}")
