"""The time and memory that one rendering of a chat template may take.

No value may pass `MAX_SIZE`, so an operation that is linear in its operands is quick. Any other is refused beforehand
if its result or its work could be too large. That leaves the number of operations, which the clock limits.
"""

import re
import sys
import time
from collections.abc import ItemsView, Iterator, KeysView, Mapping, Sequence, ValuesView
from string import Formatter
from typing import Any

MAX_SECONDS = 2  # Of this thread's processor time, so a busy machine changes nothing.
MAX_SIZE = 1 << 22  # In characters.
MAX_BYTES = 256 << 20  # Of all the values that it makes, together.
MAX_DEPTH = 32
MAX_INTEGER_BITS = 64

_MAX_WORK = 16 * MAX_SIZE
_ITEM_SIZE = 8
_LONGEST_FLOAT = 400
_CONTAINERS = (list, tuple, Mapping, range, set, KeysView, ValuesView, ItemsView)
# The filters and methods whose work is the sum of their operands' sizes. For the others it may be the product.
_LINEAR = frozenset({
    "count", "endswith", "find", "get", "index", "partition", "reject", "rejectattr", "removeprefix", "removesuffix",
    "select", "selectattr", "split", "startswith", "int", "float", "truncate",
})  # fmt: skip


class OverBudget(Exception):
    """The message says which limit."""


class Budget:
    def __init__(self) -> None:
        self._deadline, self._bytes = time.thread_time() + MAX_SECONDS, 0
        # A template cannot change a container. Each is kept, so that no other gets its id.
        self._measured: dict[int, tuple[object, int, int]] = {}

    def tick(self) -> None:
        if time.thread_time() > self._deadline:
            raise OverBudget(f"it ran for more than {MAX_SECONDS} seconds")

    def size(self, value: object) -> int:
        """About the length of its text, in which a part that it has twice counts twice."""
        self.tick()
        size = self._measure(value, MAX_DEPTH)[0]
        _limit(size, MAX_SIZE)
        return size

    def spend(self, value: object) -> None:
        """For a value that was just made, or is about to be copied."""
        size = self.size(value)
        self._allocate(sys.getsizeof(value) if isinstance(value, str) else 0 if id(value) in self._measured else size)

    def check_operator(self, operator: str, left: Any, right: Any) -> None:
        sizes = self.size(left), self.size(right)
        if operator == "*":
            for count, other, size in ((left, right, sizes[1]), (right, left, sizes[0])):
                if isinstance(count, int) and isinstance(other, Sequence):
                    _limit(count * size, MAX_SIZE)
        elif operator == "**" and isinstance(left, int) and isinstance(right, int):
            _check_bits((abs(left).bit_length() - 1) * max(right, 0))
        elif operator == "%" and isinstance(left, str):
            self._check_format(left, right if isinstance(right, tuple) else [right])

    def check_method(self, name: str, subject: Any, arguments: Sequence[Any]) -> None:
        if name in ("format", "format_map") and any("{" in (part[2] or "") for part in Formatter().parse(subject)):
            raise OverBudget("it has a format with a field inside another, whose width could be any")
        self.check_call(name, subject, arguments)

    def check_call(self, name: str, subject: Any, arguments: Sequence[Any]) -> None:
        """Before a filter or a method."""
        size, others = self.size(subject), sum(map(self.size, arguments))
        _limit(others, MAX_SIZE)
        if name in ("format", "format_map"):
            self._check_format(str(subject), arguments)
        elif name == "replace" and len(arguments) > 1:
            text = str(subject)
            most = max(text.count(str(old)) for old in arguments[:3])  # Keywords may come in any order.
            _limit(most * others, _MAX_WORK)
        elif name == "join":
            _limit(self._joined(subject, arguments), _MAX_WORK)
        elif name == "round":
            _check_bits(_sum_of_integers(arguments))
        elif name not in _LINEAR:  # A number may be a width or a count, of items in the case of these two.
            count = _sum_of_integers(arguments) * (_ITEM_SIZE**3 if name in ("batch", "slice") else 1)
            _limit(count, MAX_SIZE)
            _limit(max(size, 1) * (others + count), _MAX_WORK)

    def _joined(self, subject: Any, arguments: Sequence[Any]) -> int:
        """The filter's subject is the items, and the method's is the separator."""
        sides = [subject, *arguments]
        counts = [len(side) if hasattr(side, "__len__") else 1 for side in sides]
        return max(counts[0] * sum(map(self.size, arguments)), self.size(subject) * sum(counts[1:]))

    def _check_format(self, form: str, values: Sequence[Any]) -> None:
        """Each field may have every value, at a width that is written in the form or is one of the values."""
        width = max((int(digits[:12]) for digits in re.findall(r"[^\D0]\d*", form)), default=0)
        width += _sum_of_integers(values) if "*" in form else 0
        fields = form.count("%") + form.count("{")
        _limit(fields * (width + _LONGEST_FLOAT + sum(map(self.size, values))), _MAX_WORK)

    def _measure(self, value: object, depth_left: int) -> tuple[int, int]:
        """Its size, and how deep it is nested."""
        if isinstance(value, str):
            return len(value), 0
        if isinstance(value, int):
            _check_bits(value.bit_length())
        if isinstance(value, int | float | Iterator):
            return _ITEM_SIZE, 0
        if not isinstance(value, _CONTAINERS):
            return len(repr(value)), 0  # That of a macro has its name, and that of a method may have its object.
        if id(value) not in self._measured and depth_left:
            size = depth = 0
            _limit(len(value) * _ITEM_SIZE, MAX_SIZE)
            self._allocate(sys.getsizeof(value) + 200)
            for item in (*value, *value.values()) if isinstance(value, Mapping) else value:
                own, below = self._measure(item, depth_left - 1)
                size, depth = size + own + _ITEM_SIZE, max(depth, below)
                self._bytes += own if isinstance(item, str) else 0
                _limit(size, MAX_SIZE)
            self._measured[id(value)] = value, size, depth + 1
        _, size, depth = self._measured.get(id(value), (None, 0, 1))
        if depth > depth_left:
            raise OverBudget(f"it made a value that is nested more than {MAX_DEPTH} deep")
        return size, depth

    def _allocate(self, count: int) -> None:
        self._bytes += count
        if self._bytes > MAX_BYTES:
            raise OverBudget(f"it made more than {MAX_BYTES >> 20} MiB of values")


def _sum_of_integers(values: Sequence[Any]) -> int:
    return sum(abs(value) for value in values if isinstance(value, int))


def _check_bits(bits: int) -> None:
    if bits > MAX_INTEGER_BITS:
        raise OverBudget(f"it made a number of more than {MAX_INTEGER_BITS} bits")


def _limit(size: int, most: int) -> None:
    if size > most:
        raise OverBudget(f"it could make a value of more than {MAX_SIZE} characters")
