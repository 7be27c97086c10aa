"""Which backends there are, and which of them can run here."""

from dataclasses import dataclass

from .base import DEVICES, Backend, Settings
from .coreml.backend import CoreMLBackend
from .litert.backend import TfliteBackend
from .onnxruntime.backend import OnnxRuntimeBackend
from .onnxruntime.directml import DirectMLBackend
from .plugin import plugin_backends
from .reference import ReferenceBackend

# In order of preference.
BUILT_IN: dict[str, type[Backend]] = {
    backend.name: backend
    for backend in (CoreMLBackend, DirectMLBackend, OnnxRuntimeBackend, TfliteBackend, ReferenceBackend)
}
FOR_THE_CPU = (OnnxRuntimeBackend, TfliteBackend, ReferenceBackend)


def all_backends() -> dict[str, type[Backend]]:
    return BUILT_IN | {name: backend for name, backend in plugin_backends().items() if name not in BUILT_IN}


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


def missing_devices(backend: type[Backend]) -> dict[str, str]:
    """The devices that a backend cannot use here, each with the reason."""
    return {device: reason for device in DEVICES if (reason := backend.missing(device, Settings()))}


def describe_backend(name: str, missing: dict[str, str]) -> BackendInfo:
    devices = tuple(device for device in DEVICES if device not in missing)
    return BackendInfo(name, bool(devices), devices, None if devices else main_reason(name, missing))


def main_reason(name: str, missing: dict[str, str], device: str | None = None) -> str:
    return missing.get(device or ("gpu" if name == DirectMLBackend.name else "cpu")) or next(iter(missing.values()))
