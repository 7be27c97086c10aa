"""What ONNX Runtime's `SessionOptions` and `RunOptions` mean here. Most only tune its own engine."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ..backends.base import Settings
from ..backends.onnxruntime.session import import_runtime, session_options, stock_session_class
from ..context import MAX_THREADS
from ..errors import NotSupportedError
from ..warner import Warner
from .providers import CPU

# Options that make ONNX Runtime write a file, each with what to use instead.
_FILES_NOT_WRITTEN = {"optimized_model_filepath": "cache_dir", "enable_profiling": "webnn_native.profile"}
# A serialised ONNX model, of IR version 8 and opset 17, whose graph gives back its one input.
_FLOAT_X = b"\x0a\x01x\x12\x06\x0a\x04\x08\x01\x12\x00"
_SMALLEST_MODEL = b"\x08\x08\x3a\x1d\x12\x01g\x5a\x0b" + _FLOAT_X + b"\x62\x0b" + _FLOAT_X + b"\x42\x02\x10\x11"


def context_options(options: Any) -> dict[str, Any]:
    """The arguments of `create_context` that `options` stand for."""
    if options is None:
        return {}
    if not hasattr(options, "intra_op_num_threads"):
        raise TypeError(f"sess_options must be an onnxruntime.SessionOptions; got {type(options).__name__}")
    for name, instead in _FILES_NOT_WRITTEN.items():
        if getattr(options, name, None):
            Warner()(UserWarning, f"SessionOptions.{name} is ignored, and no file is written; see {instead}")
    found: dict[str, Any] = {}
    if options.intra_op_num_threads > 0:
        found["threads"] = min(options.intra_op_num_threads, MAX_THREADS)
    if _is_stock(options):
        with contextlib.suppress(RuntimeError):  # It is not set.
            found["fallback"] = options.get_session_config_entry("session.disable_cpu_ep_fallback") != "1"
    return found


def default_options() -> Any:
    try:
        return import_runtime().SessionOptions()
    except ImportError:
        return None


def refuse_replaced_weights(options: Any, initializers: Sequence[str]) -> None:
    """`add_initializer` and `add_external_initializers` change the answer, and their values cannot be read back."""
    if not initializers or not _is_stock(options):
        return
    runtime = import_runtime()
    # Nor can their names. But adding a name twice fails, and a session that is loaded and never started holds a copy
    # of the options on which to try that.
    with _without_profiling(options):
        holder = runtime.capi._pybind_state.InferenceSession(options, _SMALLEST_MODEL, False, False)
    copy, value = holder.session_options, runtime.OrtValue.ortvalue_from_numpy(np.zeros(1, np.float32))

    def is_replaced(name: str) -> bool:
        try:
            copy.add_initializer(name, value)
            copy.add_external_initializers([name], [value])
        except Exception:  # Its exceptions have no common base.
            return True
        return False

    if replaced := list(filter(is_replaced, dict.fromkeys(initializers))):
        raise NotSupportedError(
            f"the SessionOptions replace the initializers {replaced}, and their values cannot be read; "
            "put them in the model instead"
        )


def refuse_adapters(run_options: Any) -> None:
    """An active LoRA adapter cannot be read back either. It feeds inputs, so a model without them fails to run."""
    try:
        _smallest_session().run(None, {"x": np.zeros((), np.float32)}, run_options)
    except Exception as error:
        raise NotSupportedError(f"a LoRA adapter cannot be applied; merge it into the model ({error})") from error


@functools.cache
def _smallest_session() -> Any:
    return stock_session_class()(_SMALLEST_MODEL, session_options(Settings(threads=1)), [CPU])


def _is_stock(options: Any) -> bool:
    """Where ONNX Runtime is not installed, any object with the same attributes will do."""
    return hasattr(options, "get_session_config_entry")


@contextlib.contextmanager
def _without_profiling(options: Any) -> Iterator[None]:
    """Otherwise loading a model starts a profile's file."""
    was, options.enable_profiling = options.enable_profiling, False
    try:
        yield
    finally:
        options.enable_profiling = was
