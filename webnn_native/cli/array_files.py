"""Arrays in files, as people have them: `.npz`, `.npy` and JSON."""

import collections
import io
import json
import re
import zipfile
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..errors import OperationError, ValidationError
from ..files import staged
from ..ir import arrays
from ..ir.data_types import Array
from ..signature import MLOperandDescriptor

UNNAMED = "arr_0"  # NumPy's name for an array that `savez` was given without one.

_NOT_FINITE = ("inf", "-inf", "nan")  # JSON has no such numbers, so they are written as the strings that `float` reads.
# RuntimeError is for an archive that is encrypted.
_UNREADABLE = (OSError, ValueError, ValidationError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error)
_Describe = Callable[[str], MLOperandDescriptor | None]


class ArrayFile(NamedTuple):
    arrays: dict[str, Array]
    has_types: bool  # JSON has none: there, 1.0 is as good an integer as 1.


def read_array_file(path: Path, describe: _Describe = lambda _: None) -> ArrayFile:
    """The format goes by the content. An array that has no name gets `UNNAMED`.

    `describe` gives the input or output that a name stands for, which tells what JSON does not.
    """
    try:
        content = path.read_bytes()
        if content.startswith((b"PK", np.lib.format.MAGIC_PREFIX)):
            return ArrayFile(_from_numpy(content), has_types=True)
        return ArrayFile(_from_json(content, describe), has_types=False)
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise OperationError(f"{path} is not an .npz or .npy file, and not valid JSON: {error}") from error
    except RecursionError as error:
        raise OperationError(f"cannot read {path}: it is nested too deeply") from error
    except _UNREADABLE as error:
        raise OperationError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error


def _from_numpy(content: bytes) -> dict[str, Array]:
    loaded = np.load(io.BytesIO(content))
    found = {UNNAMED: loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    if others := [name for name, item in found.items() if not isinstance(item, np.ndarray)]:
        raise ValueError(f"it is a ZIP archive, but not an .npz file: {others[0]!r} is not an array")
    return found


def _from_json(content: bytes, describe: _Describe) -> dict[str, Array]:
    document = json.loads(content, object_pairs_hook=_without_repeats)  # Given bytes, it finds their encoding.
    if isinstance(document, dict):
        return {name: _json_value(value, repr(name), describe(name)) for name, value in document.items()}
    return {UNNAMED: _json_value(document, "it", describe(UNNAMED))}


def _json_value(value: Any, what: str, described: MLOperandDescriptor | None) -> Any:
    """The opposite of `_as_lists`."""
    kind = described and described.data_type
    if kind in ("map", "optional", "sequence"):
        return (
            [_json_part(item, what) for item in value]
            if kind == "sequence" and isinstance(value, list)
            else _json_part(value, what)
        )
    array = np.array(value, object) if kind == "string" else _json_array(value, what)
    if described and not array.size:  # Lists end at the first axis that is empty.
        return array.reshape((*array.shape, *(d if isinstance(d, int) else 0 for d in described.shape[array.ndim :])))
    return array


def _json_part(value: Any, what: str) -> Any:
    """Of a sequence or a map, whose types the model does not tell. They are those that ONNX's operators give."""
    if isinstance(value, dict):
        has_numbers = all(re.fullmatch("-?[0-9]+", key) for key in value)
        return {
            int(key) if has_numbers else key: float(item) if item in _NOT_FINITE else item
            for key, item in value.items()
        }
    array = None if value is None else _json_array(value, what)
    return array.astype(np.float32) if array is not None and array.dtype.kind == "f" else array


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if repeated := [name for name, count in collections.Counter(name for name, _ in pairs).items() if count > 1]:
        raise ValueError(f"it has the names {repeated} more than once")
    return dict(pairs)


def _json_array(value: Any, what: str) -> Array:
    items = np.array(value, object)
    if items.size and all(isinstance(item, str) for item in items.flat) and not set(items.flat) <= set(_NOT_FINITE):
        return items
    numbers = [float(item) if item in _NOT_FINITE else item for item in items.ravel()]
    for position, item in enumerate(numbers):
        if not isinstance(item, int | float):
            if isinstance(item, list):
                raise ValueError(f"{what} is not an array: its rows have different lengths")
            index = [int(place) for place in np.unravel_index(position, items.shape)]
            raise ValueError(f"{what} must hold numbers; got {json.dumps(item):.40} at index {index}")
    return arrays.as_array(numbers, what).reshape(items.shape)


def whole_numbers(array: Array) -> Array:
    """Floats as integers, if every one is a whole number that a float holds exactly."""
    if array.dtype.kind == "f" and (np.abs(array) < 2**53).all() and (array == np.trunc(array)).all():
        return array.astype(np.int64)
    return array


def write_array_file(path: Path, named: Mapping[str, Array]) -> None:
    """The suffix is the format: `.json`, `.npy` for one array, and else `.npz`."""
    as_json = path.suffix.lower() == ".json"
    others = [name for name, value in named.items() if not isinstance(value, np.ndarray) or value.dtype.hasobject]
    if others and not as_json:
        raise OperationError(f"cannot write {path}: {others} are not arrays of numbers, which only .json can hold")
    with staged(path) as target, target.open("wb") as file:
        if as_json:
            file.write(f"{json.dumps({name: _as_lists(array) for name, array in named.items()})}\n".encode())
        elif path.suffix.lower() == ".npy":
            (only,) = named.values()
            np.save(file, only)
        else:
            # `numpy.savez` would take an array named "file" or "allow_pickle" for its own argument.
            with zipfile.ZipFile(file, "w") as archive:
                for name, array in named.items():
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                        np.save(member, array)


def _as_lists(value: Any) -> Any:
    if isinstance(value, list):  # A sequence.
        return [_as_lists(item) for item in value]
    if isinstance(value, dict):
        return {key: _as_lists(item) for key, item in value.items()}
    array = np.asarray(value)
    if array.dtype.kind != "f":
        return array.tolist()
    items, not_finite = array.astype(object), ~np.isfinite(array)
    items[not_finite] = array[not_finite].astype(str)
    return items.tolist()
