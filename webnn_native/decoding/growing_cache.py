"""Runs a decoder as it is written, for one whose cache cannot be kept in fixed memory."""

from collections.abc import Mapping

import numpy as np

from ..errors import ValidationError
from ..ir import dims
from ..ir.data_types import Array
from ..ir.graph import Origin
from ..model import Model
from ..placement import Site
from .roles import BRANCH, PAST, Roles

_WIDEST = 256


class GrowingCache:
    """Each run of the model returns a new cache, which the next run is given."""

    def __init__(self, model: Model, roles: Roles, why: str) -> None:
        self._model, self._roles, self._why = model, roles, why
        self._given: Mapping[str, Array] = {}
        self._cache = empty_cache(roles)

    def sites(self) -> list[tuple[Origin, Site]]:
        note = f"the cache is copied at each step: {self._why}"
        return [(origin, site.noting(note)) for origin, site in self._model.placement._sites]

    def give(self, inputs: Mapping[str, Array]) -> None:
        self._given = inputs

    def feed(self, ids: Array, past: int) -> Array:
        roles = self._roles
        cache = {
            name: array[(slice(None),) * roles.cache[name].shape.index(PAST) + (slice(past),)]
            for name, array in self._cache.items()
        }
        while True:
            # The branch that continues a cache may have been traced with one token, and so without a causal mask.
            count = _WIDEST if roles.takes_chunks and not (past and BRANCH in roles.constants) else 1
            chunk, ids = ids[:count], ids[count:]
            results = run_once(self._model, roles, chunk, past, {**self._given, **cache})
            cache, past = {name: results[found.output] for name, found in roles.cache.items()}, past + len(chunk)
            if not len(ids):
                self._cache, logits = cache, results[roles.logits]
                return logits.reshape(-1, logits.shape[-1])[-1]


def run_once(model: Model, roles: Roles, ids: Array, past: int, others: Mapping[str, Array]) -> dict[str, Array]:
    constants = {name: value & (past > 0) if name == BRANCH else value for name, value in roles.constants.items()}
    return model.run({**{name: roles.make(name, ids, past) for name in roles.made}, **constants, **others})


def empty_cache(roles: Roles) -> dict[str, Array]:
    shapes = {name: tuple(0 if size == PAST else size for size in found.shape) for name, found in roles.cache.items()}
    if unknown := sorted({name for shape in shapes.values() for size in shape for name in dims.names_in(size)}):
        raise ValidationError(f"the model does not tell the sizes {unknown} of its cache; give them to load, in dims")
    return {name: np.zeros(dims.numbers(shape), roles.cache[name].data_type) for name, shape in shapes.items()}
