"""Our errors as the exceptions that clients of ONNX Runtime catch."""

import functools
from typing import Any

from ..backends.onnxruntime.session import import_runtime


def like_stock(stock_name: str, kind: type, message: str) -> Exception:
    """An exception of our `kind` that is also ONNX Runtime's `stock_name`, if that is installed."""
    return _both(stock_name, kind)(message)


def invalid_argument(message: str) -> Exception:
    return like_stock("InvalidArgument", TypeError, message)


@functools.cache
def _both(stock_name: str, kind: type) -> type[Exception]:
    try:
        stock = getattr(import_runtime().capi.onnxruntime_pybind11_state, stock_name)
    except (ImportError, AttributeError):
        return kind

    def reduce(error: Exception) -> tuple[Any, ...]:  # A process pool pickles what its workers raise.
        return like_stock, (stock_name, kind, str(error))

    return type(stock_name, (stock, kind), {"__module__": __name__, "__reduce__": reduce})
