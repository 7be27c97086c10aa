"""Starting and running an ONNX Runtime session, on any provider."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

from ...cache.folders import HeldFolder, in_temporary_folder
from ...errors import OperationError
from ...file_changes import Stamp, check_unchanged
from ...formats.options import PLAIN, FileOptions
from ...ir.data_types import Array
from ...ir.graph import Graph
from ...ir.weights import Weight
from ...runtime.buffer import Buffer
from ...runtime.executable import HostExecutable
from ...runtime.forking import abandon, after_fork
from ..base import Settings
from . import optimizers
from .binding import HOST, Binding, run_failure
from .lent_weights import LentWeights

if TYPE_CHECKING:
    from ...formats.onnx.emitter import SizeInput
    from ...formats.onnx.model import WrittenModel

# ONNX Runtime folds constants too. It may transpose or widen a weight, but not blow a small constant up.
_LEAST_FOLDING_LIMIT = 16 << 20


def import_runtime() -> ModuleType:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    return onnxruntime


def original_session_class() -> Any:
    """From the module that defines it, where `patch_onnxruntime` does not replace it."""
    return import_runtime().capi.onnxruntime_inference_collection.InferenceSession


def is_old_release() -> bool:
    """Those before the one that the tables were checked on are taken to have the faults of 1.23."""
    return tuple(map(int, import_runtime().__version__.split(".")[:2])) < (1, 32)


class Prepared(NamedTuple):
    """What a session is made from. A provider adds its own settings to `options`."""

    model: bytes | str
    options: Any
    output_names: dict[str, str]
    lent: object  # The session reads this memory or folder, but does not hold it.
    disabled_optimizers: Sequence[str] = optimizers.ALWAYS_DISABLED
    size_inputs: Mapping[str, "SizeInput"] = {}  # See `fed_sizes`.
    stamps: Mapping[Path, Stamp] = {}  # Of the files that each start reads by name.


def session_options(settings: Settings, graph: Graph | None = None) -> Any:
    options = import_runtime().SessionOptions()
    options.log_severity_level = 4  # Failures arrive as exceptions.
    options.intra_op_num_threads = settings.threads or 0
    is_decoder_step = graph is not None and any(node.op == "_cached_attention" for node in graph.nodes)
    # Otherwise idle threads spin for 50 ms after each run, and slow down whatever the program does next.
    if is_decoder_step and not is_old_release():  # The next token comes sooner than they would wake.
        options.add_session_config_entry("session.intra_op.spin_duration_us", "1000")
    else:
        options.add_session_config_entry("session.force_spinning_stop", "1")
    # Otherwise a matmul with dequantised weights has its other operand quantised to int8.
    options.add_session_config_entry("session.qdq_matmulnbits_accuracy_level", "1")
    return options


def prepare(graph: Graph, settings: Settings, form: FileOptions = PLAIN) -> Prepared:
    options = session_options(settings, graph)
    limit_folding(options, graph.weights())
    takes_memory = hasattr(options, "add_external_initializers_from_files_in_memory")
    write = _with_lent_weights if takes_memory else _with_weights_on_disk
    model, lent = write(graph, options, form)
    return Prepared(
        model.proto.SerializeToString(),
        options,
        model.output_names,
        lent,
        optimizers.harmful_to(graph, is_old_release=is_old_release()),
        model.size_inputs,
    )


def limit_folding(options: Any, weights: Iterable[Weight]) -> None:
    limit = max(_LEAST_FOLDING_LIMIT, 2 * max((weight.nbytes for weight in weights), default=0))
    options.add_session_config_entry("optimization.constant_folding_max_output_size_in_bytes", str(limit))


def lend(files: Mapping[str, Array], options: Any) -> None:
    """Hand the runtime a model's data files in memory, which has to outlive the session."""
    if files:
        sizes = [data.size for data in files.values()]
        options.add_external_initializers_from_files_in_memory(list(files), list(files.values()), sizes)
    # From release 1.31 on; earlier ones ignore it, and copy.
    options.add_session_config_entry("session.use_external_initializer_file_buffers_directly", "1")


def _with_lent_weights(graph: Graph, options: Any, form: FileOptions) -> tuple["WrittenModel", object]:
    from ...formats.onnx.model import write_model

    weights = LentWeights()
    try:
        model = write_model(graph, weights.add, form)
    finally:
        weights.finish()
    lend(weights.files, options)
    return model, weights


def _with_weights_on_disk(graph: Graph, options: Any, form: FileOptions) -> tuple["WrittenModel", object]:
    """For release 1.23, the last for Intel Macs, which takes external data only from real files."""
    from ...formats.onnx.file import write_weights

    written = []

    def write(folder: Path) -> None:
        written.append(write_weights(graph, folder / "weights.bin", form))
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(folder))

    folder = in_temporary_folder(write, HeldFolder, needs_files=True)
    return written[0], folder


class Session(HostExecutable):
    """`providers` is as `InferenceSession` takes it, or None if they have been added to the options."""

    def __init__(self, prepared: Prepared, providers: list[Any] | None) -> None:
        self._session: Any = None
        self._idle_bindings: list[Binding] = []  # As many as threads have dispatched at once.
        self._prepared, self._providers = prepared, providers
        self._output_names = prepared.output_names
        self._fetches = list(prepared.output_names.values())
        self._started()
        after_fork(self)

    def _started(self) -> Any:
        """The `InferenceSession`. A forked child starts one of its own when it first needs it."""
        if self._session is None:
            check_unchanged(self._prepared.stamps)
            try:
                session = original_session_class()(
                    self._prepared.model,
                    self._prepared.options,
                    providers=self._providers,
                    disabled_optimizers=self._prepared.disabled_optimizers,
                    enable_fallback=False,
                )
            except Exception as error:  # Its exceptions have no common base.
                raise OperationError(f"ONNX Runtime could not compile the graph: {error}") from error
            check_unchanged(self._prepared.stamps)
            self._session = session
            if isinstance(self._prepared.lent, LentWeights):
                self._prepared.lent.drop_pages()
        return self._session

    def forked(self) -> None:
        abandon((self._session, self._idle_bindings))
        self._session, self._idle_bindings = None, []

    def run(self, inputs: dict[str, Array], options: Any = None) -> dict[str, Array]:
        # The wrapper around this only checks the names again, which costs a tenth of a small model's run.
        session = (self._session or self._started())._sess
        try:
            return dict(zip(self._output_names, session.run(self._fetches, inputs, options)))
        except Exception as error:
            raise run_failure(error) from error

    def dispatch(self, inputs: Mapping[str, Buffer], outputs: Mapping[str, Buffer]) -> None:
        """For the CPU provider. Another would copy an input when it is bound, and so miss a later write."""
        writable = self.writable(inputs, outputs)
        targets = {name: array for name, buffer in writable.items() if (array := buffer.host_memory()) is not None}
        if not targets:
            return super().dispatch(inputs, outputs)
        feeds = {name: buffer.on_host() for name, buffer in inputs.items()}
        try:
            binding = self._idle_bindings.pop()
        except IndexError:
            binding = self.new_binding()
        results = binding.run(feeds, targets)
        self._idle_bindings.append(binding)
        for name, buffer in outputs.items():
            buffer.hold(targets[name] if name in targets else results[name].numpy())

    def release_captured_graph(self, number: int) -> None:
        self._started().release_captured_graph(number)

    def new_binding(self, place: tuple[str, int] = HOST) -> Binding:
        return Binding(self._started(), self._output_names, place)
