"""Which backends a context may give its graphs to. A runtime is imported only once a graph gets as far as it."""

import itertools
import platform
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple, TypeAlias

from ..backends.base import DEVICES, Backend, Settings
from ..backends.gpu import why_no_gpu
from ..backends.registry import BUILT_IN, FALLBACKS, all_backends, built_in, main_reason, missing_devices, named_backend
from ..errors import NotSupportedError
from .lazy_list import LazyList

Policy: TypeAlias = Literal["named", "auto", "fastest"]

# For the backend that "auto" starts with on a GPU. Beside DirectML, ONNX Runtime has the providers of Windows ML.
_RIVALS = {"directml": ("onnxruntime", "tflite"), "onnxruntime": ("tflite",)}


class Candidates(NamedTuple):
    policy: Policy
    # The backends that a graph may be given to, the best first. Each is followed by those that it falls back on.
    # Reading an item imports its runtime, so read no further than is needed.
    chains: Sequence[Sequence[Backend]]
    device_is_demanded: bool
    missing_device: str | None  # Why it is on the CPU, if another device was asked for.
    fallback: bool = True  # Whether a part may run elsewhere than was asked for.
    rivals: Sequence[Sequence[Backend]] = ()  # Other ways to the same GPU, which "auto" times on a shape that repeats.

    @property
    def first(self) -> Backend:
        return self.chains[0][0]

    def with_each(self, change: Callable[[Backend], Backend]) -> "Candidates":
        chains, rivals = (LazyList(LazyList(map(change, c)) for c in kind) for kind in (self.chains, self.rivals))
        return self._replace(chains=chains, rivals=rivals)

    def taking_dynamic_dimensions(self) -> Sequence[Sequence[Backend]]:
        """Without fallbacks, so a graph that needs one is built for each shape."""
        return LazyList(
            chain[:1]
            for chain in self.chains
            if chain[0].takes_dynamic_dimensions
            and (chain[0].device == self.first.device or not self.device_is_demanded)
        )

    def proven_on_the_cpu(self) -> Sequence[Backend] | None:
        return next((chain for chain in self.chains if chain[0].device == "cpu" and chain[0].proven), None)

    def cpu_to_beat(self) -> Backend | None:
        """What a GPU has to be faster than, at the same precision, if "auto" chose it and it is a real one."""
        first = self.first
        if self.policy != "auto" or self.device_is_demanded or first.device != "gpu" or first.is_software:
            return None
        if (chain := self.proven_on_the_cpu()) is None or first.precision in ("exact", "float16"):
            return chain[0] if chain else None
        return type(chain[0])("cpu", replace(chain[0].settings, precision=first.precision))


