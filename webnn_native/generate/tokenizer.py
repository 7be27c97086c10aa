"""A model's tokenizer, on either major release of `tokenizers`: transformers and fastembed still need 0.x."""

from __future__ import annotations

import contextlib
import functools
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..errors import OperationError
from ..model import Model
from .gguf_tokenizer import describe_tokenizer
from .model_files import ModelFiles, TokenizerName, find_files, read_text

_REPLACEMENT = "\N{REPLACEMENT CHARACTER}"
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
# Byte-level BPE spells a byte as itself if that is printable, and else as the next character from U+0100 on.
_PRINTABLE = {byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")}
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + index): byte for index, byte in enumerate(sorted(set(range(256)) - _PRINTABLE))
}


class Tokenizer:
    """From the text of a `tokenizer.json`. It never pads or truncates, whatever that says."""

    def __init__(self, description: str, name: object) -> None:
        import tokenizers

        try:
            found: Any = tokenizers.Tokenizer.from_str(description)
            self._is_byte_level = type(found.decoder).__name__ == "ByteLevel"
            if hasattr(found, "compile"):
                found.padding = found.truncation = None
                found = found.compile()
                added = found.added_tokens
            else:
                found.no_padding()
                found.no_truncation()
                added = found.get_added_tokens_decoder()
        except Exception as error:  # The library raises a plain Exception.
            raise OperationError(f"cannot read the tokenizer {name}: {error}") from error
        self._tokenizer, self._added = found, frozenset(added)
        self.special_tokens: dict[int, str] = {token: one.content for token, one in added.items() if one.special}

    @functools.cached_property
    def size(self) -> int:
        """One more than the highest id."""
        return max(self._tokenizer.get_vocab().values(), default=-1) + 1

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """A text that begins with the start token does not get a second one."""
        text = text.encode(errors="replace").decode()  # An argument in the wrong encoding has lone surrogates.
        try:
            ids = list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)
        except Exception as error:  # As for an unknown word, where no token stands for one.
            raise ValueError(f"the tokenizer cannot encode this text: {error}") from error
        is_doubled = add_special_tokens and len(ids) > 1 and ids[0] == ids[1] and ids[:1] == self.encode("")[:1]
        return ids[1:] if is_doubled else ids

    def id_of(self, token: str) -> int | None:
        return self._tokenizer.token_to_id(token.encode(errors="replace").decode())

    def spelling(self, token: int) -> str | None:
        """As the vocabulary has it. A model may have more logits than there are tokens."""
        return self._tokenizer.id_to_token(token)

    def has_text(self, token: int) -> bool:
        return token not in self.special_tokens and self.spelling(token) is not None

    def bytes_of(self, token: int, after: int | None) -> bytes:
        """What a token adds to a text that ends with the token `after`, or that is empty. Both must have text.

        It may be a part of a character, which the library gives no way to read.
        """
        if self._is_byte_level and token not in self._added:
            with contextlib.suppress(KeyError):
                return bytes(map(_BYTE_OF.__getitem__, self._tokenizer.id_to_token(token)))
        decode = self._tokenizer.decode
        if _REPLACEMENT in (text := decode([token])):
            spelling = self._tokenizer.id_to_token(token)
            if found := _BYTE_TOKEN.fullmatch(spelling):
                return bytes.fromhex(found[1])
            if _BYTE_OF.keys() >= set(spelling):
                return bytes(map(_BYTE_OF.__getitem__, spelling))
        if after is None:
            return text.encode()
        if after == token or _REPLACEMENT in (before := decode([after])):
            after, before = token, text
        return decode([after, token])[len(before) :].encode()


def find_tokenizer(model: Model, tokenizer: TokenizerName = None) -> Tokenizer:
    """The one that `tokenizer` names, as a file, a folder or a repository, or else the one that came with the model."""
    return tokenizer_in(find_files(model, tokenizer)[0])


def tokenizer_in(files: ModelFiles) -> Tokenizer:
    assert files.tokenizer is not None
    if files.gguf is not None:
        return Tokenizer(json.dumps(describe_tokenizer(files.gguf, files.tokenizer)), files.tokenizer)
    return read_tokenizer(files.tokenizer, files.tokenizer_settings().get("added_tokens_decoder"))


def read_tokenizer(path: Path, added: object = None) -> Tokenizer:
    """`added` has the tokens of a tokenizer_config.json, by id. As in transformers, they join those of the file."""
    if (description := read_text(path)) is None:
        raise OperationError(f"cannot read the tokenizer {path}: there is no such file")
    tokenizer = Tokenizer(description, path)
    missing = [
        dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False) | token | {"id": int(key)}
        for key, token in (added.items() if isinstance(added, Mapping) else ())
        if key.isdecimal() and len(key) < 10 and isinstance(token, dict) and tokenizer.spelling(int(key)) is None
    ]
    if not missing:
        return tokenizer
    content = json.loads(description)
    content["added_tokens"] = [*content.get("added_tokens", ()), *sorted(missing, key=lambda token: token["id"])]
    return Tokenizer(json.dumps(content), path)
