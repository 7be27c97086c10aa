"""Takes the weights out of a serialised model before protobuf sees it, which would copy each of them twice."""

from collections.abc import Callable, Iterator

# Field numbers: ModelProto.graph, GraphProto.initializer and TensorProto.raw_data.
_GRAPH, _INITIALIZER, _RAW_DATA = 7, 5, 9
_VARINT, _FIXED_64, _SIZED, _FIXED_32 = 0, 1, 2, 5


def without_raw_data(model: memoryview) -> tuple[bytes, list[memoryview | None]]:
    """The model less its initializers' raw data, and a view of that for each of them. Raises `ValueError`."""
    raw_data: list[memoryview | None] = []

    def take(data: memoryview) -> bytes:
        raw_data[-1] = data
        return b""

    def strip_tensor(tensor: memoryview) -> bytes:
        raw_data.append(None)
        return _rewritten(tensor, _RAW_DATA, take)

    return _rewritten(model, _GRAPH, lambda graph: _rewritten(graph, _INITIALIZER, strip_tensor)), raw_data


def initializer_parts(tensor: bytes, raw_data: bytes) -> list[bytes]:
    """What to append to a serialised model to give it one more initializer. Protobuf itself stops at 2 GB."""
    parts = [raw_data]
    for number, before in ((_RAW_DATA, tensor), (_INITIALIZER, b""), (_GRAPH, b"")):
        parts.insert(0, before + _encoded(number << 3 | _SIZED) + _encoded(sum(map(len, parts))))
    return parts


def _rewritten(message: memoryview, number: int, rewrite: Callable[[memoryview], bytes]) -> bytes:
    key = number << 3 | _SIZED
    parts: list[bytes | memoryview] = []
    for found, whole, payload in fields(message):
        if found == key:
            new = rewrite(payload)
            parts += [_encoded(key), _encoded(len(new)), new]
        else:
            parts.append(whole)
    return b"".join(parts)


def fields(message: memoryview) -> Iterator[tuple[int, memoryview, memoryview]]:
    end = 0
    while end < len(message):
        start = end
        key, position = varint(message, start)
        kind = key & 7
        if key < 8 or kind not in (_VARINT, _FIXED_64, _SIZED, _FIXED_32):
            raise ValueError("it is damaged, or is not an ONNX model")
        if kind == _VARINT:
            end = varint(message, position)[1]
        elif kind == _SIZED:
            length, position = varint(message, position)
            end = position + length
        else:
            end = position + (8 if kind == _FIXED_64 else 4)
        if end > len(message):
            raise ValueError("it is cut short, or is not an ONNX model")
        yield key, message[start:end], message[position:end]


def varint(message: memoryview, position: int) -> tuple[int, int]:
    value = 0
    for index, byte in enumerate(message[position : position + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, position + index + 1
    raise ValueError("it is cut short, or is not an ONNX model")


def _encoded(value: int) -> bytes:
    last = max(value.bit_length() - 1, 0) // 7
    return bytes((value >> 7 * index) & 0x7F | (0x80 if index < last else 0) for index in range(last + 1))
