"""Importing OpenVINO without its telemetry, and finding its devices."""

import functools
import platform
import sys
import threading
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from ...ir.data_types import Array

# The table was checked on this one.
OLDEST_RELEASE = (2026, 5)

_TELEMETRY = "openvino_telemetry"
_importing = threading.Lock()


@functools.cache
def import_runtime() -> ModuleType:
    """Importing OpenVINO reports to Intel, unless its telemetry package cannot be imported at that moment."""
    with _importing:
        hides = _TELEMETRY not in sys.modules
        if hides:
            sys.modules[_TELEMETRY] = None  # type: ignore[assignment]
        try:
            import openvino
        finally:
            if hides:
                del sys.modules[_TELEMETRY]
    return openvino


@functools.cache
def core() -> Any:
    return import_runtime().Core()


def why_unusable() -> str | None:
    if platform.machine().lower() not in ("x86_64", "amd64"):
        return f"it needs an x86-64 processor, and this is {platform.machine()}"
    remedy = f'install it with: pip install "openvino>={".".join(map(str, OLDEST_RELEASE))}"'
    try:
        release = import_runtime().__version__.partition("-")[0]
    except ImportError as error:
        return f"{error}; {remedy}"
    return None if tuple(map(int, release.split(".")[:2])) >= OLDEST_RELEASE else f"{release} is too old; {remedy}"


def find_device(device: str, power_preference: str) -> str | None:
    """OpenVINO's name for it. Only that kind's plug-in is asked, since loading each one takes time."""
    kind = device.upper()
    if kind == "CPU":
        return kind
    try:
        names = [f"{kind}.{index}" if index else kind for index in core().get_property(kind, "AVAILABLE_DEVICES")]
        if kind == "GPU":
            # It lists other vendors' OpenCL devices too, for which its kernels are not made.
            names = [name for name in names if "Intel" in core().get_property(name, "FULL_DEVICE_NAME")]
            wanted = "INTEGRATED" if power_preference == "low-power" else "DISCRETE"
            names.sort(key=lambda name: core().get_property(name, "DEVICE_TYPE").name != wanted)
    except RuntimeError:  # A plug-in does not load without its driver.
        return None
    return names[0] if names else None


def tensor_over(array: Array, *shape_and_type: Any) -> Any:
    """A tensor in a contiguous array's memory, which the caller has to keep."""
    if not array.flags.writeable:  # The bindings refuse these, though OpenVINO writes only to outputs.
        array = np.asarray(
            SimpleNamespace(__array_interface__=array.__array_interface__ | {"data": (array.ctypes.data, False)})
        )
    tensor = import_runtime().Tensor
    return tensor(array, *shape_and_type) if shape_and_type else tensor(array, shared_memory=True)
