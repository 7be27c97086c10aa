"""Starting and running an ONNX Runtime session, on any provider."""

import os
from types import ModuleType
from typing import Any, NamedTuple

from ...errors import OperationError
from ...ir.data_types import Array
from ...ir.graph import Graph
from ...ir.weights import Weight
from ..base import Executable, Settings

_DISABLED_OPTIMIZERS = [
    "SkipLayerNormFusion",  # The fused kernel is slower than the two that it replaces.
    "DoubleQDQPairsRemover",  # It merges two quantisations into one that rounds differently.
    "QDQPropagationTransformer",  # It adds quantise nodes that the graph lacks, some of a type that does not compile.
    "WeightBiasQuantization",  # It quantises float weights and biases that the user left in float.
    "DivMulFusion",  # In (1 / x) * y it loses the axes that the 1 broadcasts to.
    "Pad_Fusion",  # In some releases a pool then ignores the zeros that the pad put in.
]
# ONNX Runtime folds constants too. It may transpose or widen a weight, but not blow a small constant up.
_LEAST_FOLDING_LIMIT = 16 << 20


def import_runtime() -> ModuleType:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    return onnxruntime


class Prepared(NamedTuple):
    """What a session is made from. A provider adds its own settings to `options`."""

    model: bytes | str
    options: Any
    output_names: dict[str, str]
    lent: list[Array]  # The session reads this memory, but does not hold it.


def session_options(settings: Settings) -> Any:
    options = import_runtime().SessionOptions()
    options.log_severity_level = 4  # Failures arrive as exceptions.
    options.intra_op_num_threads = settings.threads or 0
    # Otherwise idle threads spin for 50 ms after each run, and slow down whatever the program does next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # Otherwise a matmul with dequantised weights has its other operand quantised to int8.
    options.add_session_config_entry("session.qdq_matmulnbits_accuracy_level", "1")
    return options


def prepare(graph: Graph, settings: Settings) -> Prepared:
    from .model import write_model

    files: dict[str, Array] = {}

    def lend(weight: Weight) -> tuple[str, int]:
        """Each weight poses as a file of its own, which the runtime is handed in memory."""
        name = f"weight{len(files)}"
        files[name] = weight.stored_bytes()
        return name, 0

    model = write_model(graph, lend)
    sizes = [data.size for data in files.values()]
    options = session_options(settings)
    if files:
        options.add_external_initializers_from_files_in_memory(list(files), list(files.values()), sizes)
    # From release 1.31 on; earlier ones ignore it, and copy.
    options.add_session_config_entry("session.use_external_initializer_file_buffers_directly", "1")
    limit = max(_LEAST_FOLDING_LIMIT, 2 * max(sizes, default=0))
    options.add_session_config_entry("optimization.constant_folding_max_output_size_in_bytes", str(limit))
    return Prepared(model.proto.SerializeToString(), options, model.output_names, list(files.values()))


class Session(Executable):
    """`providers` is as `InferenceSession` takes it, or None if they have been added to the options."""

    def __init__(self, prepared: Prepared, providers: list[Any] | None) -> None:
        try:
            self._session = import_runtime().InferenceSession(
                prepared.model,
                prepared.options,
                providers=providers,
                disabled_optimizers=_DISABLED_OPTIMIZERS,
                enable_fallback=False,
            )
        except Exception as error:  # Its exceptions have no common base.
            raise OperationError(f"ONNX Runtime could not compile the graph: {error}") from error
        self._output_names = prepared.output_names
        self._fetches = list(prepared.output_names.values())
        self._lent = prepared.lent

    def run(self, inputs: dict[str, Array]) -> dict[str, Array]:
        try:
            return dict(zip(self._output_names, self._session.run(self._fetches, inputs)))
        except Exception as error:
            raise OperationError(f"ONNX Runtime failed: {error}") from error

    def run_into(self, inputs: dict[str, Array], outputs: dict[str, Array]) -> None:
        try:
            binding = self._session.io_binding()
            for name, array in inputs.items():
                binding.bind_input(name, "cpu", 0, array.dtype.type, array.shape, array.ctypes.data)
            for name, array in outputs.items():
                binding.bind_output(
                    self._output_names[name], "cpu", 0, array.dtype.type, array.shape, array.ctypes.data
                )
            self._session.run_with_iobinding(binding)
        except Exception as error:
            raise OperationError(f"ONNX Runtime failed: {error}") from error
