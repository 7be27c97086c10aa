"""What each execution provider needs in order to run where, and as exactly as, the placement says."""

import contextlib
import functools
import io
import json
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from ...errors import NotSupportedError
from ..base import DEVICES, Settings
from .session import import_runtime

SUFFIX = "ExecutionProvider"
CPU, CUDA, DIRECTML, OPENVINO, QNN, TENSORRT, VITIS_AI, WEBGPU = (
    name + SUFFIX for name in ("CPU", "CUDA", "Dml", "OpenVINO", "QNN", "Tensorrt", "VitisAI", "WebGpu")
)
CUDA_PACKAGE = '"onnxruntime-gpu[cuda,cudnn]"'  # The extras bring NVIDIA's libraries.
INSTALL_CUDA = f"pip uninstall -y onnxruntime; pip install {CUDA_PACKAGE}"
TF32_SWITCH = "NVIDIA_TF32_OVERRIDE"


class Traits(NamedTuple):
    device: str | None = None  # Most built-in providers do not tell. Without one, it runs where the user says.
    memory: str | None = None  # What bindings call its own memory, if tensors can be kept there.
    # Whether its sessions share a command queue and pools that two threads must not use at once. The runtime only
    # keeps the runs of one session apart.
    one_at_a_time: bool = False
    takes_dynamic_dimensions: bool = False  # False for those that would compile again for each shape anyway.
    has_tf32_on: bool = False  # Whether it rounds the factors of float32 matmuls to 10 bits, with no option to stop.
    spells_booleans: bool = False  # Whether an option is "true" or "false", where others have "1" or "0".
    capture_option: str | None = None  # The one that lets a session record its commands, and replay them.
    package: str | None = None  # The module of its plug-in.
    install: str | None = None


_TRAITS = {
    **{name + SUFFIX: Traits("cpu") for name in ("CPU", "ACL", "Dnnl", "Xnnpack")},
    **{name + SUFFIX: Traits("npu") for name in ("CANN", "VitisAI")},
    "MIGraphX" + SUFFIX: Traits("gpu", spells_booleans=True),
    "NvTensorRTRTX" + SUFFIX: Traits("gpu", has_tf32_on=True),
    "ROCM" + SUFFIX: Traits("gpu"),
    CUDA: Traits(
        "gpu", "cuda", takes_dynamic_dimensions=True, capture_option="enable_cuda_graph", install=INSTALL_CUDA
    ),
    TENSORRT: Traits("gpu", "cuda", has_tf32_on=True, spells_booleans=True, install=INSTALL_CUDA),
    # From Python, unlike C, all of an adapter's sessions record into one execution context. With dynamic dimensions it
    # fuses nothing, and compiles each operator during the run, when a refusal can no longer fall back.
    DIRECTML: Traits("gpu", "dml", one_at_a_time=True, spells_booleans=True),
    WEBGPU: Traits(
        "gpu",
        "webgpu",
        one_at_a_time=True,
        takes_dynamic_dimensions=True,
        capture_option="enableGraphCapture",
        package="onnxruntime_ep_webgpu",
        install="pip install onnxruntime-ep-webgpu",
    ),
    OPENVINO: Traits(spells_booleans=True),
    QNN: Traits("npu", package="onnxruntime_qnn", install="pip install onnxruntime-qnn"),
}


def full_name(name: str) -> str:
    """From "cuda" to "CUDAExecutionProvider". One that is not known keeps its case."""
    short = name[: -len(SUFFIX)] if name.lower().endswith(SUFFIX.lower()) else name
    return next((known for known in _TRAITS if known.lower() == (short + SUFFIX).lower()), short + SUFFIX)


def traits_of(provider: str) -> Traits:
    return _TRAITS.get(provider, Traits())


def as_texts(provider: str, options: Mapping[Any, Any]) -> dict[str, str]:
    no, yes = ("false", "true") if traits_of(provider).spells_booleans else ("0", "1")
    return {str(key): yes if value is True else no if value is False else str(value) for key, value in options.items()}


def device_in_options(provider: str, options: Mapping[str, str]) -> str | None:
    """The device that a provider's own options choose. QNN's default is its NPU."""
    if provider == OPENVINO:
        named = options.get("device_type", "")[:3].lower()
        return named if named in DEVICES else None
    if provider == QNN:
        library = options.get("backend_type") or options.get("backend_path", "").rpartition("Qnn")[2]
        return library[:3].lower() if library[:3].lower() in DEVICES else "npu"
    return None


def completed_options(
    provider: str, device: str, settings: Settings, given: Mapping[str, str], is_plugged: bool
) -> dict[str, str]:
    defaults = {}
    if provider == WEBGPU:
        defaults["enableInt64"] = "1"  # It then keeps the low half. The table lets only positions through, which fit.
        if settings.power_preference != "default":
            defaults["powerPreference"] = settings.power_preference
        defaults["enableMatmulFp32Accumulation"] = "1"  # Of the float16 kernels, only MatMulNBits heeds it.
    elif provider == CUDA:
        defaults["cudnn_conv_algo_search"] = "HEURISTIC"  # The default times every algorithm at each new shape.
        if settings.precision != "float16":
            defaults["use_tf32"] = "0"  # TF32 has the 10 bits of precision that float16 has.
    elif provider == OPENVINO:
        defaults = _openvino_options(device, settings, is_plugged)
    elif provider == VITIS_AI and settings.precision == "exact":
        raise NotSupportedError("Vitis AI's NPU has no float32")
    elif provider == QNN:
        defaults["offload_graph_io_quantization"] = "0"  # By default that is left to the CPU, which is forbidden.
        defaults["enable_htp_fp16_precision"] = str(int(device == "npu" and settings.precision != "exact"))
        if not {"backend_type", "backend_path"} & given.keys():
            defaults["backend_type"] = "htp"
    return defaults | dict(given)


def _openvino_options(device: str, settings: Settings, is_plugged: bool) -> dict[str, str]:
    """Left to itself it takes its build's default device, and float16 on a GPU."""
    if device == "npu" and settings.precision == "exact":
        raise NotSupportedError("OpenVINO's NPU computes only in float16")
    if is_plugged:  # The record of the device says which, and the older options are refused.
        exact = {device.upper(): {"INFERENCE_PRECISION_HINT": "f32"}}
        return {} if device == "npu" else {"load_config": json.dumps(exact)}
    return {"device_type": device.upper(), "precision": "FP16" if device == "npu" else "FP32"}


def asks_for_float16(options: Mapping[str, str]) -> bool:
    """Whether a provider's own options, which the user may set, halve float32."""
    return options.get("precision") == "FP16" or options.get("trt_fp16_enable", "").lower() in ("1", "true")


def must_avoid_tf32(provider: str, options: Mapping[str, str], settings: Settings) -> bool:
    allows_bfloat16 = options.get("trt_bf16_enable", "").lower() in ("1", "true")
    allows_fewer_bits = settings.precision == "float16" or asks_for_float16(options) or allows_bfloat16
    return traits_of(provider).has_tf32_on and not allows_fewer_bits


def switch_tf32_off() -> None:
    """For the whole process, since TensorRT has no other switch. It has to stay off for as long as an engine runs."""
    os.environ.setdefault(TF32_SWITCH, "0")


@functools.cache
def load_cuda_libraries() -> str:
    """NVIDIA's pip packages are on no library path. Returns the runtime's complaints, which it would print."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        import_runtime().preload_dlls()
    return "; ".join(line for line in printed.getvalue().splitlines() if line.startswith("Failed"))
