"""Runs a decoder as it is written, for one that is not shown to work over a cache in fixed memory."""

import contextlib
from collections.abc import Mapping

import numpy as np

from ..errors import ValidationError
from ..ir import dims
from ..ir.data_types import Array
from ..ir.graph import Origin
from ..model import Model
from ..placement import Site
from .analysis import Analysis
from .engine import Chunk, Engine
from .parts import NoFixedCache
from .positions import Positions, Table
from .roles import BRANCH, PAST, Roles, sizes_of


class AsWritten(Engine):
    """Each run of the model returns a new cache, which the next run is given. A prompt goes in whole."""

    rewinds_cheaply = False

    def __init__(self, model: Model, roles: Roles, analysis: Analysis | None, max_length: int, why: str) -> None:
        self._model, self._roles, self._max_length, self._why = model, roles, max_length, why
        self._analysis = None if analysis is None or analysis.goes_token_by_token else analysis
        self._given: Mapping[str, Array] = {}
        self._held: tuple[dict[str, Array], int, Table | None] = empty_cache(roles), 0, None
        self._positions: Positions | None = None
        self._reach = np.zeros(0, np.int64)

    def sites(self) -> list[tuple[Origin, Site]]:
        note = f"the cache is copied at each step: {self._why}"
        return [(origin, site.noting(note)) for origin, site in self._model.placement._sites]

    def give(self, inputs: Mapping[str, Array]) -> None:
        if self._analysis is not None:
            self._positions = Positions(
                self._analysis.positional_values, sizes_of(self._roles, inputs), self._max_length
            )
        self._held[0].update(
            {name: inputs[name] for name in self._roles.state if inputs[name] is not self._given.get(name)}
        )
        self._given = inputs

    def reusable(self, sequence: int, cached: int, length: int) -> int:
        cache, held, table = self._held
        # A recurrent state cannot be wound back, nor a cache that has dropped its oldest tokens.
        is_whole = all(cache[name].shape[found.shape.index(PAST)] == held for name, found in self._roles.cache.items())
        if not cached or (cached != held and (self._roles.state or not is_whole)):
            return 0
        if table is not None and (wanted := self._table(length)) is not None and not wanted.agrees_with(table):
            return 0
        return 0 if self._sees_later_tokens(cached, max(length, held)) else cached

    def feed(self, chunks: Mapping[int, Chunk], every: bool) -> dict[int, Array]:
        roles, (ids, past), (cache, held, _) = self._roles, chunks[0], self._held
        table, carried = self._table(past + len(ids)), {n: c.output for n, c in roles.cache.items()} | dict(roles.state)
        if not past:
            cache = empty_cache(roles)
        elif past < held:
            cache = {name: cache[name].take(range(past), c.shape.index(PAST)) for name, c in roles.cache.items()}
        while len(ids):
            starts_a_cache = not past and BRANCH in roles.constants and roles.takes_chunks
            count = 1 if roles.continues_token_by_token and not starts_a_cache else len(ids)
            results = run_once(self._model, roles, ids[:count], past, {**self._given, **cache})
            cache, ids, past = {name: results[output] for name, output in carried.items()}, ids[count:], past + count
        self._held, logits = (cache, past, table), results[roles.logits]
        return {0: logits.reshape(-1, logits.shape[-1])[-1:].copy()}

    def _table(self, length: int) -> Table | None:
        is_known = self._positions is not None and self._analysis is not None and self._analysis.takes(0, length)
        return self._positions.table(length) if self._positions and is_known else None

    def _sees_later_tokens(self, cached: int, length: int) -> bool:
        """As the first tokens of a prefix language model do."""
        if self._analysis is not None and len(self._reach) < length:
            ahead = min(2 * length, self._max_length)
            ahead = ahead if self._analysis.takes(0, ahead) else length
            with contextlib.suppress(NoFixedCache, IndexError):
                masks = [mask for seen, mask in self._analysis.masks.items() if not seen.is_causal]
                self._reach = np.maximum.reduce([np.arange(ahead), *(mask.reach(ahead) for mask in masks)])
        return cached <= len(self._reach) and bool(self._reach[cached - 1] >= cached)


def run_once(model: Model, roles: Roles, ids: Array, past: int, others: Mapping[str, Array]) -> dict[str, Array]:
    constants = {name: value & (past > 0) if name == BRANCH else value for name, value in roles.constants.items()}
    return model.run({**{name: roles.make(name, ids, past) for name in roles.made}, **constants, **others})


def empty_cache(roles: Roles) -> dict[str, Array]:
    shapes = {name: tuple(0 if size == PAST else size for size in found.shape) for name, found in roles.cache.items()}
    if unknown := sorted({name for shape in shapes.values() for size in shape for name in dims.names_in(size)}):
        raise ValidationError(f"the model does not tell the sizes {unknown} of its cache; give them to load, in dims")
    return {name: np.zeros(dims.numbers(shape), roles.cache[name].data_type) for name, shape in shapes.items()}
