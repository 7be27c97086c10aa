"""A client's `input_feed`, converted and refused as ONNX Runtime does. `Model.run` has rules of its own."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..signature import MLOperandDescriptor
from .description import NodeArg, tensor_type
from .errors import invalid_argument
from .values import content_of, is_ort_value


class FeedReader:
    def __init__(
        self, inputs: Sequence[NodeArg], described: Mapping[str, MLOperandDescriptor], types: Mapping[str, bytes]
    ) -> None:
        """`described` has the inputs and the overridable initializers."""
        self._types = types
        self._required = [arg.name for arg in inputs if not arg.type.startswith("optional")]
        self._strings = {name for name, found in described.items() if found.data_type == "string"}
        self._dtypes = {name: np.dtype(d.data_type) for name, d in described.items() if d.data_type in np.sctypeDict}
        # A feed of just these, each an array of its type, needs no reading.
        self.usual = tuple((arg.name, self._dtypes.get(arg.name)) for arg in inputs)

    def check_required(self, feed: Mapping[str, Any]) -> None:
        if missing := [name for name in self._required if name not in feed]:
            raise ValueError(f"Required inputs ({missing}) are missing from input feed ({list(feed)}).")

    def read(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        self.check_required(feed)
        # None stands for an input that is left out, whether or not the model has it.
        return {name: self._read(name, value) for name, value in feed.items() if value is not None}

    def _read(self, name: str, value: Any) -> Any:
        if type(value) is not np.ndarray and is_ort_value(value):
            value = content_of(value, self._types.get(name))
        if name in self._strings and isinstance(value, np.ndarray) and value.dtype == object:
            return np.array([_as_text(item) for item in value.flat], object).reshape(value.shape)
        if (dtype := self._dtypes.get(name)) is None:
            return value
        if isinstance(value, list):
            return np.array(value, dtype)
        if isinstance(value, np.ndarray) and value.dtype != dtype and value.dtype.name != dtype.name:
            raise invalid_argument(
                f"Unexpected input data type for {name!r}. "
                f"Actual: ({tensor_type(value.dtype.name)}) , expected: ({tensor_type(dtype.name)})"
            )
        return value


def _as_text(item: object) -> str | bytes:
    return item if isinstance(item, str | bytes) else str(item)
