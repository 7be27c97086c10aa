"""Which backends there are, and which of them a context gets."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from ..errors import NotSupportedError
from .base import Backend, Settings
from .coreml.runtime import CoreMLBackend
from .onnx.directml import DirectMLBackend
from .onnx.runtime import OnnxRuntimeBackend
from .reference import ReferenceBackend
from .tflite.runtime import TfliteBackend

DEVICES = ("cpu", "gpu", "npu")

# In order of preference.
_BACKENDS: dict[str, type[Backend]] = {
    backend.name: backend
    for backend in (CoreMLBackend, DirectMLBackend, OnnxRuntimeBackend, TfliteBackend, ReferenceBackend)
}


@dataclass(frozen=True)
class BackendInfo:
    """Whether a backend can run on this machine: its `name`, its `devices` and, if it has none, the `reason`."""

    name: str
    available: bool
    devices: tuple[str, ...]
    reason: str | None


def available_backends() -> list[BackendInfo]:
    """Every backend, whether or not it can run here. Finding out imports each runtime that is installed."""
    found = []
    for name, backend in _BACKENDS.items():
        reasons = {device: backend.missing(device, Settings()) for device in DEVICES}
        devices = tuple(device for device, reason in reasons.items() if reason is None)
        found.append(BackendInfo(name, bool(devices), devices, None if devices else reasons["cpu"]))
    return found


class Selection(NamedTuple):
    backends: list[Backend]  # The one asked for, then those that it falls back on.
    missing_device: str | None  # Why it is on the CPU, if another device was asked for.


def select(name: str, device: str | None, preferred: tuple[str, ...], fallback: bool, settings: Settings) -> Selection:
    """`device` is a demand. Without one, the first of the `preferred` devices that exists is taken."""
    if name != "auto" and name not in _BACKENDS:
        raise TypeError(f"backend must be one of auto, fastest, {', '.join(_BACKENDS)}; got {name!r}")
    candidates = list(_BACKENDS.values()) if name == "auto" else [_BACKENDS[name]]
    takers = [candidate for candidate in candidates if set(settings.options) <= set(candidate.option_names)]
    if not takers:
        known = [key for candidate in candidates for key in candidate.option_names]
        raise TypeError(f"backend_options: {name!r} takes {known or 'none'}; got {list(settings.options)}")
    candidates = takers
    devices = preferred if device is None else (device, "cpu")
    pairs = ((candidate, kind) for kind in devices for candidate in candidates)
    chosen = next(
        (candidate(kind, settings) for candidate, kind in pairs if not candidate.missing(kind, settings)), None
    )
    if chosen is None:
        raise NotSupportedError(f"the backend {name!r} is not available: {candidates[0].missing('cpu', settings)}")

    missing_device = None
    if device not in (None, chosen.device):
        reasons = "; ".join(f"{candidate.name}: {candidate.missing(device, settings)}" for candidate in candidates)
        missing_device = f"no {device.upper()} is available ({reasons})"
        if not fallback:
            raise NotSupportedError(missing_device)
    return Selection([chosen, *_cpu_backends_behind(chosen)] if fallback else [chosen], missing_device)


def _cpu_backends_behind(chosen: Backend) -> list[Backend]:
    settings = replace(chosen.settings, precision="exact", options={})
    return [
        backend("cpu", settings)
        for backend in _BACKENDS.values()
        if (backend.name, "cpu") != (chosen.name, chosen.device) and not backend.missing("cpu", settings)
    ]
