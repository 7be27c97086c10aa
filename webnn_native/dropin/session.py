"""`InferenceSession`: ONNX Runtime's interface to a `Model`."""

import contextlib
import copy
import functools
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..backends.onnxruntime.session import import_runtime, original_session_class
from ..cache.guards import guard_mapped_files
from ..context import MLContext, create_context
from ..errors import FallbackWarning, NotSupportedError, OperationError
from ..file_changes import check_unchanged
from ..importers.onnx.header import Header
from ..loading import check_context, local_path
from ..model import Model
from ..ops.call import Call
from ..signature import MLOperandDescriptor
from ..warner import Warner
from . import probes, session_options
from .binding import IOBinding, accept_our_sessions, check_fits
from .description import ModelMetadata, NodeArg, fills_in_names, model_metadata, node_args
from .errors import invalid_argument, like_original
from .feeds import FeedReader
from .grafts import grafted, ungrafted
from .opening import files_of, open_model
from .profile import Profile
from .providers import CPU, Providers, context_for, forgiven, is_placed, providers_in_use, read_providers
from .values import ort_value, write_into

_ASYNC_THREADS = 4


class _ModelOfSession:
    """The model that it runs, which tells where each operator ran. None if ONNX Runtime's own engine runs it."""

    # Unlike a property, this lets a subclass keep a `model` of its own.
    def __get__(self, session: Any, owner: type | None = None) -> Any:
        return self if session is None else getattr(session, "_webnn_model", None)


