"""What ONNX Runtime's `SessionOptions` and `RunOptions` mean here. Most only tune its own engine."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ..backends.onnxruntime.session import import_runtime
from ..context import MAX_THREADS
from ..errors import NotSupportedError
from ..importers.onnx.header import Header
from ..importers.source import Declared
from . import probes

# Entries that change the answer, or are about ONNX Runtime's own graph, with the values at which they do neither.
_OFF = ("0",)
_ORIGINAL_ONLY = {
    "ep.cpu.qmoe_deferred_scale": _OFF,
    "mlas.enable_gemm_fastmath_arm64_bfloat16": _OFF,
    "mlas.qnbit.force_fp32": _OFF,
    "mlas.use_lut_gemm": _OFF,
    "optimization.enable_cast_chain_elimination": _OFF,
    "optimization.enable_gelu_approximation": _OFF,
    "session.compile_only": _OFF,
    "session.disable_quant_qdq": _OFF,
    "session.enable_dq_matmulnbits_fusion": _OFF,
    "session.enable_quant_qdq_cleanup": _OFF,
    "session.gqa_value_layout": ("BNSH",),
    "session.load_model_format": ("ONNX",),
    "session.moe.offload.mode": ("off",),
    "session.qdq_matmulnbits_accuracy_level": ("0", "1"),
    "session.record_ep_graph_assignment_info": _OFF,
    "session.set_denormal_as_zero": _OFF,
}


def context_options(options: Any) -> dict[str, Any]:
    """The arguments of `create_context` that `options` stand for."""
    if options is None:
        return {}
    if not hasattr(options, "intra_op_num_threads"):
        raise TypeError(f"sess_options must be an onnxruntime.SessionOptions; got {type(options).__name__}")
    found: dict[str, Any] = {}
    if options.intra_op_num_threads > 0:
        found["threads"] = min(options.intra_op_num_threads, MAX_THREADS)
    if _entry(options, "session.disable_cpu_ep_fallback") == "1":
        found["fallback"] = False
    return found


def default_options() -> Any:
    try:
        return import_runtime().SessionOptions()
    except ImportError:
        return None


def data_folder(options: Any) -> Path | None:
    """Where a model that is given as bytes has its external data."""
    folder = _entry(options, "session.model_external_initializers_file_folder_path")
    return Path(folder).absolute() if folder else None


def writes_a_model(options: Any) -> bool:
    return bool(getattr(options, "optimized_model_filepath", "")) or _entry(options, "ep.context_enable") == "1"


def is_unoptimized(options: Any) -> bool:
    return _is_original(options) and int(options.graph_optimization_level) == 0


def holds_providers(options: Any) -> bool:
    """From `add_provider`, `add_provider_for_devices` or a selection policy."""
    return hasattr(options, "has_providers") and options.has_providers()


def check_supported(options: Any, header: Header) -> None:
    """Raises `NotSupportedError` for what only ONNX Runtime's own engine can honour."""
    if not _is_original(options):
        return
    for key, neutral in _ORIGINAL_ONLY.items():
        if (value := _entry(options, key)) and value not in neutral:
            raise NotSupportedError(f"the SessionOptions set {key}={value}")
    if not (header.weights or header.data_files):
        return
    # Weights that the options supply cannot be read back, and nor can their names. But adding a name twice fails.
    copy = probes.copy_of(options)
    zero = import_runtime().OrtValue.ortvalue_from_numpy(np.zeros(1, np.float32))
    replaced = [
        *_taken(header.weights, lambda name: copy.add_initializer(name, zero)),
        *_taken(header.weights, lambda name: copy.add_external_initializers([name], [zero])),
    ]
    if header.data_files and hasattr(options, "add_external_initializers_from_files_in_memory"):
        replaced += _files_in_memory(options, header.data_files)
    if replaced:
        raise NotSupportedError(f"the SessionOptions replace the weights in {replaced}, and cannot be read")


def fixed_dimensions(options: Any, inputs: Mapping[str, Declared], header: Header) -> dict[str, int]:
    """The free-dimension overrides, by name or by denotation, as `dims` for `load`."""
    free = {
        name: shape
        for name, (_, shape) in inputs.items()
        if name in header.types and shape and not all(isinstance(size, int) for size in shape)
    }
    if not free or not _is_original(options):
        return {}
    copy = probes.copy_of(options)
    if _entry(copy, "ep.context_enable") == "1":
        copy.add_session_config_entry("ep.context_enable", "0")
    try:
        overridden = probes.passing_session({name: header.types[name] for name in free}, copy).get_inputs()
    except Exception as error:  # Its exceptions have no common base.
        raise NotSupportedError(f"the SessionOptions do not fit the model: {error}") from error
    found: dict[str, int | None] = {}
    for arg in overridden:
        for axis, (declared, given) in enumerate(zip(free[arg.name], arg.shape)):
            if not isinstance(declared, int):
                name, size = declared or f"{arg.name}[{axis}]", given if isinstance(given, int) else None
                if size == 0 or found.setdefault(name, size) != size:
                    raise NotSupportedError(f"the SessionOptions give the dimension {name!r} two sizes, or 0")
    return {name: size for name, size in found.items() if size is not None and size > 0}  # -1 leaves it free.


def has_adapters(run_options: Any) -> bool:
    """An active LoRA adapter cannot be read back either. It feeds inputs, so a model without them fails to run."""
    if not hasattr(run_options, "add_active_adapter"):
        return False
    try:
        probes.smallest_session().run(None, {"x": np.zeros((), np.float32)}, run_options)
    except Exception as error:
        return "input name" in str(error).lower()  # Other options fail there too, as one that shrinks a GPU's arena.
    return False


def _is_original(options: Any) -> bool:
    """Where ONNX Runtime is not installed, any object with the same attributes will do."""
    return hasattr(options, "get_session_config_entry")


def _entry(options: Any, key: str) -> str | None:
    try:
        return options.get_session_config_entry(key) if _is_original(options) else None
    except RuntimeError:  # It is not set.
        return None


def _files_in_memory(options: Any, locations: Iterable[str]) -> list[str]:
    bare, content = [name.removeprefix("./").removeprefix(".\\") for name in locations], bytes(4)

    def taken_with(prefix: str) -> list[str]:
        """Each spelling is tried on a new copy, since some releases take them all for one name."""
        add = probes.copy_of(options).add_external_initializers_from_files_in_memory
        return _taken(bare, lambda name: add([prefix + name], [content], [len(content)]))

    return taken_with("") or taken_with("./") or taken_with(".\\")


def _taken(names: Iterable[str], add: Callable[[str], object]) -> list[str]:
    def is_taken(name: str) -> bool:
        try:
            add(name)
        except Exception:  # Its exceptions have no common base.
            return True
        return False

    return list(filter(is_taken, dict.fromkeys(names)))
