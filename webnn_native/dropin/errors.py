"""Our errors as the exceptions that clients of ONNX Runtime catch."""

import functools
from typing import Any

from ..backends.onnxruntime.session import import_runtime


def like_original(original_name: str, kind: type, message: str) -> Exception:
    """An exception of our `kind` that is also ONNX Runtime's `original_name`, if that is installed."""
    return _both(original_name, kind)(message)


def invalid_argument(message: str) -> Exception:
    return like_original("InvalidArgument", TypeError, message)


@functools.cache
def _both(original_name: str, kind: type) -> type[Exception]:
    try:
        original = getattr(import_runtime().capi.onnxruntime_pybind11_state, original_name)
    except (ImportError, AttributeError):
        return kind

    def reduce(error: Exception) -> tuple[Any, ...]:  # A process pool pickles what its workers raise.
        return like_original, (original_name, kind, str(error))

    return type(original_name, (original, kind), {"__module__": __name__, "__reduce__": reduce})
