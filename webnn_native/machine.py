"""What this machine is, for cache keys and saved reports."""

import contextlib
import functools
import os
import platform
import sys
from pathlib import Path
from typing import Any

ONNX_RUNTIMES = (
    "onnxruntime",
    "onnxruntime-directml",
    "onnxruntime-gpu",
    "onnxruntime-openvino",
    "onnxruntime-qnn",
    "onnxruntime-windowsml",
)
_PACKAGES = (
    "webnn-native",
    "numpy",
    "onnx",
    *ONNX_RUNTIMES,
    "onnxruntime-ep-webgpu",
    "windowsml",
    "ai-edge-litert",
    "coremltools",
    "coreai-core",
    "openvino",
)


def describe_machine() -> dict[str, Any]:
    return {
        "system": platform.platform(),
        "processor": _processor().get("model name") or platform.processor() or platform.machine(),
        "cores": os.cpu_count(),
        "python": platform.python_version(),
        "packages": package_versions(),
    }


@functools.cache
def package_versions() -> dict[str, str]:
    from importlib import metadata

    versions = {}
    for name in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


@functools.cache
def installed_releases() -> list[str]:
    """The same, for cache keys, from the names of the packages' folders. That takes a hundredth of the time."""
    wanted, found = tuple(f"{name.replace('-', '_')}-" for name in _PACKAGES), []
    for folder in sys.path:
        with contextlib.suppress(OSError):
            found += sorted(
                entry.name
                for entry in os.scandir(folder or ".")
                if entry.name.startswith(wanted) and entry.name.endswith("-info")
            )
    return list(dict.fromkeys(found))


@functools.cache
def processor_identity() -> str:
    """Differs between processors for which a runtime may pack weights differently."""
    from numpy._core._multiarray_umath import __cpu_features__  # type: ignore[import-not-found, unused-ignore]

    # NumPy knows the instruction sets on every system, and Linux knows the newest ones too.
    features = [name for name, present in __cpu_features__.items() if present]
    known = [_processor().get(key) for key in ("model name", "flags", "Features", "CPU part")]
    name = None if _processor() else platform.processor()  # On Linux that would start a process, to tell nothing new.
    return repr((platform.system(), platform.machine(), name, features, known))


def macos_release() -> int:
    """The major release, or 0 on another system."""
    return int(platform.mac_ver()[0].partition(".")[0] or 0)


def has_float16_arithmetic() -> bool:
    """As Arm's processors have from v8.2 on: a Raspberry Pi 5 and every Mac, but not a Pi 4."""
    from numpy._core._multiarray_umath import __cpu_features__

    return bool(__cpu_features__.get("ASIMDHP"))


@functools.cache
def _processor() -> dict[str, str]:
    if platform.system() != "Linux":
        return {}
    first = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
    return {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in first.splitlines())}
