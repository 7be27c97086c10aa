"""Runs a decoder's steps over a KV cache in memory of its own, which grows in a few large strides."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ..errors import ValidationError
from ..ir import arrays, dims
from ..ir.data_types import Array
from ..ir.graph import Origin, Value
from ..placement import Site
from ..runtime.buffer import Buffer
from ..runtime.program import Program
from .given import sizes_of
from .layers import KEPT_SLOTS, LAST_POSITION, NEW_SLOTS, Mask, Writer
from .roles import CAPACITY, NEW, PAST
from .step import TokenStep

# How many tokens a step takes, where it is padded to one of a few widths. A build costs more off the CPU.
_WIDTHS_ON_CPU, _WIDTHS_ELSEWHERE = (1, 16, 128), (1, 64)
_WIDEST_IN_KERNEL = 256
_LEAST_CAPACITY = 128
_CAPACITY_MULTIPLE = 32  # Keeps each layer's part of the cache aligned to 64 bytes.


class _Call(NamedTuple):
    """A step at one width and one capacity, with its memory. A runtime binds that once, since it stays the same."""

    arrays: dict[str, Array]  # The inputs that the host writes.
    inputs: dict[str, Buffer]
    outputs: dict[str, Buffer]


class FixedCache:
    def __init__(self, step: TokenStep, max_length: int) -> None:
        self.step, self._most_capacity = step, _rounded_up(max_length, _CAPACITY_MULTIPLE)
        self._on_cpu = step.backend.device == "cpu" and step.backend.name != "coreml"
        self._widths = _WIDTHS_ON_CPU if self._on_cpu else _WIDTHS_ELSEWHERE
        self._sizes: dict[str, int] = {}  # Of the dynamic dimensions of the user's inputs.
        self._given: dict[str, Buffer] = {}
        self._capacity = 0
        self._streak = 0  # How many tokens have come one by one since the last prompt.
        self._cache: dict[str, Buffer] = {}  # By group, as `[1, heads, capacity, width]` unless a group is one input.
        self._calls: dict[int, _Call] = {}

    def sites(self) -> list[tuple[Origin, Site]]:
        return self.step.sites()

    def give(self, inputs: Mapping[str, Array]) -> None:
        step = self.step
        sizes = sizes_of(step.roles, inputs)
        for condition, origin in step.conditions.items():
            if condition.names() <= sizes.keys() and not condition.holds(sizes):
                raise ValidationError(f"inputs: {origin} needs {condition}, but the sizes are {sizes}")
        given = {name: inputs[key] for name, key in step.passed_on.items()}
        if step.from_given is not None:
            given |= step.from_given.run({name: inputs[name] for name in step.from_given.source.graph.inputs})
        self._given = {
            name: Buffer(arrays.aligned_copy(a, step.graph.inputs[name].data_type)) for name, a in given.items()
        }
        self._sizes, self._calls = sizes, {}

    def feed(self, ids: Array, past: int) -> Array:
        """The logits after `ids`, which follow the first `past` tokens in the cache. The next call overwrites them."""
        step, end = self.step, past + len(ids)
        if end > step.most_positions:
            raise IndexError(f"the text outgrows the model's table of positions, which has {step.most_positions} rows")
        pads = step.writer is not Writer.KERNEL
        widest = self._widths[-1] if pads else _WIDEST_IN_KERNEL
        if len(ids) > 1 and not self._takes_chunk(min(len(ids), widest), past):
            widest = 1
        width = next((width for width in self._widths if len(ids) <= width < widest), widest)
        self._streak = self._streak + 1 if len(ids) == 1 and past else 0
        self._make_capacity(self._capacity_for(end), past)
        for start in range(0, len(ids), width):
            chunk = ids[start : start + width]
            logits = self._run_step(chunk, past + start, width if pads else len(chunk))
        return logits

    def _run_step(self, ids: Array, past: int, width: int) -> Array:
        step, count = self.step, len(ids)
        prepared = step.host.run(ids, past, self._sizes)
        if (call := self._calls.get(width)) is None:
            call = self._bind(width)
            self._calls = {kept: self._calls[kept] for kept in self._calls.keys() & self._widths} | {width: call}
        # Padding repeats the last token in all that the step reads, so the last row of the step is that token's.
        for name, target in call.arrays.items():
            if name in prepared:
                _fill(target, prepared[name])
            elif name in step.masks:
                _fill_mask(target, step.masks[name], prepared, past, count)
            call.inputs[name].hold(target)  # A device's copy is out of date.
        if step.writer is Writer.KERNEL:
            call.arrays[LAST_POSITION][0] = past + count - 1
        elif step.writer is Writer.GRAPH:
            call.arrays[KEPT_SLOTS][0, 0, :, 0] = np.arange(self._capacity) < past
            call.arrays[NEW_SLOTS][0, 0] = np.eye(self._capacity, width, -past)
        step.compiled.dispatch(call.inputs, call.outputs)
        if step.writer is Writer.HOST:
            for group, buffer in self._cache.items():
                buffer.on_host()[:, :, past : past + count] = call.outputs[group].on_host()[:, :, :count]
        return call.outputs[step.roles.logits].on_host()

    def _takes_chunk(self, count: int, past: int) -> bool:
        """Some models were traced with one new token, and work only so."""
        sizes = {**self._sizes, str(NEW): count, str(PAST): past}
        conditions = (condition for condition in self.step.conditions if condition.names() <= sizes.keys())
        return self.step.roles.takes_chunks and all(condition.holds(sizes) for condition in conditions)

    def _capacity_for(self, length: int) -> int:
        """Attention reads the whole capacity, unless the kernel is the runtime's own. Each may need compiling."""
        doubled = max(1 << (length - 1).bit_length(), _LEAST_CAPACITY if self._on_cpu else 2 * _LEAST_CAPACITY)
        if self.step.writer is Writer.KERNEL and self._on_cpu:
            # Pages that are never written cost nothing, and growing copies the cache.
            capacity = self._capacity if length <= self._capacity <= 4 * doubled else 2 * doubled
        elif self.step.writer is not Writer.HOST or not self._on_cpu:
            capacity = doubled
        elif not self._streak:
            capacity = _rounded_up(length, max(doubled // 4, _LEAST_CAPACITY))
        elif self._streak > 1 and length <= self._capacity <= 2 * doubled:
            capacity = self._capacity
        else:
            # A short answer gets little more capacity than it needs, and a long one needs few builds.
            ahead = min(max(self._streak, _LEAST_CAPACITY // 2), max(length // 2, 2 * _LEAST_CAPACITY))
            capacity = _rounded_up(length + ahead, max(doubled // 16, _LEAST_CAPACITY))
        return min(capacity, self._most_capacity)

    def _make_capacity(self, capacity: int, past: int) -> None:
        """A new text starts on zeros: a NaN that the last one left would get through the mask."""
        if capacity == self._capacity and past:
            return
        cache = {}
        for group, names in self.step.cache.items():
            values = [self.step.graph.inputs[name] for name in names]
            heads = sum(dims.product(value.shape[:2]) for value in values)
            leading = (1, heads) if self.step.writer is Writer.HOST else values[0].shape[:2]
            memory = _zeros_for_cache(dims.numbers((*leading, capacity, values[0].shape[3])), values[0].data_type)
            if kept := min(past, self._capacity):
                memory[:, :, :kept] = self._cache[group].on_host()[:, :, :kept]
            cache[group] = Buffer(memory)
        self._cache, self._capacity, self._calls = cache, capacity, {}

    def program(self, width: int) -> Program:
        return self.step.compiled.program(self._step_sizes(width))

    def _step_sizes(self, width: int) -> dict[str, int]:
        sizes = {**self._sizes, str(NEW): width, str(CAPACITY): self._capacity}
        return {name: sizes[name] for name in self.step.graph.dimension_names()}

    def _bind(self, width: int) -> _Call:
        step, sizes = self.step, self._step_sizes(width)

        def shape(value: Value) -> tuple[int, ...]:
            return tuple(dims.evaluate(size, sizes) for size in value.shape)

        def zeros(value: Value) -> Array:
            return arrays.aligned_zeros(shape(value), value.data_type)

        donated = dict(self._cache)
        written: dict[str, Array] = {}
        if step.writer is Writer.HOST:
            for group, names in step.cache.items():
                shapes = [shape(step.graph.inputs[name]) for name in names]
                ends = np.cumsum([math.prod(found) for found in shapes])
                parts = np.split(donated.pop(group).on_host().reshape(-1), ends[:-1])
                written |= {name: part.reshape(found) for name, part, found in zip(names, parts, shapes)}
        held = self._given | donated
        written |= {name: zeros(v) for name, v in step.graph.inputs.items() if name not in held and name not in written}
        outputs = {name: donated.get(name) or Buffer(zeros(value)) for name, value in step.graph.outputs.items()}
        return _Call(written, held | {name: Buffer() for name in written}, outputs)


def _rounded_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def _zeros_for_cache(shape: tuple[int, ...], data_type: str) -> Array:
    """They start at an odd multiple of 64 bytes, so that no layer's part ends on the edge of a page.

    XNNPACK may read a little past the end of an input, so one that ends there would be copied at each step.
    """
    size = math.prod(shape) * np.dtype(data_type).itemsize
    memory = arrays.aligned_zeros((size + 128,), "uint8")
    start = (64 - memory.ctypes.data) % 128
    return memory[start : start + size].view(data_type).reshape(shape)


def _fill(target: Array, values: Array) -> None:
    if values.shape != target.shape:
        values = np.pad(values, [(0, full - size) for full, size in zip(target.shape, values.shape)], mode="edge")
    target[...] = values


def _fill_mask(target: Array, mask: Mask, prepared: Mapping[str, Array], past: int, count: int) -> None:
    # Finite, and with capacity for a score, because some devices turn infinities into NaN.
    hidden = np.finfo(target.dtype).min / 2
    ages = np.arange(past, past + count)[:, None] - np.arange(past + count)
    added = np.maximum(prepared[mask.of_model], hidden) if mask.of_model else 0
    rows = np.where((ages >= 0) & (ages < (mask.window or past + count)), added, hidden)
    capacity = target.shape[3] - target.shape[2]
    target[...] = hidden
    target[..., :count, :past], target[..., :count, capacity : capacity + count] = rows[..., :past], rows[..., past:]
    target[..., count:, :] = target[..., count - 1 : count, :]
