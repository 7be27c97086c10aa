"""What an exported file has beyond its graph."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ..ir.dims import Dim


class FileOptions(NamedTuple):
    in_float16: bool = False  # Whether float32 weights are stored as float16. Core ML computes in it too.
    metadata: Mapping[str, str] = {}  # The model's own.
    # Sizes that the graph is wrong for if they are above 0, each with why. A run of the file then fails, on a lookup.
    excesses: Mapping[Dim, str] = {}
    feeds_sizes: bool = False  # Whether ONNX gets the sizes that depend on names as inputs, and has no `Shape`.
    lowerings: Mapping[str, Callable[..., Any]] = {}  # For a provider that reads an ONNX operator in its own way.


PLAIN = FileOptions()
