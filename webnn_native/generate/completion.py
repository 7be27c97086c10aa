"""One text as it is made. It has all its own state, so any cache that is given its tokens can go on with it."""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING

import numpy as np

from ..errors import OperationError
from ..ir.data_types import Array
from .detokenizer import Detokenizer
from .options import Request
from .speculation import Drafter

if TYPE_CHECKING:
    from .json_schema import JsonConstraint


class Completion:
    def __init__(
        self,
        prompt: list[int],
        request: Request,
        max_length: int,
        ends: Collection[int],
        detokenizer: Detokenizer,
        constraint: JsonConstraint | None,
    ) -> None:
        self.ids, self._prompt_length = prompt, len(prompt)
        self.drafter = Drafter(self.ids) if request.speculate else None
        self.is_done = False
        self.limit_reached: str | None = None  # The name of the one that cut the text short.
        self._end = min(len(prompt) + request.max_new_tokens, max_length)
        self._limit = "max_new_tokens" if len(prompt) + request.max_new_tokens <= max_length else "max_length"
        self._ends, self._detokenizer, self._constraint = ends, detokenizer, constraint
        self._sampler, self._penalty = request.sampling.sampler(), float(request.sampling.repetition_penalty)
        self._seen = np.unique(prompt) if self._penalty != 1 else None
        self._pieces: list[str] = []
        if not self.tokens_left:
            self._run_out()

    @property
    def new_tokens(self) -> int:
        return len(self.ids) - self._prompt_length

    @property
    def tokens_left(self) -> int:
        return self._end - len(self.ids)

    def take_pieces(self) -> list[str]:
        """The text since the last call."""
        pieces, self._pieces = self._pieces, []
        return [piece for piece in pieces if piece]

    def advance(self, logits: Array) -> int:
        """Choose the token after `ids` from its logits, and add it unless it is an end token."""
        token = self._choose(logits)
        if token in self._ends:
            self._finish(is_cut=False)
            return token
        self.ids.append(token)
        self._pieces.append(self._detokenizer.add(token))
        if self._seen is not None and token not in self._seen:
            self._seen = np.append(self._seen, token)
        if self._constraint is not None:
            self._constraint.add(token)
        if self._detokenizer.is_stopped or (self._constraint is not None and self._constraint.is_closed):
            self._finish(is_cut=False)
        elif not self.tokens_left:
            self._run_out()
        return token

    def _choose(self, logits: Array) -> int:
        if self._seen is not None:
            logits, seen = logits.astype(np.float32), self._seen[self._seen < len(logits)]
            with np.errstate(over="ignore"):
                scores = logits[seen].astype(np.float64)
                logits[seen] = np.where(scores < 0, scores * self._penalty, scores / self._penalty)
        if self._constraint is not None:
            logits = self._constraint.masked(logits)
        try:
            return self._sampler.choose(logits)
        except ValueError as error:
            raise OperationError(str(error)) from error

    def _run_out(self) -> None:
        if self._constraint is not None and not self._constraint.is_valid:
            raise OperationError(f"the JSON is not complete after {self.new_tokens} tokens; raise {self._limit}")
        self.limit_reached = self._limit
        self._finish(is_cut=True)

    def _finish(self, *, is_cut: bool) -> None:
        self._pieces.append(self._detokenizer.finish(is_cut=is_cut))
        self.is_done = True
        if self._constraint is not None and self._detokenizer.is_stopped:
            raise OperationError("a stop string ended the text inside its JSON")
