"""From tokens to text as they come, in whole characters and without stop strings."""

import codecs
from collections.abc import Collection, Sequence

from .tokenizer import Tokenizer


class Detokenizer:
    """The text that tokens add to `before`. Each takes the same time, however long the text is."""

    def __init__(self, tokenizer: Tokenizer, before: Sequence[int], stops: Collection[str] = ()) -> None:
        self._tokenizer, self._stops = tokenizer, stops
        self._last = next(filter(tokenizer.has_text, reversed(before)), None)
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""  # It may yet turn out to be a stop string.
        self.is_stopped = False

    def add(self, token: int) -> str:
        if not self._tokenizer.has_text(token):
            if self._tokenizer.special_tokens.get(token) not in self._stops:
                return ""
            rest, self.is_stopped = self.finish(is_cut=False), True
            return rest
        piece, self._last = self._tokenizer.bytes_of(token, self._last), token
        return self._release(self._characters.decode(piece), is_last=False)

    def finish(self, *, is_cut: bool) -> str:
        """What was held back. A text that a limit cut short loses the character that it was in the middle of."""
        return "" if self.is_stopped else self._release("" if is_cut else self._characters.decode(b"", True), True)

    def _release(self, new: str, is_last: bool) -> str:
        """The stop string that begins first wins, so the text does not depend on how tokens divide it."""
        if not self._stops:
            return new
        text = self._held + new
        found = min((index for stop in self._stops if (index := text.find(stop)) >= 0), default=len(text))
        begun = len(text) if is_last else min(_where_begun(stop, text) for stop in self._stops)
        self.is_stopped = found < len(text) and found <= begun
        self._held = "" if self.is_stopped else text[begun:]
        return text[: min(found, begun)]


def _where_begun(stop: str, text: str) -> int:
    """Where the longest end of `text` begins that more text could make into `stop`."""
    index = text.find(stop[0], max(len(text) - len(stop) + 1, 0))
    while index >= 0 and not stop.startswith(text[index:]):
        index = text.find(stop[0], index + 1)
    return len(text) if index < 0 else index
