"""Which input each array of `--inputs` and `--feed` is for."""

import functools
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ..errors import OperationError, ValidationError
from ..ir.data_types import INTEGER_RANGE, Array
from ..signature import MLOperandDescriptor
from .array_files import UNNAMED, read_array_file, whole_numbers


class Feed(NamedTuple):
    name: str | None
    path: Path


def parse_feed(text: str, inputs: Collection[str]) -> Feed:
    """`[NAME=]FILE`. Either part may have an equals sign, so the model's names and the disk decide."""
    if name := max((name for name in inputs if text.startswith(f"{name}=")), key=len, default=None):
        return Feed(name, Path(text.removeprefix(f"{name}=")).expanduser())  # No shell expands a ~ there.
    if "=" in text and not Path(text).exists():
        raise OperationError(f"--feed {text}: there is no such file, and the model's inputs are {list(inputs)}")
    return Feed(None, Path(text))


def read_feeds(feeds: Iterable[Feed], inputs: Mapping[str, MLOperandDescriptor]) -> dict[str, Array]:
    given: dict[str, Array] = {}
    for feed in feeds:
        file = read_array_file(feed.path, functools.partial(_described, feed, inputs))
        for name, array in _named(file.arrays, feed, inputs).items():
            if name in given:
                raise OperationError(f"the input {name!r} is given twice, the second time in {feed.path}")
            takes_integers = name in inputs and inputs[name].data_type in (*INTEGER_RANGE, "bool")
            given[name] = whole_numbers(array) if takes_integers and not file.has_types else array
    return given


def _described(feed: Feed, inputs: Mapping[str, MLOperandDescriptor], name: str) -> MLOperandDescriptor | None:
    return inputs.get(feed.name or (next(iter(inputs)) if name == UNNAMED and len(inputs) == 1 else name))


def _named(found: dict[str, Array], feed: Feed, inputs: Collection[str]) -> dict[str, Array]:
    if feed.name is not None:
        if feed.name not in found and len(found) != 1:
            raise OperationError(f"{feed.path} has the arrays {list(found)}, and none is named {feed.name!r}")
        return {feed.name: found.get(feed.name, next(iter(found.values())))}
    if list(found) != [UNNAMED] or UNNAMED in inputs:
        return found
    if len(inputs) != 1:
        raise OperationError(
            f"the array in {feed.path} has no name, and the model has the inputs {list(inputs)}; "
            f"say which it is, with --feed NAME={feed.path}"
        )
    return dict.fromkeys(inputs, found[UNNAMED])


def example_files(folder: Path, suffixes: Sequence[str] = (".npz", ".npy", ".json")) -> list[Path]:
    """Hidden files are left out, such as the `._00.npz` that macOS puts into archives."""
    try:
        found = [path for path in folder.iterdir() if path.suffix.lower() in suffixes and path.name[0] != "."]
    except OSError as error:
        raise ValidationError(f"--examples {folder}: {error.strerror}") from error
    if not found:
        kinds = f"{', '.join(suffixes[:-1])} or {suffixes[-1]}"
        raise ValidationError(f"--examples {folder}: there are no examples in it, as {kinds} files")
    # Beside arrays, a text is somebody's notes.
    return sorted([path for path in found if path.suffix.lower() != ".txt"] or found)
