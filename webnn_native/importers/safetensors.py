"""Lists the tensors of a `.safetensors` file, without reading them."""

import json
import os
from pathlib import Path
from typing import Any

from ..errors import OperationError
from ..file_changes import stamp_of
from ..ir.external_data import ExternalData, listed_in, stored_length
from .formats import why_unreadable

MAX_HEADER_BYTES = 100_000_000  # The format's own limit.

TYPES = {
    "F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16", "BOOL": "uint8",
    "I64": "int64", "I32": "int32", "I16": "int16", "I8": "int8",
    "U64": "uint64", "U32": "uint32", "U16": "uint16", "U8": "uint8",
}  # fmt: skip


def load_weights(path: str | os.PathLike[str]) -> dict[str, ExternalData]:
    """The tensors of a `.safetensors` file by name, each for `MLGraphBuilder.constant`. Only the header is read.

    bool is taken as uint8. Raises `OperationError` if the file is damaged, or holds a type such as float8.
    So does `build`, if the file has changed by then.
    """
    file = Path(path)
    stamp = stamp_of(file)
    try:
        with file.open("rb") as stream:
            size, head = os.fstat(stream.fileno()).st_size, stream.read(64)
            header_length = int.from_bytes(head[:8], "little")
            if head[8:9] != b"{" or header_length > MAX_HEADER_BYTES:
                raise ValueError(why_unreadable(head, "safetensors") or "it is not a safetensors file")
            if 8 + header_length > size:
                raise ValueError("it is cut short")
            stream.seek(8)
            header = json.loads(stream.read(header_length))
        entries = ((name, entry) for name, entry in header.items() if name != "__metadata__")
        return {name: listed_in(_tensor(file, name, entry, 8 + header_length, size), stamp) for name, entry in entries}
    except OSError as error:
        raise OperationError(f"cannot read {file}: {error.strerror}") from error
    except ValueError as error:
        raise OperationError(f"cannot read {file}: {error}") from error
    except (KeyError, TypeError, RecursionError) as error:
        raise OperationError(f"cannot read {file}: its header is damaged ({error})") from error


def _tensor(file: Path, name: str, entry: dict[str, Any], data_start: int, file_size: int) -> ExternalData:
    if entry["dtype"] not in TYPES:
        raise ValueError(f"the tensor {name!r} is {entry['dtype']!r}, which WebNN lacks")
    begin, end = entry["data_offsets"]
    data = ExternalData(file, entry["shape"], TYPES[entry["dtype"]], data_start + begin)
    if begin < 0 or end - begin != stored_length(data):
        raise ValueError(f"the offsets {begin} to {end} do not fit the tensor {name!r} of shape {entry['shape']}")
    if data_start + end > file_size:
        raise ValueError(f"it is cut short: the tensor {name!r} ends at byte {data_start + end} of {file_size}")
    return data