def find_candidates(
    name: str, device: str | None, preferred: tuple[str, ...], fallback: bool, settings: Settings
) -> Candidates:
    """`device` is a demand. Without one, the first of the `preferred` devices that exists is taken."""
    policy: Policy = "auto" if name == "auto" else "fastest" if name == "fastest" else "named"
    kinds = _kinds(name, settings)
    is_plain_auto = policy == "auto" and not settings.options
    reasons: dict[tuple[str, str], str] = {}

    def present_on(devices: Sequence[str]) -> Iterator[Backend]:
        for d in devices:
            for kind in map(built_in, _auto_names(d, explains=d == device)) if is_plain_auto else kinds:
                if reason := kind.missing(d, settings):
                    reasons[kind.name, d] = reason
                else:
                    yield kind(d, settings)

    def found_on(devices: Sequence[str]) -> list[Backend]:
        return list(itertools.islice(present_on(devices), None if policy == "fastest" else 1))

    found = found_on(preferred if device is None else (device,))
    missing_device = None
    if not found and device not in (None, "cpu"):
        causes = "; ".join(
            f"{kind}: {reason}" for (kind, _), reason in reasons.items() if kind != "reference" or policy == "named"
        )
        missing_device = f"no {str(device).upper()} is available ({causes})"
        # The options were meant for that device. But a provider that they name is never replaced.
        if settings.options.keys().isdisjoint({"provider", "provider_library"}):
            settings = replace(settings, options={})
        found = found_on(("cpu",))
    elif not found and device is None and preferred == ("gpu", "cpu"):
        found = found_on(("npu",))  # A plug-in may have nothing else.
    if not found:
        missing = {d: reason for (kind, d), reason in reasons.items() if kind == kinds[0].name}
        raise NotSupportedError(f"the backend {name!r} is not available: {main_reason(kinds[0].name, missing, device)}")
    if missing_device and not fallback:
        raise NotSupportedError(missing_device)

    behind = LazyList(_on_the_cpu(settings))

    def others_than(first: Backend) -> Iterator[Backend]:
        return (backend for backend in behind if not _same(backend, first))

    if policy == "fastest":
        found = [backend for backend in found if backend.target is not None] or found
    has_spares = policy == "auto" and (fallback or device in (None, "cpu"))
    spares = (backend for backend in others_than(found[0]) if backend.target is not None) if has_spares else ()
    chains = (
        LazyList(itertools.chain([first], others_than(first) if fallback else ()))
        for first in itertools.chain(found, spares)
    )

    def rivals() -> Iterator[Sequence[Backend]]:
        first = found[0]
        if not is_plain_auto or first.device != "gpu" or first.is_software:
            return
        for kind in map(built_in, _RIVALS.get(first.name, ())):
            if not kind.missing("gpu", settings):
                yield LazyList(itertools.chain([kind("gpu", settings)], behind if fallback else ()))

    is_demanded = device is not None or bool(settings.options)
    return Candidates(policy, LazyList(chains), is_demanded, missing_device, fallback, LazyList(rivals()))


def _auto_names(device: str, explains: bool) -> Iterator[str]:
    """What "auto" tries, if no options name a backend. Unless it `explains` each refusal, a sure one costs no import.

    Core AI and Core ML are the ways to Apple's accelerators, and OpenVINO to Intel's NPUs. None is taken for the CPU.
    """
    explains = explains and device != "cpu"
    if device != "cpu" and (explains or platform.mac_ver()[0]):
        yield from ("coreai", "coreml") if not built_in("coreai").is_only_for_checking() else ("coreml",)
    if explains or (device == "gpu" and sys.platform == "win32"):
        yield "directml"
    yield "onnxruntime"
    if explains or device == "cpu" or (device == "gpu" and not why_no_gpu()):
        yield "tflite"
    if device != "gpu":
        yield "reference" if device == "cpu" else "openvino"


def _kinds(name: str, settings: Settings) -> Sequence[type[Backend]]:
    kinds: Sequence[type[Backend]]
    if name == "auto":
        kinds = LazyList(kind for kind in map(built_in, BUILT_IN) if not kind.is_only_for_checking())
    elif name == "fastest":
        kinds = [kind for kind in all_backends().values() if not kind.is_only_for_checking()]
    elif (named := named_backend(name)) is not None:
        kinds = [named]
    else:
        raise TypeError(f"backend must be one of auto, fastest, {', '.join(all_backends())}; got {name!r}")
    if not settings.options:
        return kinds
    takers = [kind for kind in kinds if set(settings.options) <= set(kind.option_names)]
    if not takers and name == kinds[0].name not in BUILT_IN and len(missing_devices(kinds[0])) == len(DEVICES):
        return kinds  # A plug-in that did not load, which is the thing to report.
    if not takers:
        keys = list(dict.fromkeys(key for kind in kinds for key in kind.option_names))
        raise TypeError(f"backend_options: {name!r} takes {keys or 'none'}; got {list(settings.options)}")
    return takers


def _on_the_cpu(settings: Settings) -> Iterator[Backend]:
    exact = replace(settings, precision="exact", options={})
    return (kind("cpu", exact) for kind in map(built_in, FALLBACKS) if not kind.missing("cpu", exact))


def _same(a: Backend, b: Backend) -> bool:
    return (a.name, a.device, bool(a.settings.options)) == (b.name, b.device, bool(b.settings.options))
