"""A `tokenizer.json`, read with either major release of `tokenizers`: transformers and fastembed still need 0.x."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..errors import NotSupportedError
from .options import UsageError


class Tokenizer:
    """It never pads or truncates, whatever the file says."""

    def __init__(self, path: Path) -> None:
        try:
            import tokenizers
        except ImportError as error:
            raise NotSupportedError(f'this command needs: pip install "webnn-native[generate]" ({error})') from error
        try:
            found: Any = tokenizers.Tokenizer.from_str(path.read_text("utf-8-sig"))
            if hasattr(found, "compile"):
                found.padding = found.truncation = None
                found = found.compile()
            else:
                found.no_padding()
                found.no_truncation()
        except Exception as error:  # The library raises a plain Exception.
            raise UsageError(f"cannot read the tokenizer {path}: {error}") from error
        self._tokenizer = found

    def encode(self, text: str) -> list[int]:
        return [int(token) for token in self._tokenizer.encode(without_surrogates(text)).ids]

    def stream(self, prompt: list[int]) -> Callable[[int], str | None]:
        """A function from each next token to the text that it completes, if any."""
        if hasattr(self._tokenizer, "decode_stream"):
            return self._tokenizer.decode_stream(prompt, skip_special_tokens=True).step
        from tokenizers.decoders import DecodeStream

        stream: Any = DecodeStream(prompt, skip_special_tokens=True)
        return lambda token: stream.step(self._tokenizer, token)

    def special_tokens(self) -> list[int]:
        return [token for token, added in self._tokenizer.get_added_tokens_decoder().items() if added.special]


def without_surrogates(text: str) -> str:
    """An argument that was not valid in the terminal's encoding has them, and the library refuses them."""
    return text.encode(errors="replace").decode()
