"""Which backends there are, and which of them a context gets."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from ..backends.base import Backend, Settings
from ..backends.coreml.backend import CoreMLBackend
from ..backends.litert.backend import TfliteBackend
from ..backends.onnxruntime.backend import OnnxRuntimeBackend
from ..backends.onnxruntime.directml import DirectMLBackend
from ..backends.plugin import plugin_backends
from ..backends.reference import ReferenceBackend
from ..errors import NotSupportedError

DEVICES = ("cpu", "gpu", "npu")

# In order of preference.
_BUILT_IN: dict[str, type[Backend]] = {
    backend.name: backend
    for backend in (CoreMLBackend, DirectMLBackend, OnnxRuntimeBackend, TfliteBackend, ReferenceBackend)
}
_FOR_THE_CPU = (OnnxRuntimeBackend, TfliteBackend, ReferenceBackend)


def all_backends() -> dict[str, type[Backend]]:
    return _BUILT_IN | {name: backend for name, backend in plugin_backends().items() if name not in _BUILT_IN}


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
    return BackendInfo(name, bool(devices), devices, None if devices else _main_reason(name, missing))


class Selection(NamedTuple):
    policy: Literal["named", "auto", "fastest"]
    # The backends that a graph may be given to, the best first. Each is followed by those that it falls back on.
    candidates: list[list[Backend]]
    device_is_demanded: bool
    missing_device: str | None  # Why it is on the CPU, if another device was asked for.

    @property
    def backends(self) -> list[Backend]:
        return self.candidates[0]


def select(name: str, device: str | None, preferred: tuple[str, ...], fallback: bool, settings: Settings) -> Selection:
    """`device` is a demand. Without one, the first of the `preferred` devices that exists is taken."""
    policy: Literal["named", "auto", "fastest"] = (
        "auto" if name == "auto" else "fastest" if name == "fastest" else "named"
    )
    kinds = _kinds(name, settings)
    reasons: dict[tuple[type[Backend], str], str | None] = {}

    def found_on(devices: Sequence[str]) -> list[Backend]:
        # Core ML is the way to Apple's accelerators. Unless it is named, the CPU is left to the proven runtimes.
        pairs = [(k, d) for d in devices for k in kinds if policy != "auto" or d != "cpu" or k is not CoreMLBackend]
        present = (
            kind(d, settings) for kind, d in pairs if not reasons.setdefault((kind, d), kind.missing(d, settings))
        )
        return list(present if policy == "fastest" else itertools.islice(present, 1))

    found = found_on(preferred if device is None else (device,))
    missing_device = None
    if not found and device not in (None, "cpu"):
        causes = "; ".join(
            f"{kind.name}: {reasons[kind, str(device)]}"
            for kind in kinds
            if kind is not ReferenceBackend or policy == "named"
        )
        missing_device = f"no {str(device).upper()} is available ({causes})"
        found = found_on(("cpu",))
    elif not found and device is None and preferred == ("gpu", "cpu"):
        found = found_on(("npu",))  # A plug-in may have nothing else.
    if not found:
        missing = {d: reason for (kind, d), reason in reasons.items() if kind is kinds[0] and reason}
        raise NotSupportedError(
            f"the backend {name!r} is not available: {_main_reason(kinds[0].name, missing, device)}"
        )
    if missing_device and not fallback:
        raise NotSupportedError(missing_device)

    behind = _on_the_cpu(settings) if fallback or policy == "auto" else []
    if policy == "auto" and (fallback or device in (None, "cpu")):
        found += [backend for backend in behind if not _same(backend, found[0]) and backend.table is not None]
    elif policy == "fastest":
        found = [backend for backend in found if backend.table is not None] or found
    chains = [[first, *(b for b in behind if fallback and not _same(b, first))] for first in found]
    return Selection(policy, chains, device is not None or bool(settings.options), missing_device)


def _kinds(name: str, settings: Settings) -> list[type[Backend]]:
    if name == "auto":
        kinds = list(_BUILT_IN.values())
    elif name in _BUILT_IN:
        kinds = [_BUILT_IN[name]]
    else:
        known = all_backends()
        if name != "fastest" and name not in known:
            raise TypeError(f"backend must be one of auto, fastest, {', '.join(known)}; got {name!r}")
        kinds = list(known.values()) if name == "fastest" else [known[name]]
    takers = [kind for kind in kinds if set(settings.options) <= set(kind.option_names)]
    if not takers and name == kinds[0].name not in _BUILT_IN and len(missing_devices(kinds[0])) == len(DEVICES):
        return kinds  # A plug-in that did not load, which is the thing to report.
    if not takers:
        keys = list(dict.fromkeys(key for kind in kinds for key in kind.option_names))
        raise TypeError(f"backend_options: {name!r} takes {keys or 'none'}; got {list(settings.options)}")
    return takers


def _main_reason(name: str, missing: dict[str, str], device: str | None = None) -> str:
    return missing.get(device or ("gpu" if name == DirectMLBackend.name else "cpu")) or next(iter(missing.values()))


def _on_the_cpu(settings: Settings) -> list[Backend]:
    exact = replace(settings, precision="exact", options={})
    return [kind("cpu", exact) for kind in _FOR_THE_CPU if not kind.missing("cpu", exact)]


def _same(a: Backend, b: Backend) -> bool:
    return (a.name, a.device, bool(a.settings.options)) == (b.name, b.device, bool(b.settings.options))
