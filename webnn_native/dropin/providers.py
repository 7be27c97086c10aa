"""The context that stands for a list of ONNX Runtime's execution providers."""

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
# Clients often pass all of `get_available_providers()`, which starts with this one. It runs no ordinary operator.
_AZURE = "AzureExecutionProvider"


def read_providers(providers: Any, provider_options: Any) -> Providers:
    """Either of the forms that ONNX Runtime takes. As there, any other is a `ValueError`."""
    if providers is None:
        return {}
    if not isinstance(providers, Sequence) or isinstance(providers, str):
        raise ValueError(f"providers must be a list; got {providers!r}")
    pairs: list[Any]
    if provider_options is None:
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


def context_for(providers: Providers, options: Mapping[str, Any]) -> MLContext:
    """A context on the first provider that is available, with `options` for `create_context`, which win."""
    if not providers or _PLACING_OPTIONS & options.keys():
        return create_context(**options)
    missing: dict[str, str] = {}
    # ONNX Runtime ends every list with the CPU, unless it is told not to fall back.
    for name, placing in _ways_to_run(providers | {CPU: {}} if options.get("fallback", True) else providers):
        try:
            context = create_context(**placing, **options)
            if reason := context._candidates.missing_device:
                raise NotSupportedError(reason)
        except NotSupportedError as error:
            missing.setdefault(name, f"{name} is not available: {error}")
            continue
        if causes := [cause for other, cause in missing.items() if other != name]:
            Warner()(FallbackWarning, f"{'; '.join(causes)}. The session runs as on {name}.")
        return context
    raise NotSupportedError("; ".join(missing.values()) or f"none of {list(providers)} runs models")


def _ways_to_run(providers: Providers) -> Iterator[tuple[str, dict[str, Any]]]:
    for name, options in providers.items():
        backend = _OUR_BACKENDS.get(name)
        if name == CPU:
            yield name, {"device": "cpu"}
        elif backend == "directml":
            adapter = {"adapter": int(options["device_id"])} if "device_id" in options else {}
            yield name, {"backend": backend, "device": "gpu", "backend_options": adapter}
        elif backend == "coreml":
            yield name, {"backend": backend, "accelerated": options.get("MLComputeUnits") != "CPUOnly"}
        elif backend is not None:
            kind = options.get("device_type", "CPU")  # OpenVINO's option, such as "GPU.1" or "AUTO:NPU,CPU".
            yield name, {"backend": backend, "device": "npu" if "NPU" in kind else "gpu" if "GPU" in kind else "cpu"}
        elif name != _AZURE:
            theirs = {"provider": name, "provider_options": options}
            for device in ("gpu", "npu", "cpu"):
                yield name, {"backend": "onnxruntime", "device": device, "backend_options": theirs}


def providers_in_use(providers: Providers, context: MLContext) -> Providers:
    """Those that were asked for and that the context runs on. As in ONNX Runtime, the CPU's is always the last."""
    first = context._candidates.first
    in_use = {
        name: options
        for name, options in providers.items()
        if name != CPU and (_OUR_BACKENDS.get(name) == first.name or first.settings.options.get("provider") == name)
    }
    return in_use | {CPU: providers.get(CPU, {})}
