"""Finding an execution provider, built into ONNX Runtime or in a library of its own, and compiling for it."""

import functools
import os
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...errors import NotSupportedError
from ...ir.graph import Graph
from ...runtime.executable import Executable
from ..base import Settings
from ..gpu import why_no_gpu
from .provider_session import ProviderSession
from .session import Prepared, import_runtime, prepare

OPTION_NAMES = ("provider", "provider_library", "provider_options")

_MICROSOFT = "com.microsoft"
_SUFFIX = "ExecutionProvider"
CPU, CUDA, DIRECTML, WEBGPU = (name + _SUFFIX for name in ("CPU", "CUDA", "Dml", "WebGpu"))

# For built-in providers, most of which do not tell. One that is not here is taken to run where the user says.
_DEVICE_OF = {
    **dict.fromkeys(("CPU", "ACL", "Dnnl", "Xnnpack"), "cpu"),
    **dict.fromkeys(("CUDA", "Dml", "MIGraphX", "NvTensorRTRTX", "ROCM", "Tensorrt", "WebGpu"), "gpu"),
    **dict.fromkeys(("CANN", "QNN", "VitisAI"), "npu"),
}

_locks: dict[str, Any] = {}
_registering = threading.Lock()


@dataclass(frozen=True)
class Provider:
    name: str
    options: Mapping[str, str]
    plugged_device: Any = None  # The runtime's record of the device, if the provider comes from a library.

    def compile(self, graph: Graph, settings: Settings) -> Executable:
        prepared = prepare(graph, settings)
        if self.name == DIRECTML:
            prepared = _for_directml(prepared)
        if self.plugged_device is not None:
            prepared.options.add_provider_for_devices([self.plugged_device], dict(self.options))
        built_in = [(self.name, dict(self.options))] if self.plugged_device is None else None
        return ProviderSession(prepared, built_in, self.name, _lock_of(self.name))


def _for_directml(prepared: Prepared) -> Prepared:
    import onnx

    prepared.options.enable_mem_pattern = False
    prepared.options.execution_mode = import_runtime().ExecutionMode.ORT_SEQUENTIAL
    assert isinstance(prepared.model, bytes)
    model = onnx.ModelProto.FromString(prepared.model)  # It is small: the weights are outside it.
    for node in model.graph.node:
        if node.op_type == "Gelu":  # Its kernel is registered only under the name that it had before opset 20.
            node.domain = _MICROSOFT
    if all(opset.domain != _MICROSOFT for opset in model.opset_import):
        model.opset_import.add(domain=_MICROSOFT, version=1)
    return prepared._replace(model=model.SerializeToString())


def _lock_of(provider: str) -> Any:
    """The sessions of WebGPU, and those of DirectML, share a queue and pools that two threads must not use at once."""
    return _locks.setdefault(provider, threading.RLock())


def find_provider(device: str, settings: Settings) -> Provider:
    """The one that `backend_options` names, or else the usual one. Raises `NotSupportedError` if it is not there."""
    name, library, options = _checked(settings.options)
    if name is None and library is None:
        if device == "npu":
            raise NotSupportedError('an NPU needs its vendor\'s provider: name it in backend_options, as "provider"')
        if device == "cpu" and options:
            raise NotSupportedError("the CPU provider takes no provider_options")
        name = CPU if device == "cpu" else WEBGPU
    runtime = import_runtime()
    if library is not None:
        offered = _plug_in(library)
    elif _same(name, WEBGPU) and device == "gpu" and WEBGPU not in _built_in():
        offered = _plug_in_webgpu()
    else:
        offered = [found for found in runtime.get_ep_devices() if "library_path" in found.ep_metadata]
    names = list(dict.fromkeys([found.ep_name for found in offered] + ([] if library else _built_in())))
    chosen = next((known for known in names if name is None or _same(name, known)), None)
    if chosen is None:
        where = library or 'this ONNX Runtime; install a build that has it, or name its "provider_library"'
        raise NotSupportedError(f"the provider {name} is not in {where} (there are: {', '.join(names) or 'none'})")

    records = [found for found in offered if found.ep_name == chosen]
    usual = _DEVICE_OF.get(chosen.removesuffix(_SUFFIX), device)
    # Where a container hides the PCI bus, WebGPU's record names the CPU, and the provider finds the GPU all the same.
    devices = {usual if chosen == WEBGPU else found.device.type.name.lower(): found for found in reversed(records)}
    if device not in (devices or [usual]):
        raise NotSupportedError(f"{chosen} runs on the {' and '.join(map(str.upper, devices or [usual]))} here")
    if chosen == WEBGPU and (reason := why_no_gpu()):
        raise NotSupportedError(reason)
    return Provider(chosen, _default_options(chosen, settings) | options, devices.get(device))


def _default_options(provider: str, settings: Settings) -> dict[str, str]:
    if provider == WEBGPU:
        power = {} if settings.power_preference == "default" else {"powerPreference": settings.power_preference}
        # It then keeps the low half of an int64. The table lets only positions through, which fit.
        return {"enableInt64": "1"} | power
    if provider == CUDA and settings.precision != "float16":
        return {"use_tf32": "0"}  # TF32 has the 10 bits of precision that float16 has.
    return {}


def _checked(given: Mapping[str, Any]) -> tuple[str | None, Path | None, dict[str, str]]:
    name, library, options = (given.get(key) for key in OPTION_NAMES)
    if not isinstance(name, str | None):
        raise TypeError(f"backend_options: provider must be a name, such as 'CUDA'; got {name!r}")
    if not isinstance(library, str | os.PathLike | None):
        raise TypeError(f"backend_options: provider_library must be a path; got {library!r}")
    if not isinstance(options, Mapping | None):
        raise TypeError(f"backend_options: provider_options must be a dict; got {options!r}")
    texts = {str(key): str(int(value) if isinstance(value, bool) else value) for key, value in (options or {}).items()}
    return name, None if library is None else Path(library).resolve(), texts


def _same(given: str | None, known: str) -> bool:
    return given is not None and given.lower() in (known.lower(), known.removesuffix(_SUFFIX).lower())


def _built_in() -> list[str]:
    plugged = {found.ep_name for found in import_runtime().get_ep_devices() if "library_path" in found.ep_metadata}
    return [name for name in import_runtime().get_available_providers() if name not in plugged]


def _plug_in(library: Path) -> list[Any]:
    """The devices that the providers of a library offer. It is registered unless it already has some."""
    runtime = import_runtime()

    def offered() -> list[Any]:
        return [
            found
            for found in runtime.get_ep_devices()
            if "library_path" in found.ep_metadata and Path(found.ep_metadata["library_path"]).resolve() == library
        ]

    with _registering:
        if not offered():
            try:
                runtime.register_execution_provider_library(f"webnn_native:{library}", str(library))
            except Exception as error:  # Its exceptions have no common base.
                raise NotSupportedError(f"cannot load the provider library {library}: {error}") from error
            if not offered():
                runtime.unregister_execution_provider_library(f"webnn_native:{library}")
        return offered()


@functools.cache
def _plug_in_webgpu() -> list[Any]:
    if reason := why_no_gpu():
        raise NotSupportedError(reason)
    try:
        import onnxruntime_ep_webgpu as plugin
    except ImportError as error:
        raise NotSupportedError(f"{error}; install it with: pip install onnxruntime-ep-webgpu") from error
    library = Path(plugin.get_library_path()).resolve()
    if offered := _plug_in(library):
        return offered
    # The plug-in looks for a GPU on the PCI bus, which containers often hide. `why_no_gpu` has already made sure.
    os.environ.setdefault("ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER", "1")
    return _plug_in(library)
