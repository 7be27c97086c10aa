"""How numbers are stored in a checkpoint: as plain floats, or in GGUF's blocks."""

import functools

import numpy as np

from ...ir.data_types import Array

# Each block of these is a float16 scale, and then 32 integers.
PACKED_BITS = {"Q4_0": 4, "Q8_0": 8}
PACKED_BLOCK = 32

_PLAIN = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2"}
# GGUF's numbers for the types that need no import of `gguf`, which would slow the start.
_COMMON = {0: "F32", 1: "F16", 2: "Q4_0", 8: "Q8_0", 28: "F64", 30: "BF16"}


def gguf_encoding(number: int) -> str | None:
    if number in _COMMON:
        return _COMMON[number]
    from gguf import GGMLQuantizationType

    return next((kind.name for kind in GGMLQuantizationType if kind == number), None)


@functools.cache
def block_of(encoding: str) -> tuple[int, int]:
    """The numbers in a block, and its bytes."""
    if encoding in _PLAIN:
        return 1, np.dtype(_PLAIN[encoding]).itemsize
    if encoding in PACKED_BITS:
        return PACKED_BLOCK, 2 + PACKED_BLOCK * PACKED_BITS[encoding] // 8
    from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

    return GGML_QUANT_SIZES[GGMLQuantizationType[encoding]]


def byte_length(encoding: str, count: int) -> int:
    numbers, size = block_of(encoding)
    return count // numbers * size


@functools.cache
def is_decoded(encoding: str) -> bool:
    if encoding in _PLAIN or encoding in PACKED_BITS:
        return True
    try:
        decode(encoding, np.zeros(block_of(encoding)[1], np.uint8))
    except (KeyError, NotImplementedError):
        return False
    return True


def decode(encoding: str, raw: Array) -> Array:
    """The float32 values of whole blocks."""
    if encoding == "BF16":  # It is the high half of a float32.
        return np.left_shift(raw.view(_PLAIN[encoding]), 16, dtype=np.uint32).view(np.float32)
    if encoding in _PLAIN:
        return np.require(raw.view(_PLAIN[encoding]), np.float32, "A")
    import gguf

    numbers, size = block_of(encoding)
    # It converts 16 rows at a time, so long rows are faster, and short ones take less memory.
    count = raw.size // size
    in_a_row = np.gcd(count, max(1, 4096 // numbers))
    with np.errstate(all="ignore"):
        return gguf.dequantize(raw.reshape(-1, in_a_row * size), gguf.GGMLQuantizationType[encoding])


def packed_scales(encoding: str, raw: Array) -> Array:
    return raw.reshape(-1, block_of(encoding)[1])[:, :2].view("<f2").astype(np.float32)


def packed_values(encoding: str, raw: Array) -> Array:
    """Each block's integers as `_matmul_packed` takes them: unsigned, and in order from the low end of each byte."""
    values = raw.reshape(-1, block_of(encoding)[1])[:, 2:]
    if encoding == "Q8_0":
        return values ^ np.uint8(0x80)
    # GGUF has a block's first 16 integers in the low halves of its bytes, and the others in the high halves.
    pairs, result = np.ascontiguousarray(values).view("<u2"), np.empty((len(values), 2, 8), np.uint8)
    result[:, 0] = pairs & 0x0F | pairs >> 4 & 0xF0
    result[:, 1] = pairs >> 4 & 0x0F | pairs >> 8 & 0xF0
    return result
