"""What an exported file has beyond its graph."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple


class FileOptions(NamedTuple):
    in_float16: bool = False  # Whether float32 weights are stored as float16. Core ML computes in it too.
    metadata: Mapping[str, str] = {}  # The model's own.
    feeds_sizes: bool = False  # Whether ONNX gets the sizes that depend on names as inputs, and has no `Shape`.
    lowerings: Mapping[str, Callable[..., Any]] = {}  # For a provider that reads an ONNX operator in its own way.


PLAIN = FileOptions()
