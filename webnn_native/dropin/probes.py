"""Sessions on models with no operators, through which ONNX Runtime tells what its objects keep to themselves."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any

from ..backends.onnxruntime.session import import_runtime, original_session_class
from ..importers.onnx.header import passing_model, tensor_type_proto

_ONE_FLOAT = {"x": tensor_type_proto(1)}


def passing_session(types: Mapping[str, bytes], options: Any = None, providers: Any = ()) -> Any:
    """One that gives back its inputs, which have these serialised types. It changes `options`."""
    options = options or import_runtime().SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.log_severity_level, options.optimized_model_filepath = 4, ""
    return original_session_class()(passing_model(types), options, list(providers), enable_fallback=False)


@functools.cache
def smallest_session() -> Any:
    """Its input is `x`, of float32."""
    return passing_session(_ONE_FLOAT)


def copy_of(options: Any) -> Any:
    """`SessionOptions` cannot be copied, but a session that is loaded and never started holds a copy."""
    with without_profiling(options):
        holder = import_runtime().capi._pybind_state.InferenceSession(options, passing_model(_ONE_FLOAT), False, False)
    return holder.session_options


@contextlib.contextmanager
def without_profiling(options: Any) -> Iterator[None]:
    """Otherwise loading a model starts a profile's file."""
    was, options.enable_profiling = options.enable_profiling, False
    try:
        yield
    finally:
        options.enable_profiling = was
