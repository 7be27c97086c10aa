"""`InferenceSession`: ONNX Runtime's interface to a `Model`."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from .. import _native
from ..context import MLContext
from ..errors import NotSupportedError, OperationError
from ..importers.formats import is_tflite
from ..importers.onnx.header import Header, read_header
from ..loading import check_context, local_path, open_source
from ..model import Model
from ..ops.call import Call
from ..signature import MLOperandDescriptor
from . import session_options
from .binding import IOBinding, is_ort_value, ort_value
from .description import ModelMetadata, NodeArg, model_metadata, node_args, tensor_type
from .errors import like_stock
from .providers import context_for, providers_in_use, read_providers

_ASYNC_THREADS = 4


class InferenceSession:
    """Stands in for `onnxruntime.InferenceSession`, and needs no ONNX Runtime.

    `providers`, and the threads of `sess_options`, choose a context, unless `context` is given. Other keywords tune
    ONNX Runtime's own engine, and are ignored. Errors are of the types that ONNX Runtime raises.
    """

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: Any = None,
        providers: Sequence[str | tuple[str, dict[Any, Any]]] | None = None,
        provider_options: Sequence[dict[Any, Any]] | None = None,
        *,
        context: MLContext | None = None,
        **kwargs: Any,
    ) -> None:
        call = Call(None, "InferenceSession", "")
        check_context(call, context)
        if not isinstance(path_or_bytes, str | bytes | os.PathLike):
            call.fail(f"expected a model's path or its bytes; got {type(path_or_bytes).__name__}")
        # Clients such as Optimum read these two of ONNX Runtime's private attributes.
        self._model_bytes = path_or_bytes if isinstance(path_or_bytes, bytes) else None
        self._model_path = None if isinstance(path_or_bytes, bytes) else os.fspath(path_or_bytes)
        self._sess_options, self._given_context = sess_options, context
        self._context_options = session_options.context_options(sess_options) | self._overrides()

        context = self._choose_context(providers, provider_options)
        found = path_or_bytes if isinstance(path_or_bytes, bytes) else local_path(path_or_bytes)
        try:
            self._model = model = Model(open_source(found, None, context), context)
        except NotSupportedError as error:
            raise like_stock("InvalidGraph", NotSupportedError, str(error)) from error
        except OperationError as error:
            kind = "NoSuchFile" if isinstance(found, Path) and not found.exists() else "InvalidProtobuf"
            raise like_stock(kind, OperationError, str(error)) from error
        header = _header(found)
        session_options.refuse_replaced_weights(sess_options, header.initializers)

        self._inputs, self._outputs = node_args(model.inputs, header), node_args(model.outputs, header)
        defaults = {name: MLOperandDescriptor(d.shape or (), d.type) for name, d in model._interface.defaults.items()}
        self._overridable = node_args(defaults, header)
        self._metadata = model_metadata(model.metadata, header)
        self._output_names = dict.fromkeys(model.outputs)
        self._required = {arg.name for arg in self._inputs if not arg.type.startswith("optional")}
        self._dtypes = {
            name: np.dtype(described.data_type) if described.data_type in np.sctypeDict else None
            for name, described in model.inputs.items()
        }

    @property
    def model(self) -> Model:
        """The model that it runs, which tells where each operator ran."""
        return self._model

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: Any = None
    ) -> list[Any]:
        """The named outputs in that order, or all of them. An input is an array, nested lists or an `OrtValue`."""
        if run_options is not None:
            self._check_run_options(run_options)
        for name in output_names or ():
            if name not in self._output_names:
                raise _invalid(f"Invalid output name: {name}; the outputs are {list(self._output_names)}")
        for name, dtype in self._dtypes.items():
            array = input_feed.get(name)
            if type(array) is not np.ndarray or array.dtype is not dtype:
                input_feed = self._as_arrays(input_feed)
                break
        try:
            results = self._model.run(input_feed)
        except (TypeError, IndexError, OverflowError) as error:
            raise like_stock("InvalidArgument", type(error), str(error)) from error
        except (OperationError, NotSupportedError) as error:
            raise like_stock("Fail", type(error), str(error)) from error
        return [results[name] for name in output_names or self._output_names]

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: Any = None,
    ) -> None:
        """`run` on another thread, which then calls `callback(outputs, user_data, error)`. No error is `""`."""
        self._check_required(input_feed)

        def work(feed: Mapping[str, Any]) -> None:
            try:
                outputs, problem = self.run(output_names, feed, run_options), ""
            except Exception as error:
                outputs, problem = [], str(error) or repr(error)
            callback(outputs, user_data, problem)

        # Asking for the result there logs what the callback raised, which the pool would otherwise keep to itself.
        self._pool.submit(work, dict(input_feed)).add_done_callback(lambda done: done.result())

    def run_with_ort_values(
        self, output_names: Sequence[str] | None, input_dict_ort_values: Mapping[str, Any], run_options: Any = None
    ) -> list[Any]:
        """`run`, from `OrtValue`s to `OrtValue`s."""
        return [ort_value(array) for array in self.run(output_names, input_dict_ort_values, run_options)]

    def io_binding(self) -> IOBinding:
        """A new, empty binding, for `run_with_iobinding`."""
        return IOBinding([arg.name for arg in (*self._inputs, *self._overridable)])

    def run_with_iobinding(self, iobinding: IOBinding, run_options: Any = None) -> None:
        """Run on the bound inputs, and fill the bound outputs."""
        if not (names := list(iobinding._targets)):
            raise RuntimeError("at least one output must be bound")
        try:
            results = self.run(names, iobinding._inputs, run_options)
        except (TypeError, ValueError, IndexError, OperationError) as error:
            raise RuntimeError(f"Error in execution: {error}") from error  # All that ONNX Runtime raises from here.
        iobinding._deliver(dict(zip(names, results)))

    def get_inputs(self) -> list[NodeArg]:
        """Each input's `name`, `shape` and `type`, which is a string such as `"tensor(float)"`."""
        return list(self._inputs)

    def get_outputs(self) -> list[NodeArg]:
        """The same for each output."""
        return list(self._outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The same for the inputs that have a default, which a run may replace."""
        return list(self._overridable)

    def get_modelmeta(self) -> ModelMetadata:
        """The model's `custom_metadata_map`, `producer_name`, `graph_name`, `description`, `domain` and `version`."""
        return self._metadata

    def get_session_options(self) -> Any:
        """The `sess_options` that it was given, or else default ones if ONNX Runtime is installed."""
        return self._sess_options or session_options.default_options()

    def get_providers(self) -> list[str]:
        """Those that were asked for and are in use, and then the CPU's. `model.placement` says more."""
        return list(self._providers)

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        """The options of each of `get_providers()`."""
        return dict(self._providers)

    def set_providers(self, providers: Any = None, provider_options: Any = None) -> None:
        """Move to other providers. A `context`, or a patch that says where to run, still wins."""
        context = self._choose_context(providers, provider_options)
        if context is not self._model._context:
            self._model = Model(self._model._interface, context)

    def disable_fallback(self) -> None:
        """Has no effect: a run that fails is never tried again on another provider."""

    def enable_fallback(self) -> None:
        """Has no effect, like `disable_fallback`."""

    def end_profiling(self) -> str:
        """The name of the profile's file, which is empty, since none is written. See `webnn_native.profile`."""
        return ""

    def _overrides(self) -> dict[str, Any]:
        """Options of `create_context` that win over the client's."""
        return {}

    def _choose_context(self, providers: Any, provider_options: Any) -> MLContext:
        asked = read_providers(providers, provider_options)
        context = self._given_context or context_for(asked, self._context_options)
        self._providers = providers_in_use(asked, context)
        return context

    @functools.cached_property
    def _pool(self) -> Any:
        from concurrent.futures import ThreadPoolExecutor

        return ThreadPoolExecutor(_ASYNC_THREADS, "webnn-run-async")

    def _check_run_options(self, run_options: Any) -> None:
        if run_options.terminate:
            raise like_stock("Fail", OperationError, "the run was not started, since RunOptions.terminate is set")
        if self._overridable and hasattr(run_options, "add_active_adapter"):
            session_options.refuse_adapters(run_options)

    def _check_required(self, feed: Mapping[str, Any]) -> None:
        if missing := [name for name in self._dtypes if name in self._required and name not in feed]:
            raise ValueError(f"Required inputs ({missing}) are missing from input feed ({list(feed)}).")

    def _as_arrays(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        """`Model.run` would convert an array of another type. ONNX Runtime refuses it, which clients may catch."""
        self._check_required(feed)
        given = {name: value.numpy() if is_ort_value(value) else value for name, value in feed.items()}
        for name, dtype in self._dtypes.items():
            array = given.get(name)
            if dtype is not None and isinstance(array, np.ndarray) and array.dtype.name != dtype.name:
                raise _invalid(
                    f"Unexpected input data type for {name!r}. "
                    f"Actual: ({tensor_type(array.dtype.name)}) , expected: ({tensor_type(dtype.name)})"
                )
        return given


def _invalid(message: str) -> Exception:
    return like_stock("InvalidArgument", TypeError, message)


def _header(model: Path | bytes) -> Header:
    content = memoryview(_native.map_file(model, 0, model.stat().st_size) if isinstance(model, Path) else model)
    return read_header(content[:0] if is_tflite(content) else content)
