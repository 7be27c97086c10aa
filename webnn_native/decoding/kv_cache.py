"""The memory of a KV cache, which grows in a few large strides."""

import math

import numpy as np

from ..ir import arrays, dims
from ..ir.data_types import Array
from ..runtime.buffer import Buffer
from .rewriting import Writer
from .step import TokenStep, keeps_cache_on_host

_LEAST_CAPACITY = 128
_CAPACITY_MULTIPLE = 32  # Keeps each layer's part of the cache aligned to 64 bytes.


class KvCache:
    """Each group of the step is one array `[members * sequences, heads, capacity, width]`."""

    def __init__(self, step: TokenStep, max_length: int, count: int) -> None:
        self._step, self._count = step, count
        # A sequence that is idle in a shared step takes the place after its last token.
        self._most_capacity = _rounded_up(max_length + (count > 1), _CAPACITY_MULTIPLE)
        self._on_host = keeps_cache_on_host(step.backend)
        self.capacity = 0
        self.lengths = [0] * count
        self._streak = 0  # How many short steps have come since the last prompt.
        self._groups: dict[str, Buffer] = {}
        self._views: dict[range, dict[str, Buffer]] = {}

    def prepare(self, pasts: dict[int, int], length: int, is_prompt: bool) -> bool:
        """Cut these sequences back, and make capacity for `length`. Whether the memory is now another."""
        for sequence, past in pasts.items():
            if self._step.writer is Writer.HOST and past < self.lengths[sequence]:
                # A NaN that was left behind would get through the mask.
                for memory in map(self._by_sequence, self._groups):
                    memory[:, sequence, :, past : self.lengths[sequence]] = 0
            self.lengths[sequence] = past
        self._streak = 0 if is_prompt else self._streak + 1
        capacity = self._capacity_for(max(length, max(self.lengths) + 1))
        if capacity == self.capacity and (any(self.lengths) or self._step.writer is Writer.HOST):
            return False
        groups = {}
        for group, names in self._step.cache.items():
            value = self._step.graph.inputs[names[0]]
            heads, width = dims.numbers(value.shape[1::2])
            memory = _zeros((len(names), self._count, heads, capacity, width), value.data_type)
            for sequence, kept in enumerate(self.lengths):
                if kept := min(kept, self.capacity):
                    memory[:, sequence, :, :kept] = self._by_sequence(group)[:, sequence, :, :kept]
            groups[group] = Buffer(memory.reshape(-1, heads, capacity, width))
        self._groups, self.capacity, self._views = groups, capacity, {}
        return True

    def buffers(self, sequences: range) -> dict[str, Buffer]:
        """The step's inputs for these sequences. They stay the same objects, so that a runtime binds them once."""
        if self._count == 1 and self._step.writer is not Writer.HOST:
            return self._groups
        if sequences not in self._views:
            self._views[sequences] = {
                name: Buffer(memory[sequences.start : sequences.stop])
                for group, names in self._step.cache.items()
                for name, memory in zip(names, self._by_sequence(group))
            }
        return self._views[sequences]

    def write(self, group: str, sequence: int, past: int, rows: Array) -> None:
        """`rows` is `[members, heads, tokens, width]`."""
        self._by_sequence(group)[:, sequence, :, past : past + rows.shape[2]] = rows

    def copy(self, source: int, target: int, length: int) -> None:
        for memory in map(self._by_sequence, self._groups):
            for member in memory:  # NumPy would make a temporary copy of views whose extents overlap.
                member[target, :, :length] = member[source, :, :length]
        self.lengths[target] = max(self.lengths[target], length)  # The next step cuts it back.

    def _by_sequence(self, group: str) -> Array:
        memory = self._groups[group].on_host()
        return memory.reshape(-1, self._count, *memory.shape[1:])

    def _capacity_for(self, length: int) -> int:
        """Attention reads the whole capacity, unless the kernel is the runtime's own. Each may need compiling."""
        doubled = max(1 << (length - 1).bit_length(), _LEAST_CAPACITY if self._on_host else 2 * _LEAST_CAPACITY)
        if self._step.writer is Writer.KERNEL and self._on_host:
            # Pages that are never written cost nothing, and growing copies the cache.
            capacity = self.capacity if length <= self.capacity <= 4 * doubled else 2 * doubled
        elif self._step.writer is not Writer.HOST or not self._on_host:
            capacity = doubled
        elif (self._streak > 1 or self._count > 1) and length <= self.capacity <= 2 * doubled:
            capacity = self.capacity
        elif not self._streak:
            capacity = _rounded_up(length, max(doubled // 4, _LEAST_CAPACITY))
        else:
            # A short answer gets little more capacity than it needs, and a long one needs few executables.
            ahead = min(max(self._streak, _LEAST_CAPACITY // 2), max(length // 2, 2 * _LEAST_CAPACITY))
            capacity = _rounded_up(length + ahead, max(doubled // 16, _LEAST_CAPACITY))
        return min(capacity, self._most_capacity)


def _rounded_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def _zeros(shape: tuple[int, ...], data_type: str) -> Array:
    """They start at an odd multiple of 64 bytes, so that no layer's part ends on the edge of a page.

    XNNPACK may read a little past the end of an input, so one that ends there would be copied at each step.
    """
    size = math.prod(shape) * np.dtype(data_type).itemsize
    memory = arrays.aligned_zeros((size + 128,), "uint8")
    start = (64 - memory.ctypes.data) % 128
    return memory[start : start + size].view(data_type).reshape(shape)
