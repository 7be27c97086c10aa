"""Which backends a context may give its graphs to."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

from ..backends.base import DEVICES, Backend, Settings
from ..backends.coreml.backend import CoreMLBackend
from ..backends.reference import ReferenceBackend
from ..backends.registry import BUILT_IN, FOR_THE_CPU, all_backends, main_reason, missing_devices
from ..errors import NotSupportedError


class Candidates(NamedTuple):
    policy: Literal["named", "auto", "fastest"]
    # The backends that a graph may be given to, the best first. Each is followed by those that it falls back on.
    chains: list[list[Backend]]
    device_is_demanded: bool
    missing_device: str | None  # Why it is on the CPU, if another device was asked for.

    @property
    def first(self) -> Backend:
        return self.chains[0][0]


def find_candidates(
    name: str, device: str | None, preferred: tuple[str, ...], fallback: bool, settings: Settings
) -> Candidates:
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
        raise NotSupportedError(f"the backend {name!r} is not available: {main_reason(kinds[0].name, missing, device)}")
    if missing_device and not fallback:
        raise NotSupportedError(missing_device)

    behind = _on_the_cpu(settings) if fallback or policy == "auto" else []
    if policy == "auto" and (fallback or device in (None, "cpu")):
        found += [backend for backend in behind if not _same(backend, found[0]) and backend.target is not None]
    elif policy == "fastest":
        found = [backend for backend in found if backend.target is not None] or found
    chains = [[first, *(b for b in behind if fallback and not _same(b, first))] for first in found]
    return Candidates(policy, chains, device is not None or bool(settings.options), missing_device)


def _kinds(name: str, settings: Settings) -> list[type[Backend]]:
    if name == "auto":
        kinds = list(BUILT_IN.values())
    elif name in BUILT_IN:
        kinds = [BUILT_IN[name]]
    else:
        known = all_backends()
        if name != "fastest" and name not in known:
            raise TypeError(f"backend must be one of auto, fastest, {', '.join(known)}; got {name!r}")
        kinds = list(known.values()) if name == "fastest" else [known[name]]
    takers = [kind for kind in kinds if set(settings.options) <= set(kind.option_names)]
    if not takers and name == kinds[0].name not in BUILT_IN and len(missing_devices(kinds[0])) == len(DEVICES):
        return kinds  # A plug-in that did not load, which is the thing to report.
    if not takers:
        keys = list(dict.fromkeys(key for kind in kinds for key in kind.option_names))
        raise TypeError(f"backend_options: {name!r} takes {keys or 'none'}; got {list(settings.options)}")
    return takers


def _on_the_cpu(settings: Settings) -> list[Backend]:
    exact = replace(settings, precision="exact", options={})
    return [kind("cpu", exact) for kind in FOR_THE_CPU if not kind.missing("cpu", exact)]


def _same(a: Backend, b: Backend) -> bool:
    return (a.name, a.device, bool(a.settings.options)) == (b.name, b.device, bool(b.settings.options))
