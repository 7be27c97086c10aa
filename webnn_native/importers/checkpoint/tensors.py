"""A checkpoint's tensors as they are stored, and the weights that they become when they are read."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...errors import NotSupportedError, OperationError
from ...ir.data_types import Array
from ...ir.weights import Decoded, Derived, Weight, content_key
from ...passes.analysis.constants import transpose_of
from . import encodings
from .mapped_file import MappedFile

_NAMES_SHOWN = 5


class Packed(NamedTuple):
    """The operands of `_matmul_packed`."""

    blocks: Weight
    scales: Weight
    bits: int


@dataclass(frozen=True, eq=False)
class Tensor:
    """Whole rows that lie one after another in a file."""

    file: MappedFile
    offset: int
    stored_shape: tuple[int, ...]
    encoding: str  # As safetensors and GGUF name it, such as "BF16" or "Q4_0".
    is_transposed: bool = False
    row_order: tuple[int, ...] = ()  # Where each row of a group is stored, if the rows of each group are shuffled.
    columns: tuple[int, int] | None = None  # The first stored column and how many, if it is not all of them.
    addend: float = 0.0  # The values of a vector are the stored ones plus this.

    @property
    def shape(self) -> tuple[int, ...]:
        shape = self.stored_shape if self.columns is None else (self.stored_shape[0], self.columns[1])
        return shape[::-1] if self.is_transposed else shape

    @property
    def nbytes(self) -> int:
        return encodings.byte_length(self.encoding, math.prod(self.stored_shape))

    def transposed(self) -> Tensor:
        return replace(self, is_transposed=not self.is_transposed)

    def rows(self, start: int, count: int) -> Tensor:
        assert self.columns is None and not self.row_order
        if self.is_transposed:
            return replace(self, columns=(start, count))
        offset = self.offset + start * (self.nbytes // self.shape[0])
        return replace(self, offset=offset, stored_shape=(count, *self.shape[1:]))

    def equals(self, other: Tensor) -> bool:
        return content_key(self.floats) == content_key(other.floats)

    @cached_property
    def floats(self) -> Weight:
        encoding, shape = self.encoding, self.stored_shape
        start, count = self.columns or (0, shape[-1])

        def decoded(raw: Array) -> Array:
            return encodings.decode(encoding, raw).reshape(-1, shape[-1])[:, start : start + count]

        weight = Decoded(decoded, f"{encoding} from column {start}", self._raw, (*shape[:-1], count))
        return transpose_of(weight) if self.is_transposed else weight

    @cached_property
    def packed(self) -> Packed | None:
        """The matrix with the bits that it has in the file, if a matmul can take those."""
        encoding = self.encoding
        if encoding not in encodings.PACKED_BITS or self.is_transposed:
            return None
        bits, blocks = encodings.PACKED_BITS[encoding], (self.shape[0], self.shape[1] // encodings.PACKED_BLOCK)
        shape = (*blocks, encodings.PACKED_BLOCK * bits // 8)
        return Packed(
            Derived(
                lambda raw: encodings.packed_values(encoding, raw), f"{encoding} values", [self._raw], shape, "uint8"
            ),
            Derived(
                lambda raw: encodings.packed_scales(encoding, raw), f"{encoding} scales", [self._raw], blocks, "float32"
            ),
            bits,
        )

    @cached_property
    def _raw(self) -> Weight:
        file, offset, size, order = self.file, self.offset, self.nbytes, list(self.row_order)
        shape = (self.stored_shape[0], size // self.stored_shape[0])
        raw = Weight(lambda: file.read(offset, size), (size,), "uint8")
        if not order:
            return raw
        grouped = (-1, len(order), shape[1])
        return Derived(
            lambda rows: rows.reshape(grouped).take(order, axis=1), f"rows {order} of {shape}", [raw], (size,), "uint8"
        )


class Tensors:
    """Hands out each tensor by its name in transformers, and knows which of them nobody has asked for."""

    def __init__(self, path: Path, found: Mapping[str, Tensor], stored_names: Mapping[str, str]) -> None:
        self._path, self._found, self._stored_names = path, found, stored_names
        self._used: set[str] = set()

    def __contains__(self, name: str) -> bool:
        return name in self._found

    def take(self, name: str, *shape: int) -> Tensor:
        if (tensor := self._found.get(name)) is None:
            raise OperationError(f"{self._path} lacks the tensor {name!r}, which its settings call for")
        stored_name = self._stored_names[name]
        if tensor.shape != shape:
            raise OperationError(
                f"{self._path}: the tensor {stored_name!r} has the shape {list(tensor.shape)}, "
                f"but the model's settings call for {list(shape)}"
            )
        if not encodings.is_decoded(tensor.encoding):
            raise NotSupportedError(
                f"{self._path}: the tensor {stored_name!r} is {tensor.encoding}, which is not implemented. "
                "Load the checkpoint that it was quantised from"
            )
        self._used.add(name)
        return tensor

    def vector(self, name: str, size: int) -> Array:
        tensor = self.take(name, size)
        return tensor.floats.array() + np.float32(tensor.addend)

    def unused(self) -> list[str]:
        return [name for name in self._found if name not in self._used]

    def check_all_used(self) -> None:
        if unused := [self._stored_names[name] for name in self.unused()]:
            more = f" and {len(unused) - _NAMES_SHOWN} more" if len(unused) > _NAMES_SHOWN else ""
            raise NotSupportedError(
                f"{self._path} has the tensors {unused[:_NAMES_SHOWN]}{more}, which a model of its family and settings "
                "does not use. Correct the settings or, if the model has layers of its own, export it to ONNX"
            )
