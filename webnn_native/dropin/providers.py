"""The context that stands for a list of ONNX Runtime's execution providers."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ..context import MLContext, create_context
from ..errors import FallbackWarning, NotSupportedError
from ..warner import Warner

CPU = "CPUExecutionProvider"

Providers = dict[str, dict[str, str]]  # Each with its options, the preferred one first.

# With any of these, the user has said where to run, and a client's list of providers no longer does.
_PLACING_OPTIONS = {"backend", "device", "accelerated", "power_preference", "backend_options"}
_OUR_BACKENDS = {
    "CoreMLExecutionProvider": "coreml",
    "DmlExecutionProvider": "directml",
    "OpenVINOExecutionProvider": "openvino",
    "XnnpackExecutionProvider": "tflite",
}
_CORE_ML_UNITS: dict[str, dict[str, Any]] = {
    "ALL": {},
    "CPUAndGPU": {"device": "gpu"},
    "CPUAndNeuralEngine": {"device": "npu"},
    "CPUOnly": {"device": "cpu"},
}
# Clients often pass all of `get_available_providers()`, which starts with this one. It runs no ordinary operator.
_AZURE = "AzureExecutionProvider"


def read_providers(providers: Any, provider_options: Any) -> Providers:
    """Either of the forms that ONNX Runtime takes, or one name. Any other is a `ValueError`."""
    if providers is None:
        return {}
    if isinstance(providers, str):
        providers = [providers]
    if not isinstance(providers, Sequence):
        raise ValueError(f"providers must be a list; got {providers!r}")
    pairs: list[Any]
    if not provider_options:
        pairs = [(entry, {}) if isinstance(entry, str) else entry for entry in providers]
    elif isinstance(provider_options, Sequence) and len(provider_options) == len(providers):
        pairs = list(zip(providers, provider_options))
    else:
        raise ValueError(f"provider_options must be a list with a dict for each provider; got {provider_options!r}")
    found: Providers = {}
    for pair in pairs:
        match pair:
            case (str(name), Mapping() as options):
                found.setdefault(name, {str(key): str(value) for key, value in options.items()})
            case _:
                raise ValueError(f"a provider must be a name, or a name and a dict of options; got {pair!r}")
    return found


def forgiven(providers: Any, provider_options: Any) -> Providers:
    """As in ONNX Runtime, a new session runs on the CPU if its providers cannot be read."""
    try:
        return read_providers(providers, provider_options)
    except ValueError as error:
        Warner()(FallbackWarning, f"{error}. The session runs as on {CPU}.")
        return {CPU: {}}


def is_placed(options: Mapping[str, Any]) -> bool:
    return not _PLACING_OPTIONS.isdisjoint(options)


def context_for(providers: Providers, options: Mapping[str, Any]) -> MLContext:
    """A context on the first provider that is available, with `options` for `create_context`, which win."""
    if not providers or is_placed(options):
        return create_context(**options)
    missing: dict[str, str] = {}
    # ONNX Runtime ends every list with the CPU, unless it is told not to fall back.
    for name, own in (providers | {CPU: {}} if options.get("fallback", True) else providers).items():
        try:
            context = _context_on(name, own, options)
        except NotSupportedError as error:
            if name != _AZURE:
                missing[name] = f"{name} is not available: {error}"
            continue
        if missing:
            Warner()(FallbackWarning, f"{'; '.join(missing.values())}. The session runs as on {name}.")
        return context
    raise NotSupportedError("; ".join(missing.values()) or f"none of {list(providers)} runs models")


def _context_on(name: str, own: Mapping[str, str], options: Mapping[str, Any]) -> MLContext:
    reasons = []
    for placing in _ways_to_run(name, own):
        try:
            context = create_context(**placing, **options)
        except NotSupportedError as error:
            reasons.append(str(error))
            continue
        if not (reason := context._candidates.missing_device):
            return context
        reasons.append(reason)
    raise NotSupportedError(reasons[0] if reasons else f"there is no device for the options {dict(own)}")


def _ways_to_run(name: str, options: Mapping[str, str]) -> Iterator[dict[str, Any]]:
    backend = _OUR_BACKENDS.get(name)
    if name == CPU:
        yield {"device": "cpu"}
    elif backend == "tflite":
        yield {"backend": backend, "device": "cpu"}
    elif backend == "directml":
        if "device_id" not in options:
            yield {"backend": backend, "device": "gpu"}
        elif options["device_id"].isdecimal():
            yield {"backend": backend, "device": "gpu", "backend_options": {"adapter": int(options["device_id"])}}
    elif backend == "coreml":
        if (units := _CORE_ML_UNITS.get(options.get("MLComputeUnits", "ALL"))) is not None:
            yield {"backend": backend, **units}
    elif backend == "openvino":
        yield from ({"backend": backend, **way} for way in _openvino_devices(options.get("device_type") or "CPU"))
    elif name != _AZURE:
        theirs = {"provider": name, "provider_options": options}
        for device in ("gpu", "npu", "cpu"):
            yield {"backend": "onnxruntime", "device": device, "backend_options": theirs}


def _openvino_devices(device_type: str) -> Iterator[dict[str, Any]]:
    """In the order of a `device_type` such as "GPU.1", "CPU_FP32" or "AUTO:NPU,CPU"."""
    for kind, number in re.findall(r"(?<!-)([CGN]PU)(?:\.(\d+))?", "GPU,CPU" if device_type == "AUTO" else device_type):
        if kind != "GPU":
            yield {"device": kind.lower()}
        elif preference := _preference_for(f"GPU.{number or 0}"):  # To OpenVINO, "GPU" is the first one.
            yield {"device": "gpu", "power_preference": preference}
        elif not number:
            yield {"device": "gpu"}


def _preference_for(gpu: str) -> str | None:
    """A context chooses between an integrated and a discrete GPU by its `power_preference`."""
    from ..backends.openvino import library

    for preference in () if library.why_unusable() else ("default", "low-power"):
        if (found := library.find_device("gpu", preference)) and gpu in (found, f"{found}.0"):
            return preference
    return None


def providers_in_use(providers: Providers, context: MLContext) -> Providers:
    """Those that were asked for and that the context runs on. As in ONNX Runtime, the CPU's is always the last."""
    first = context._candidates.first
    in_use = {
        name: options
        for name, options in providers.items()
        if name != CPU and (_OUR_BACKENDS.get(name) == first.name or first.settings.options.get("provider") == name)
    }
    return in_use | {CPU: {}}
