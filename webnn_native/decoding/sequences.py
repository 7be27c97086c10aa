"""Several sequences of one language model, each with its KV cache."""

from collections.abc import Mapping, Sequence

import numpy as np

from ..ir.data_types import Array
from ..model import Model
from ..placement import Placement
from .engine import Chunk, Engine
from .engines import engines_of
from .given import checked, completed
from .parts import NoFixedCache
from .roles import find_roles


class Sequences:
    """`count` slots, each of which holds up to `max_length` tokens. It is for one thread at a time.

    A call that fails or is interrupted leaves every slot with the tokens that it had.
    """

    def __init__(
        self, model: Model, *, max_length: int, count: int = 1, cache: Mapping[str, str] | None = None
    ) -> None:
        self._model, self._max_length = model, max_length
        self._factory = engines_of(model, find_roles(model._name, model.inputs, model.outputs, cache))
        self._roles = self._factory.roles
        self._engines: list[Engine] = []  # One for all slots or one for each, once the model has all its inputs.
        self._given: dict[str, Array] = {}
        self._complete: dict[str, Array] = {}
        self._tokens: list[list[int]] = [[] for _ in range(count)]
        self._cached = [0] * count  # How many of each slot's tokens are in its cache.
        if self._roles.zero_state.issuperset(self._roles.given):
            self.give({})

    @property
    def rewinds_cheaply(self) -> bool:
        """Whether several tokens can be scored in one step, and taken back at no cost."""
        return all(engine.rewinds_cheaply for engine in self._engines)

    @property
    def placement(self) -> Placement:
        sites, note = self._engines[0].sites() if self._engines else [], self._factory.note
        return Placement((origin, site.noting(note) if note else site) for origin, site in sites)

    @property
    def vocabulary(self) -> int | None:
        """How many tokens the model scores, if it declares that."""
        return self._roles.vocabulary

    def tokens(self, slot: int) -> Sequence[int]:
        return self._tokens[slot]

    def give(self, inputs: object) -> None:
        """Replace some of the model's other inputs, for all slots."""
        new = checked(self._model, self._roles, inputs)
        if self._engines and not new:
            return
        # A token that was appended belongs with the inputs that it came from.
        if waiting := {slot: () for slot, tokens in enumerate(self._tokens) if self._cached[slot] < len(tokens)}:
            self.feed(waiting)
        given = {name: self._complete[name] for name in self._roles.zero_state if self._engines} | self._given | new
        complete = completed(self._model, self._roles, given)
        with self._model._context._lost_with_the_device():
            for engine in self._engines:
                engine.give(complete)
            if not self._engines:
                self._engines = self._factory.start(self._model, self._max_length, len(self._tokens), complete)
        self._given, self._complete = given, complete

    def feed(self, new: Mapping[int, Sequence[int]], *, every: bool = False) -> dict[int, Array]:
        """Add tokens. For each slot it gives the logits after the last as one row, or after `every` one.

        The next call may overwrite them. With no new tokens, a slot's last one runs again.
        """
        self._model._live()
        for slot, ids in new.items():
            self.check(slot, ids)
        if not self._engines:
            self.give({})
        lengths = {slot: len(self._tokens[slot]) for slot in new}
        try:
            with self._model._context._lost_with_the_device():
                try:
                    return self._feed(new, every)
                except NoFixedCache as obstacle:
                    self._take_back(lengths)
                    self._cached = [0] * len(self._tokens)
                    start = self._factory.as_written
                    self._engines = start(self._model, self._max_length, len(self._tokens), self._complete, obstacle)
                    return self._feed(new, every)
        except BaseException:
            self._take_back(lengths)
            raise

    def check(self, slot: int, ids: Sequence[int]) -> None:
        """Raises what `feed` would for too few or too many tokens."""
        if len(ids) and not 0 <= min(ids) <= max(ids) < 2**31:
            raise IndexError(f"ids must be the numbers of tokens; got {min(ids) if min(ids) < 0 else max(ids)}")
        if (held := len(self._tokens[slot])) + len(ids) > self._max_length:
            raise ValueError(f"{len(ids)} tokens after {held} are more than max_length, {self._max_length}")
        if not held + len(ids):
            raise ValueError("the decoder holds no tokens yet, so ids must have at least one")

    def append(self, slot: int, token: int) -> None:
        """Add a token without running it, until logits are asked for."""
        self._tokens[slot].append(token)

    def truncate(self, slot: int, length: int) -> None:
        self._cached[slot] = min(self._cached[slot], length)
        del self._tokens[slot][length:]

    def copy(self, source: int, target: int, length: int) -> None:
        """Make a slot the first `length` tokens of another. Where slots share no cache, it stays as it is."""
        if self._engines and self._engines[0].count > 1 and length <= self._cached[source]:
            self.truncate(target, 0)
            self._engines[0].copy(source, target, length)
            self._tokens[target], self._cached[target] = self._tokens[source][:length], length

    def _take_back(self, lengths: Mapping[int, int]) -> None:
        for slot, length in lengths.items():
            self.truncate(slot, length)

    def _feed(self, new: Mapping[int, Sequence[int]], every: bool) -> dict[int, Array]:
        logits: dict[int, Array] = {}
        chunks: dict[int, dict[int, Chunk]] = {}  # By the first slot of their engine.
        share = self._engines[0].count
        for slot, ids in new.items():
            engine, (first, sequence) = self._engines[slot // share], (slot - slot % share, slot % share)
            held, length = self._tokens[slot], len(self._tokens[slot]) + len(ids)
            past = engine.reusable(sequence, min(self._cached[slot], length - 1), length)
            chunk = Chunk(np.array([*held[past:], *ids], np.int64), past)
            if every and len(chunk.ids) > 1 and not (past == len(held) and engine.scores_at_once(chunk)):
                logits[slot] = np.concatenate([self._feed({slot: [token]}, False)[slot].copy() for token in ids])
            else:
                chunks.setdefault(first, {})[sequence] = chunk
                self._cached[slot] = past
        for first, own in chunks.items():
            for sequence, rows in self._engines[first // share].feed(own, every).items():
                slot = first + sequence
                self._tokens[slot] += map(int, new[slot])
                logits[slot], self._cached[slot] = rows, len(self._tokens[slot])
        return logits
