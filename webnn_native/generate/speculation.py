"""Guesses of the next tokens, from where the end of the text came before: prompt lookup."""

import itertools
from collections.abc import Sequence

MOST_GUESSES = 15  # With the last token they fill a step of 16, a width that the decoder has anyway.
_FEWEST_GUESSES = 3
_NGRAM = 3
_FIRST_MATCH, _MATCH_PER_LOSS = 8, 3  # Shorter matches are common in ordinary answers, and seldom go on.
_PLACES_TRIED, _LONGEST_COMPARED = 8, 32

# The unit of these is the time of a step of one token.
_COST = 2.0  # What a step with guesses takes beyond that.
_MOST_SAVINGS = 12.0
_FORGIVEN_PER_STEP = 0.01


class Drafter:
    """Follows a text that only grows. Following is free and checking is not, so it guesses only after a long match.

    It keeps the balance of what its guesses have saved and cost. In credit a short match is enough, and each loss makes
    it wait for a longer one.
    """

    def __init__(self, ids: Sequence[int]) -> None:
        self._ids, self._prompt_length = ids, len(ids)
        self._places: dict[tuple[int, ...], list[int]] = {}  # For each n-gram, where the tokens after it are.
        self._indexed, self._followed = _NGRAM, len(ids)
        self._source = self._matched = 0  # The `_matched` tokens before `_source` are those at the end.
        self._balance = 0.0

    def guess(self, most: int) -> list[int]:
        self._follow()
        if most < _FEWEST_GUESSES or self._matched < self._match_needed():
            self._balance = min(self._balance + _FORGIVEN_PER_STEP, max(self._balance, 0))
            return []
        ahead = self._ids[self._source : self._source + MOST_GUESSES]
        return list(itertools.islice(itertools.cycle(ahead), min(most, MOST_GUESSES)))

    def record(self, right: int) -> None:
        """How many of the last guesses were."""
        self._balance = min(self._balance + right - _COST, _MOST_SAVINGS)

    def _match_needed(self) -> float:
        return _NGRAM if self._balance >= 2 * _COST else _FIRST_MATCH - _MATCH_PER_LOSS * min(self._balance, 0)

    def _follow(self) -> None:
        ids, end = self._ids, len(self._ids)
        new, self._followed = ids[self._followed :], end
        if self._matched and ids[self._source : self._source + len(new)] == new:
            self._source, self._matched = self._source + len(new), self._matched + len(new)
            return
        for place in range(self._indexed, end):
            self._places.setdefault(tuple(ids[place - _NGRAM : place]), []).append(place)
        self._indexed = max(self._indexed, end)
        places = self._places.get(tuple(ids[-_NGRAM:]), [])[-_PLACES_TRIED:]
        matched, self._source = max(((self._match_before(place), place) for place in places), default=(0, 0))
        # A chat's turns all begin alike, which says little about how they go on.
        self._matched = min(matched, end - self._prompt_length + _NGRAM)

    def _match_before(self, place: int) -> int:
        ids, most = self._ids, min(place, _LONGEST_COMPARED)
        return next((back for back in range(_NGRAM, most) if ids[place - 1 - back] != ids[-1 - back]), most)
