"""The header of a GGUF file: its keys, and where its tensors lie.

The `gguf` package has a reader too, but that makes two arrays for each token, which takes seconds for a vocabulary.
"""

import math
import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...errors import NotSupportedError, OperationError
from ..formats import is_gguf, why_unreadable
from . import encodings
from .layout import gguf_parts
from .mapped_file import MappedFile
from .tensors import Tensor

MAX_HEADER_BYTES = 256 << 20
MAX_ENTRIES = 1 << 16  # Of keys, and of tensors.
MAX_ITEMS = 1 << 22  # In all arrays together. The largest vocabularies have a quarter of that, with their merges.

_MAX_RANK = 4
_DEFAULT_ALIGNMENT = 32
_STRING, _ARRAY = 8, 9
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_LENGTH = struct.Struct("<Q")


class Header(NamedTuple):
    metadata: dict[str, Any]
    tensors: dict[str, Tensor]


def read_metadata(path: Path) -> dict[str, Any]:
    """The keys of a GGUF file, such as `tokenizer.ggml.tokens`, with Python's own numbers, strings and lists.

    Those of a split model are in its first file, and `path` may be any of them.
    """
    with _Reader(MappedFile(path.with_name(gguf_parts(path.name)[0]))) as reader:
        return reader.metadata(lambda key: True)


def read_header(file: MappedFile) -> Header:
    """All but the tokenizer's keys."""
    with _Reader(file) as reader:
        metadata = reader.metadata(lambda key: not key.startswith("tokenizer."))
        return Header(metadata, reader.tensors(metadata.get("general.alignment", _DEFAULT_ALIGNMENT)))


class _Reader:
    """Reads from the start of the file on. A `ValueError` inside it becomes an error that names the file."""

    def __init__(self, file: MappedFile) -> None:
        self._file, self._bytes = file, file.read(0, min(file.size, MAX_HEADER_BYTES)).data
        self._position = self._tensor_count = self._item_count = 0

    def __enter__(self) -> "_Reader":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, ValueError):
            raise OperationError(f"cannot read {self._file.path}: {error}") from error

    def metadata(self, is_wanted: Callable[[str], bool]) -> dict[str, Any]:
        self._check_format()
        self._tensor_count, count = self._count("tensors"), self._count("keys")
        found: dict[str, Any] = {}
        for _ in range(count):
            if (key := self._string()) in found:
                raise ValueError(f"it has the key {key[:200]!r} twice")
            found[key] = self._value(self._number("I"), is_wanted(key))
        return {key: value for key, value in found.items() if is_wanted(key)}

    def tensors(self, alignment: object) -> dict[str, Tensor]:
        if not isinstance(alignment, int) or alignment < 1 or alignment.bit_count() != 1:
            raise ValueError("general.alignment is not a power of two")
        entries = [self._tensor_entry() for _ in range(self._tensor_count)]
        start, found = self._position + -self._position % alignment, {}
        end = start
        for offset, name, shape, encoding in sorted(entries):
            if name in found:
                raise ValueError(f"it has the tensor {name!r} twice")
            if offset % alignment or start + offset < end:
                raise ValueError(f"the tensor {name!r} is misaligned, or overlaps another")
            found[name] = tensor = Tensor(self._file, start + offset, shape, encoding)
            if (end := tensor.offset + tensor.nbytes) > self._file.size:
                raise ValueError(f"it is cut short: the tensor {name!r} ends at byte {end} of {self._file.size}")
        return found

    def _check_format(self) -> None:
        if not is_gguf(head := bytes(self._bytes[:64])):
            raise ValueError(why_unreadable(head, "GGUF") or "it is not a GGUF file")
        self._take(4)
        if (version := self._number("I")) not in (2, 3):
            kind = "big-endian GGUF" if version in (2 << 24, 3 << 24) else f"version {version} of GGUF"
            raise NotSupportedError(
                f"{self._file.path}: {kind} is not implemented. Convert the model again with a current llama.cpp"
            )

    def _tensor_entry(self) -> tuple[int, str, tuple[int, ...], str]:
        name, rank = self._string()[:200], self._number("I")
        if not 1 <= rank <= _MAX_RANK:
            raise ValueError(f"the tensor {name!r} has {rank} dimensions")
        shape = tuple(self._number("Q") for _ in range(rank))[::-1]
        number, offset = self._number("I"), self._number("Q")
        if (encoding := encodings.gguf_encoding(number)) is None:
            raise NotSupportedError(
                f"{self._file.path}: the tensor {name!r} has the type {number}, which the gguf package does not know. "
                "Upgrade that package, or take a file of another type"
            )
        if not math.prod(shape) or shape[-1] % encodings.block_of(encoding)[0]:
            raise ValueError(f"the tensor {name!r} of shape {list(shape)} is not made of {encoding} blocks")
        return offset, name, shape, encoding

    def _value(self, kind: int, is_wanted: bool) -> Any:
        if kind != _ARRAY:
            return self._string() if kind == _STRING else self._number(self._code(kind))
        kind, count = self._number("I"), self._number("Q")
        self._item_count += count
        if self._item_count > MAX_ITEMS:
            raise ValueError(f"its arrays have more than {MAX_ITEMS} items")
        if kind == _STRING:
            return self._strings(count, is_wanted)
        item = np.dtype(f"<{self._code(kind)}")
        stored = self._take(count * item.itemsize)
        return np.frombuffer(stored, item).tolist() if is_wanted else None

    def _strings(self, count: int, is_wanted: bool) -> list[str]:
        """A start spends most of its reading here, so the loop makes no call of ours."""
        data, position, length_at, found = self._bytes, self._position, _LENGTH.unpack_from, []
        last_start = len(data) - _LENGTH.size
        for _ in range(count):
            if position > last_start:
                raise self._past_the_end()
            start = position + 8
            position = start + length_at(data, position)[0]
            if is_wanted:
                found.append(str(data[start:position], "utf-8", "replace"))
        self._take(position - self._position)
        return found

    def _string(self) -> str:
        return str(self._take(self._number("Q")), "utf-8", "replace")

    def _count(self, what: str) -> int:
        if (count := self._number("Q")) > MAX_ENTRIES:
            raise ValueError(f"it says that it has {count} {what}, and the limit is {MAX_ENTRIES}")
        return count

    def _code(self, kind: int) -> str:
        if kind not in _NUMBERS:
            raise ValueError("it has an array of arrays" if kind == _ARRAY else f"a key has the unknown type {kind}")
        return _NUMBERS[kind]

    def _number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self._take(struct.calcsize(f"<{code}")))[0]

    def _take(self, size: int) -> memoryview:
        start, self._position = self._position, self._position + size
        if self._position > len(self._bytes):
            raise self._past_the_end()
        return self._bytes[start : self._position]

    def _past_the_end(self) -> ValueError:
        if self._file.size > MAX_HEADER_BYTES:
            return ValueError(f"its header is damaged, or larger than {MAX_HEADER_BYTES >> 20} MiB")
        return ValueError("it is cut short, or its header is damaged")
