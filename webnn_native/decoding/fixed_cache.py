"""Runs a decoder's steps over a KV cache in fixed memory."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from cachetools import LRUCache

from ..errors import ValidationError
from ..ir import arrays, dims
from ..ir.data_types import Array
from ..ir.graph import Origin, Value
from ..placement import Site
from ..runtime.buffer import Buffer
from ..runtime.program import Program
from .engine import Chunk, Engine
from .head import SCORED_ROWS
from .kv_cache import KvCache
from .masks import Mask, in_window
from .parts import NoFixedCache
from .positions import Positions, Table, TokenByToken, token_axes
from .rewriting import KEPT_SLOTS, LAST_POSITION, NEW_SLOTS, Writer
from .roles import BATCH, CAPACITY, NEW, SCORED, sizes_of
from .step import TokenStep

_WIDEST_IN_KERNEL = 256
_CALLS_KEPT = 20


class _Shape(NamedTuple):
    sequences: range
    width: int  # The tokens of each sequence.
    scored: int


class _Call(NamedTuple):
    """A step at one shape and one capacity, with its memory. A runtime binds that once, since it stays the same."""

    arrays: dict[str, Array]  # The inputs that the host writes.
    inputs: dict[str, Buffer]
    outputs: dict[str, Buffer]


class FixedCache(Engine):
    def __init__(self, step: TokenStep, max_length: int, count: int = 1) -> None:
        self.step, self.count, self._max_length = step, count, max_length
        self.rewinds_cheaply = step.takes_chunks and step.scores_each_token
        self._cache = KvCache(step, max_length, count)
        self._pads = step.writer is not Writer.KERNEL
        self._axes = token_axes(step.positions) | token_axes(step.lookups)
        self._sizes: dict[str, int] = {}  # Of the dynamic dimensions of the user's inputs.
        self._given: dict[str, Buffer] = {}
        self._positions: Positions | TokenByToken
        self._cached_under: list[Table | None] = [None] * count
        self._kernel_tables: tuple[Table | None, dict[str, Buffer]] = None, {}
        self._calls: LRUCache[_Shape, _Call] = LRUCache(_CALLS_KEPT)

    def sites(self) -> list[tuple[Origin, Site]]:
        return self.step.sites()

    def give(self, inputs: Mapping[str, Array]) -> None:
        step = self.step
        sizes = sizes_of(step.roles, inputs)
        for condition, origin in step.analysis.source.conditions.items():
            if condition.names() <= sizes.keys() and not condition.holds(sizes):
                raise ValidationError(f"inputs: {origin} needs {condition}, but the sizes are {sizes}")
        given = {name: inputs[key] for name, key in step.passed_on.items()}
        if step.from_given is not None:
            given |= step.from_given.run({name: inputs[name] for name in step.from_given.source.graph.inputs})
        self._given = {
            name: Buffer(arrays.aligned_copy(a, step.graph.inputs[name].data_type)) for name, a in given.items()
        }
        if step.analysis.goes_token_by_token:
            self._positions, self._cached_under = TokenByToken(step.positions, sizes), [None] * self.count
        else:
            self._positions = Positions(step.positions, sizes, self._max_length)
        self._sizes = sizes
        self._calls.clear()

    def reusable(self, sequence: int, cached: int, length: int) -> int:
        """Raises `NoFixedCache` for a length at which the model stops being what it was taken for."""
        analysis = self.step.analysis
        if not (analysis.takes(length - 1, 1) if analysis.goes_token_by_token else analysis.takes(0, length)):
            raise NoFixedCache(f"its graph does not take {length} tokens")
        table, before = self._positions.table(length), self._cached_under[sequence]
        for mask in analysis.masks.values():
            mask.check(length, self._max_length)
        return cached if before is None or table.agrees_with(before) else 0

    def copy(self, source: int, target: int, length: int) -> None:
        self._cache.copy(source, target, length)
        self._cached_under[target] = self._cached_under[source]

    def scores_at_once(self, chunk: Chunk) -> bool:
        table = self._positions.table
        return self.rewinds_cheaply and table(chunk.past + 1).agrees_with(table(chunk.end))

    def feed(self, chunks: Mapping[int, Chunk], every: bool) -> dict[int, Array]:
        is_prompt = any(not chunk.past or (len(chunk.ids) > 1 and not every) for chunk in chunks.values())
        pasts, ends = {s: chunk.past for s, chunk in chunks.items()}, {s: chunk.end for s, chunk in chunks.items()}
        tables = {sequence: self._positions.table(end) for sequence, end in ends.items()}
        if self._cache.prepare(pasts, max(ends.values()), is_prompt):
            self._calls.clear()
            self._kernel_tables = None, {}
        for sequence, table in tables.items():
            self._cached_under[sequence] = table
        if len(chunks) == 1:
            ((sequence, chunk),) = chunks.items()
            return {sequence: self._feed_alone(sequence, chunk, tables[sequence], every)}
        single = [sequence for sequence, chunk in chunks.items() if len(chunk.ids) == 1]
        longest = max((tables[sequence] for sequence in single), key=lambda table: table.lengths[-1], default=None)
        shared = {s: chunks[s] for s in single if longest is not None and longest.agrees_with(tables[s])}
        shared = shared if len(shared) > 1 else {}
        logits = {s: self._feed_alone(s, c, tables[s], every).copy() for s, c in chunks.items() if s not in shared}
        if shared and longest is not None:
            sequences = range(self.count) if self._pads else range(min(shared), max(shared) + 1)
            rows = self._run(_Shape(sequences, 1, len(sequences)), shared, longest)
            logits |= {sequence: rows[sequence - sequences.start, None] for sequence in shared}
        return logits

    def program(self, width: int) -> Program:
        return self.step.compiled.program(self._step_sizes(_Shape(range(1), width, 1)))

    def _feed_alone(self, sequence: int, chunk: Chunk, table: Table, every: bool) -> Array:
        ids, past = chunk
        widths = self.step.widths or ()
        widest = widths[-1] if widths else self.step.backend.widest_step or _WIDEST_IN_KERNEL
        if len(ids) > 1 and not (self.step.takes_chunks and self._takes(past, min(len(ids), widest))):
            widest = 1
        stride = next((width for width in widths if len(ids) <= width < widest), widest)
        scored, start = [], 0
        while start < len(ids):
            if widths and not self._pads:  # The kernel would attend to padding.
                stride = max(width for width in widths if width <= min(len(ids) - start, stride))
            part = Chunk(ids[start : start + stride], past + start)
            start += stride
            width = stride if self._pads else len(part.ids)
            rows = self._run(
                _Shape(range(sequence, sequence + 1), width, width if every else 1), {sequence: part}, table
            )
            if every:
                scored.append(rows[: len(part.ids)].copy() if len(ids) > stride else rows[: len(part.ids)])
        return np.concatenate(scored) if scored[1:] else scored[0] if every else rows

    def _run(self, shape: _Shape, chunks: Mapping[int, Chunk], table: Table) -> Array:
        step, lengths = self.step, self._cache.lengths
        # An idle sequence does the work of another, at the place after its own last token.
        other = next(iter(chunks.values()))
        filled = [chunks.get(sequence, other) for sequence in shape.sequences]
        ids = np.concatenate([chunk.ids for chunk in filled]) if filled[1:] else other.ids
        prepared = step.lookups.run(ids, other.past, self._sizes)
        call = self._calls.get(shape) or self._calls.setdefault(shape, self._bind(shape))
        if len(step.positions.graph.outputs) > len(step.tables):
            rows = [table.rows(chunk.past, len(chunk.ids)) for chunk in filled]
            for name, first in rows[0].items():
                is_joined = rows[1:] and self._axes[name] is not None
                prepared[name] = np.concatenate([row[name] for row in rows], self._axes[name]) if is_joined else first
        self._give_tables(table)
        # Padding repeats the last token in all that the step reads, so the last row of the step is that token's.
        for name, target in call.arrays.items():
            if name in prepared:
                _fill(target, prepared[name])
            elif name in step.masks:
                for row, chunk in zip(target, filled):
                    _fill_mask(row, step.masks[name], chunk)
            call.inputs[name].hold(target)  # A device's copy is out of date.
        if step.writer is Writer.KERNEL:
            call.arrays[LAST_POSITION][:] = [lengths[sequence] + shape.width - 1 for sequence in shape.sequences]
        elif step.writer is Writer.GRAPH:
            call.arrays[KEPT_SLOTS][0, 0, :, 0] = np.arange(self._cache.capacity) < other.past
            call.arrays[NEW_SLOTS][0, 0] = np.eye(self._cache.capacity, shape.width, -other.past)
        step.compiled.dispatch(call.inputs, call.outputs)
        for sequence, chunk in chunks.items():
            lengths[sequence] = chunk.end
            for group in step.cache if step.writer is Writer.HOST else ():
                new = call.outputs[group].on_host()[sequence - shape.sequences.start :: len(shape.sequences)]
                self._cache.write(group, sequence, chunk.past, new[:, :, : len(chunk.ids)])
        return call.outputs[step.roles.logits].on_host()

    def _give_tables(self, table: Table) -> None:
        held, buffers = self._kernel_tables
        if held is not table:
            self._kernel_tables = None, buffers
            for name, buffer in buffers.items():
                rows, target = table.values[name][: self._cache.capacity], buffer.on_host()
                target[: len(rows)] = rows
                buffer.write(target)
            self._kernel_tables = table, buffers

    def _takes(self, past: int, count: int) -> bool:
        """Some models were traced with one new token, and work only so."""
        return self.step.analysis.takes(past, count) or not self.step.analysis.goes_token_by_token

    def _step_sizes(self, shape: _Shape) -> dict[str, int]:
        count = len(shape.sequences)
        own = {NEW: count * shape.width, BATCH: count, SCORED: shape.scored, CAPACITY: self._cache.capacity}
        sizes = {**self._sizes, **{str(name): size for name, size in own.items()}}
        return {name: sizes[name] for name in self.step.graph.dimension_names()}

    def _bind(self, shape: _Shape) -> _Call:
        step, sizes = self.step, self._step_sizes(shape)

        def zeros(value: Value) -> Array:
            return arrays.aligned_zeros(tuple(dims.evaluate(size, sizes) for size in value.shape), value.data_type)

        if not self._kernel_tables[1]:
            self._kernel_tables = None, {name: Buffer(zeros(step.graph.inputs[name])) for name in step.tables}
        cache = self._cache.buffers(shape.sequences)
        held = self._given | cache | self._kernel_tables[1]
        if SCORED_ROWS in step.graph.inputs:
            held[SCORED_ROWS] = Buffer(zeros(step.graph.inputs[SCORED_ROWS]))
        written = {name: zeros(value) for name, value in step.graph.inputs.items() if name not in held}
        if step.writer is Writer.HOST:  # The host changes the cache, so a device must not keep its copy.
            written |= {name: buffer.on_host() for name, buffer in cache.items()}
        outputs = {name: cache.get(name) or Buffer(zeros(value)) for name, value in step.graph.outputs.items()}
        return _Call(written, {name: Buffer() for name in written} | held, outputs)


def _fill(target: Array, values: Array) -> None:
    if values.shape != target.shape:
        values = np.pad(values, [(0, full - size) for full, size in zip(target.shape, values.shape)], mode="edge")
    target[...] = values


def _fill_mask(target: Array, mask: Mask, chunk: Chunk) -> None:
    # Finite, and with room for a score, because some devices turn infinities into NaN.
    hidden, past, count = np.finfo(target.dtype).min / 2, chunk.past, len(chunk.ids)
    added = 0 if mask.is_plain else np.maximum(mask.added(past, count), hidden)
    rows = np.where(in_window(past, count, mask.window if mask.is_plain else None), added, hidden)
    capacity = target.shape[2] - target.shape[1]
    target[...] = hidden
    target[:, :count, :past], target[:, :count, capacity : capacity + count] = rows[..., :past], rows[..., past:]
    target[:, count:] = target[:, count - 1 : count]
