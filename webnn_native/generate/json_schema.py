"""Keeps a text to JSON that fits a schema, by llguidance's masks of the tokens that may come next."""

from __future__ import annotations

import contextlib
import json
import re
import threading
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import llguidance
import numpy as np

from ..errors import OperationError
from ..ir.data_types import Array
from .schema_text import schema_text
from .tokenizer import Tokenizer

_Result = TypeVar("_Result")

_STACK_BYTES = 128 << 20  # Each of a schema's parts takes up to 4 KiB. Pages that are not reached cost nothing.
_STACK_SIZE_LOCK = threading.Lock()
_SPECIAL = b"\xff"  # Begins the bytes of a token that is no text.
_SEVERAL_KEYS = re.compile(r'"minProperties": ?(?:[2-9]|1\d)')


class Vocabulary:
    """The tokens as llguidance takes them. They have the bytes that the detokenizer gives, whatever the tokenizer."""

    def __init__(self, tokenizer: Tokenizer, ends: Collection[int]) -> None:
        self._ends = sorted(ends)
        pieces = _Pieces(tokenizer, ends)
        slices = llguidance.LLTokenizer.json_slices()
        self._native = llguidance.LLTokenizer(llguidance.TokenizerWrapper(pieces), slices=slices)
        # With free white space a model can go on adding it for ever.
        space = " " * (b" " in pieces.tokens)
        self._form: Any = {"whitespace_flexible": False, "item_separator": f",{space}", "key_separator": f":{space}"}

    def constraint(self, schema: object) -> JsonConstraint:
        text = schema_text(schema)
        grammar = llguidance.LLMatcher.grammar_from_json_schema(text, overrides=self._form)
        limits = llguidance.LLParserLimits(verbose_errors=False)
        matcher = _on_a_deep_stack(lambda: llguidance.LLMatcher(self._native, grammar, log_level=0, limits=limits))
        if matcher.is_error():
            raise ValueError(f"json_schema cannot be used: {_reason(matcher)}")
        return JsonConstraint(matcher, self._ends, self._native, counts_keys=bool(_SEVERAL_KEYS.search(text)))


class JsonConstraint:
    def __init__(
        self, matcher: llguidance.LLMatcher, ends: list[int], vocabulary: llguidance.LLTokenizer, counts_keys: bool
    ) -> None:
        self._matcher, self._ends, self._vocabulary, self._counts_keys = matcher, ends, vocabulary, counts_keys
        self._tokens: list[int] = []

    def copy(self) -> JsonConstraint:
        """Of one that has no tokens yet."""
        return JsonConstraint(self._matcher.deep_copy(), self._ends, self._vocabulary, self._counts_keys)

    @property
    def is_valid(self) -> bool:
        """Whether the text may end here."""
        return self._matcher.is_accepting()

    @property
    def is_closed(self) -> bool:
        """Whether it has to."""
        return self._matcher.is_stopped()

    def masked(self, logits: Array) -> Array:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        is_allowed = np.unpackbits(bits, count=len(logits), bitorder="little").view(bool)
        is_allowed[self._vocabulary.eos_token :] = False
        if self.is_valid:
            is_allowed[[token for token in self._ends if token < len(logits)]] = True
        if not is_allowed.any():
            raise OperationError("the model has no token with which the JSON could go on to fit json_schema")
        return np.where(is_allowed, logits, -np.inf)

    def add(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()
        self._tokens.append(token)
        if self._counts_keys and self.is_closed:
            json.loads(self._vocabulary.decode_bytes(self._tokens), object_pairs_hook=_check_distinct)

    def _check(self) -> None:
        if self._matcher.is_error():
            raise OperationError(f"the JSON cannot go on to fit json_schema: {_reason(self._matcher)}")


class _Pieces:
    """What `TokenizerWrapper` reads. Its end token is an extra one, since a model may have several or none."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, ends: Collection[int]) -> None:
        self._tokenizer, self.eos_token_id = tokenizer, tokenizer.size
        texts = [token for token in range(tokenizer.size) if token not in ends and tokenizer.has_text(token)]
        self.tokens = [_SPECIAL + b"<[%d]>" % token for token in range(tokenizer.size + 1)]
        before = tokenizer.id_of("a")
        for token in texts:
            self.tokens[token] = tokenizer.bytes_of(token, token if before is None else before) or self.tokens[token]
        self._by_bytes = {self.tokens[token]: token for token in texts}
        self._longest = max(map(len, self._by_bytes), default=0)

    def __call__(self, text: bytes | str) -> list[int]:
        """The tokens of a part that the schema fixes. It is inside a text, so it must not gain a space."""
        data = text.encode() if isinstance(text, str) else text
        with contextlib.suppress(ValueError):
            ids = self._tokenizer.encode(data.decode(), add_special_tokens=False)
            if b"".join(self.tokens[token] for token in ids) == data:
                return ids
        ids, start = [], 0
        while start < len(data):
            ends = range(min(start + self._longest, len(data)), start, -1)
            if (end := next((end for end in ends if data[start:end] in self._by_bytes), None)) is None:
                break
            ids.append(self._by_bytes[data[start:end]])
            start = end
        return ids


def _check_distinct(pairs: list[tuple[str, Any]]) -> None:
    """A grammar cannot tell that a key has come before, so it counts that again."""
    if len(dict(pairs)) < len(pairs):
        raise OperationError("the model has repeated a key, so the JSON may not fit minProperties in json_schema")


def _on_a_deep_stack(function: Callable[[], _Result]) -> _Result:
    """llguidance follows references by recursion, and a long chain of them would overflow an ordinary stack."""
    with ThreadPoolExecutor(1) as pool:
        with _STACK_SIZE_LOCK:
            before = threading.stack_size(_STACK_BYTES)
            try:
                result = pool.submit(function)
            finally:
                threading.stack_size(before)
        return result.result()


def _reason(matcher: llguidance.LLMatcher) -> str:
    reason = " ".join(matcher.get_error().removesuffix("<non-verbose/>").split())
    return "no token fits here" if reason.startswith("NoExtension") else reason[:500]
