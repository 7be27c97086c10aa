"""Which backends there are, and which of them can run here."""

import importlib
from dataclasses import dataclass

from .base import DEVICES, Backend, Settings

# In the order in which they are listed. A backend's module is imported only once it is asked for.
BUILT_IN = {
    "coreml": "coreml.backend.CoreMLBackend",
    "directml": "onnxruntime.directml.DirectMLBackend",
    "onnxruntime": "onnxruntime.backend.OnnxRuntimeBackend",
    "tflite": "litert.backend.TfliteBackend",
    "reference": "reference.ReferenceBackend",
    "openvino": "openvino.backend.OpenVinoBackend",
    "coreai": "coreai.backend.CoreAIBackend",
}
FALLBACKS = ("onnxruntime", "tflite", "reference")


def built_in(name: str) -> type[Backend]:
    module, _, attribute = BUILT_IN[name].rpartition(".")
    return getattr(importlib.import_module(f".{module}", __package__), attribute)


def named_backend(name: str) -> type[Backend] | None:
    return built_in(name) if name in BUILT_IN else _plugins().get(name)


def all_backends() -> dict[str, type[Backend]]:
    return {name: built_in(name) for name in BUILT_IN} | _plugins()


def _plugins() -> dict[str, type[Backend]]:
    from .plugin import plugin_backends

    return {name: backend for name, backend in plugin_backends().items() if name not in BUILT_IN}


@dataclass(frozen=True)
class BackendInfo:
    """Whether a backend can run on this machine: its `name`, its `devices` and, if it has none, the `reason`."""

    name: str
    available: bool
    devices: tuple[str, ...]
    reason: str | None


def available_backends() -> list[BackendInfo]:
    """Every backend, whether or not it can run here. Finding out imports each runtime that is installed."""
    return [describe_backend(name, missing_devices(backend)) for name, backend in all_backends().items()]


def tried_unasked() -> list[BackendInfo]:
    """The backends that a tool goes through if it is given none."""
    kinds = all_backends()
    return [info for info in available_backends() if not kinds[info.name].is_only_for_checking()]


def missing_devices(backend: type[Backend]) -> dict[str, str]:
    """The devices that a backend cannot use here, each with the reason."""
    return {device: reason for device in DEVICES if (reason := backend.missing(device, Settings()))}


def describe_backend(name: str, missing: dict[str, str]) -> BackendInfo:
    devices = tuple(device for device in DEVICES if device not in missing)
    return BackendInfo(name, bool(devices), devices, None if devices else main_reason(name, missing))


def main_reason(name: str, missing: dict[str, str], device: str | None = None) -> str:
    return missing.get(device or ("gpu" if name == "directml" else "cpu")) or next(iter(missing.values()))