class InferenceSession:
    """Stands in for `onnxruntime.InferenceSession`, and needs no ONNX Runtime.

    `providers`, and the threads of `sess_options`, choose a context, unless `context` is given. A model or an option
    that only ONNX Runtime's own engine can serve is left to it, with a `FallbackWarning`. Errors are of its types.
    """

    # Clients read ONNX Runtime's private attributes, so those have its names. Ours keep clear of a subclass's.
    _webnn_model: Model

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
        found = path_or_bytes if isinstance(path_or_bytes, bytes) else local_path(path_or_bytes)
        self._model_bytes = path_or_bytes if isinstance(path_or_bytes, bytes) else None
        self._model_path = None if isinstance(path_or_bytes, bytes) else _on_disk(path_or_bytes, found)
        self._sess_options_initial = sess_options = sess_options or None
        self._enable_fallback, self._fallback_providers = int(kwargs.get("enable_fallback", 1)) == 1, [CPU]
        self._given_context = context
        self._context_options = session_options.context_options(sess_options) | self._overrides()
        asked = (forgiven if self._enable_fallback else read_providers)(providers, provider_options)
        is_left_open = not (asked or context or is_placed(self._context_options))
        context = self._choose_context(asked)
        self._webnn_asked, self._webnn_keywords = asked, kwargs
        try:
            if is_left_open and session_options.holds_providers(sess_options):
                raise NotSupportedError("the SessionOptions hold providers, whose devices cannot be read")
            model, header = open_model(found, sess_options, context)
        except NotSupportedError as error:
            self._become_original(error, context)
            guard_mapped_files(files_of(found, sess_options), self)
            return
        except OperationError as error:
            kind = "NoSuchFile" if isinstance(found, Path) and not found.exists() else "InvalidProtobuf"
            raise like_original(kind, OperationError, str(error)) from error
        if session_options.writes_a_model(sess_options):  # The file is its own optimiser's graph, which tools ask for.
            self._new_original_session()
        is_profiled = getattr(sess_options, "enable_profiling", False)
        prefix = getattr(sess_options, "profile_file_prefix", "onnxruntime_profile_")
        self._webnn_profile = Profile(prefix) if is_profiled else None
        self._profiling_start_time_ns = self._webnn_profile.start_ns if self._webnn_profile else 0
        self._describe_model(model, header)
        self._webnn_model = model
        accept_our_sessions()

    model = _ModelOfSession()

    def run(
        self, output_names: Iterable[str] | None, input_feed: Mapping[str, Any], run_options: Any = None
    ) -> list[Any]:
        """The named outputs in that order, or all of them. An input is an array, nested lists or an `OrtValue`."""
        if run_options is not None and self._needs_original(run_options):
            return self._webnn_original.run(output_names, self._webnn_feeds.read(input_feed), run_options)
        names = self._webnn_outputs
        if output_names is not None and not self._webnn_output_set.issuperset(names := _listed(output_names) or names):
            names = self._read_output_names(names)
        usual = self._webnn_feeds.usual
        for name, dtype in usual:
            array = input_feed.get(name)
            if type(array) is not np.ndarray or array.dtype is not dtype or len(input_feed) != len(usual):
                input_feed = self._webnn_feeds.read(input_feed)
                break
        try:
            if self._webnn_profile is None:
                results = self._webnn_model.run(input_feed)
            else:
                results = self._webnn_profile.time(self._webnn_model.run, input_feed)
        except (TypeError, IndexError, OverflowError) as error:
            raise like_original("InvalidArgument", type(error), str(error)) from error
        except (OperationError, NotSupportedError) as error:
            raise like_original("Fail", type(error), str(error)) from error
        return [results[names[0]]] if len(names) == 1 else [results[name] for name in names]

    def run_async(
        self,
        output_names: Iterable[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: Any = None,
    ) -> None:
        """`run` on another thread, which then calls `callback(outputs, user_data, error)`. No error is `""`."""
        self._webnn_feeds.check_required(input_feed)
        names = _listed(output_names)

        def work(feed: Mapping[str, Any]) -> None:
            try:
                outputs, problem = InferenceSession.run(self, names, feed, run_options), ""
            except Exception as error:
                outputs, problem = [], str(error) or repr(error)
            callback(outputs, user_data, problem)

        # Asking for the result there logs what the callback raised, which the pool would otherwise keep to itself.
        self._webnn_pool.submit(work, dict(input_feed)).add_done_callback(lambda done: done.result())

    def run_with_ort_values(
        self, output_names: Iterable[str] | None, input_dict_ort_values: Mapping[str, Any], run_options: Any = None
    ) -> list[Any]:
        """`run`, from `OrtValue`s to `OrtValue`s."""
        return list(map(ort_value, InferenceSession.run(self, output_names, input_dict_ort_values, run_options)))

    def run_with_ortvaluevector(
        self,
        run_options: Any,
        feed_names: Sequence[str],
        feeds: Any,
        fetch_names: Sequence[str],
        fetches: Any,
        fetch_devices: Sequence[Any],
    ) -> None:
        """`run`, from an `OrtValueVector` into another, which is empty or has room for each output."""
        wrap = import_runtime().OrtValue
        rooms = [wrap(value) for value in fetches]
        if len(feed_names) != len(feeds) or len(rooms) not in (0, len(fetch_names)):
            raise invalid_argument("there must be a name for each of the feeds and the fetches")
        results = InferenceSession.run(self, fetch_names, dict(zip(feed_names, map(wrap, feeds))), run_options)
        for name, result, room in zip(fetch_names, results, rooms):
            check_fits(name, result, room)
            write_into(room, result)
        for result in () if rooms else results:
            fetches.push_back(ort_value(result)._get_c_value())

    def io_binding(self) -> IOBinding:
        """A new, empty binding, for `run_with_iobinding`."""
        accept_our_sessions()
        return getattr(sys.modules.get("onnxruntime"), "IOBinding", IOBinding)(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: Any = None) -> None:
        """Run on the bound inputs, and fill the bound outputs."""
        if not isinstance(iobinding, IOBinding):
            raise ValueError("IOBinding must be used with the session that created it.")
        if not (names := list(iobinding._targets)):
            raise RuntimeError("at least one output must be bound")
        try:
            results = InferenceSession.run(self, names, iobinding._inputs, run_options)
        except (TypeError, ValueError, IndexError, OperationError) as error:
            raise RuntimeError(f"Error in execution: {error}") from error  # All that ONNX Runtime raises from here.
        iobinding._deliver(dict(zip(names, results)))

    def get_inputs(self) -> list[NodeArg]:
        """Each input's `name`, `shape` and `type`, which is a string such as `"tensor(float)"`."""
        return list(self._inputs_meta)

    def get_outputs(self) -> list[NodeArg]:
        """The same for each output."""
        return list(self._outputs_meta)

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The same for the inputs that have a default, which a run may replace."""
        return list(self._overridable_initializers)

    def get_modelmeta(self) -> ModelMetadata:
        """The model's `custom_metadata_map`, `producer_name`, `graph_name`, `description`, `domain` and `version`."""
        return copy.deepcopy(self._model_meta)

    def get_session_options(self) -> Any:
        """The `sess_options` that it was given, or else default ones if ONNX Runtime is installed."""
        return self._sess_options

    def get_providers(self) -> list[str]:
        """Those that were asked for and are in use, and then the CPU's. `model.placement` says more."""
        return list(self._providers)

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        """The options of each of `get_providers()`."""
        return dict(self._provider_options)

    def set_providers(self, providers: Any = None, provider_options: Any = None) -> None:
        """Move to other providers. A `context`, or a patch that says where to run, still wins."""
        context = self._choose_context(asked := read_providers(providers, provider_options))
        self._webnn_asked = asked
        vars(self).pop("_webnn_original", None)
        if context is not self._webnn_model._context:
            self._webnn_model = Model(self._webnn_model._interface, context)

    def disable_fallback(self) -> None:
        """Has no effect: a run that fails is never tried again on another provider."""
        self._enable_fallback = False

    def enable_fallback(self) -> None:
        """Has no effect, like `disable_fallback`."""
        self._enable_fallback = True

    def end_profiling(self) -> str:
        """Write the profile, and give its file's name, which is empty without `SessionOptions.enable_profiling`."""
        profile, self._webnn_profile = self._webnn_profile, None
        if profile is None:
            return ""
        first = self._webnn_model._context._candidates.first
        return profile.write(
            (found, self._providers[0] if (found.backend, found.device) == (first.name, first.device) else CPU)
            for found in self._webnn_model.placement
            if found.backend is not None
        )

    def get_profiling_start_time_ns(self) -> int:
        """When the profile began, or 0 if there is none."""
        return self._profiling_start_time_ns

    def get_input_memory_infos(self) -> list[Any]:
        """An `OrtMemoryInfo` for each input. It is the host's, since that is where a run takes them from."""
        return probes.smallest_session().get_input_memory_infos() * len(self._inputs_meta)

    def get_output_memory_infos(self) -> list[Any]:
        """The same for each output."""
        return probes.smallest_session().get_output_memory_infos() * len(self._outputs_meta)

    def get_input_epdevices(self) -> list[Any]:
        """The CPU's `OrtEpDevice` for each input."""
        return probes.smallest_session().get_input_epdevices() * len(self._inputs_meta)

    def create_ortvalue_from_shape_and_type(
        self, shape: Sequence[int], element_type: Any, device_type: str, device_id: int = 0, vendor_id: int = -1
    ) -> Any:
        """A new `OrtValue`, which any session may use."""
        make = import_runtime().OrtValue.ortvalue_from_shape_and_type
        return make(shape, element_type, device_type, device_id, vendor_id)

    def get_provider_graph_assignment_info(self) -> Any:
        """Fails as in ONNX Runtime, whose own engine runs a session that records it. See `model.placement`."""
        raise like_original("Fail", OperationError, 'set "session.record_ep_graph_assignment_info" to "1" for this')

    def get_tuning_results(self) -> list[Any]:
        """There are none: they are of ONNX Runtime's tunable kernels."""
        return []

    def set_tuning_results(self, results: Sequence[Any], *, error_on_invalid: bool = False) -> None:
        """No provider here can use them, which is an error only with `error_on_invalid`."""
        if results and error_on_invalid:
            raise RuntimeError("no provider of this session takes tuning results")

    def set_ep_dynamic_options(self, options: Mapping[str, str]) -> None:
        """Has no effect: they are hints on power and priority for ONNX Runtime's providers."""

    def release_captured_graph(self, graph_annotation_id: int = 0) -> None:
        """Has no effect: no captured graph holds on to a binding."""

    def _overrides(self) -> dict[str, Any]:
        """Options of `create_context` that win over the client's."""
        return {}

    def _choose_context(self, asked: Providers) -> MLContext:
        context = self._given_context or context_for(asked, self._context_options)
        is_ours_to_choose = self._given_context is None and "backend" not in self._context_options
        if is_ours_to_choose and getattr(self._sess_options_initial, "use_deterministic_compute", False):
            first = context._candidates.first  # Named, it keeps every run, and so the last bits never change.
            named: dict[str, Any] = {"backend": first.name, "device": first.device}
            context = create_context(**context._arguments | named)
        self._provider_options = providers_in_use(asked, context)
        self._providers = list(self._provider_options)
        return context

    def _become_original(self, why: NotSupportedError, context: MLContext) -> None:
        """Go on as ONNX Runtime's own session, under whatever subclass the client has."""
        if not context._candidates.fallback:
            raise like_original("InvalidGraph", NotSupportedError, str(why)) from why
        try:
            original, own, arguments = original_session_class(), ungrafted(type(self)), self._original_arguments()
            self.__class__ = own if issubclass(own, original) else grafted(own, original, InferenceSession)
            original.__init__(self, *arguments, **self._webnn_keywords)
        except ImportError:
            raise why from None
        except Exception as error:  # Its exceptions have no common base.
            message = f"{why}; and ONNX Runtime says: {error}"
            raise like_original(type(error).__name__, NotSupportedError, message) from error
        if not hasattr(type(self), "model"):  # A subclass from before the patch has none of our members now.
            vars(self).setdefault("model", None)
        Warner()(FallbackWarning, f"{why}. The session runs on ONNX Runtime's own engine.")

    def _original_arguments(self) -> tuple[Any, ...]:
        return self._model_path or self._model_bytes, self._sess_options_initial, [*self._webnn_asked.items()] or None

    def _new_original_session(self) -> Any:
        with probes.without_profiling(self._sess_options):
            return original_session_class()(*self._original_arguments(), **self._webnn_keywords)

    @functools.cached_property
    def _webnn_original(self) -> Any:
        why = "the RunOptions have a LoRA adapter, whose weights cannot be read"
        if not self._webnn_model._context._candidates.fallback:
            raise like_original("Fail", NotSupportedError, f"{why}; merge it into the model")
        Warner()(FallbackWarning, f"{why}. Such runs are left to ONNX Runtime's own engine.")
        check_unchanged(self._webnn_model._interface.stamps)
        original = self._new_original_session()
        found = self._model_bytes or Path(self._model_path or "")
        guard_mapped_files(files_of(found, self._sess_options_initial), original)
        return original

    @functools.cached_property
    def _sess_options(self) -> Any:
        return self._sess_options_initial or session_options.default_options()

    def _describe_model(self, model: Model, header: Header) -> None:
        defaults = {name: MLOperandDescriptor(d.shape or (), d.type) for name, d in model._interface.defaults.items()}
        names = {size for found in model.inputs.values() for size in found.shape}
        self._webnn_outputs, self._webnn_output_set = tuple(header.outputs or model.outputs), frozenset(model.outputs)
        outputs = zip(self._webnn_outputs, map(model.outputs.__getitem__, self._webnn_outputs))
        self._inputs_meta, self._outputs_meta, self._overridable_initializers = (
            node_args(described, header, names) for described in (model.inputs.items(), outputs, defaults.items())
        )
        if session_options.is_unoptimized(self._sess_options_initial) and fills_in_names(self._outputs_meta, header):
            # This is how Optimum's exporter asks which sizes ONNX Runtime cannot infer, to write them into the file.
            with contextlib.suppress(Exception):  # It cannot load the model. Its exceptions have no common base.
                original = self._new_original_session()
                self._outputs_meta = [NodeArg(arg.name, arg.type, tuple(arg.shape)) for arg in original.get_outputs()]
        self._model_meta = model_metadata(model.metadata, header)
        self._webnn_feeds = FeedReader(self._inputs_meta, model.inputs | defaults, header.types)

    @functools.cached_property
    def _webnn_pool(self) -> Any:
        from concurrent.futures import ThreadPoolExecutor

        return ThreadPoolExecutor(_ASYNC_THREADS, "webnn-run-async")

    def _needs_original(self, run_options: Any) -> bool:
        if run_options.terminate:
            raise like_original("Fail", OperationError, "the run was not started, since RunOptions.terminate is set")
        return bool(self._overridable_initializers) and session_options.has_adapters(run_options)

    def _read_output_names(self, names: Iterable[str | bytes]) -> tuple[str, ...]:
        texts = tuple(name.decode() if isinstance(name, bytes) else name for name in names)
        for name in texts:
            if name not in self._webnn_output_set:
                raise invalid_argument(f"Invalid output name: {name}; the outputs are {list(self._webnn_outputs)}")
        return texts


def _listed(names: Any) -> tuple[Any, ...]:
    """Like None, anything false stands for all the outputs."""
    return tuple(names) if isinstance(names, np.ndarray) or names else ()


def _on_disk(given: str | os.PathLike[str], found: Path | bytes) -> str:
    """The path as the client wrote it, or where a model from the hub now lies."""
    return os.fspath(given) if Path(given).absolute() == found else os.fsdecode(found)
