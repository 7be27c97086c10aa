"""Which GPUs the machine has. The GPU runtimes do not say: they run just as well on a software driver."""

import ctypes
import functools
import os
import platform
import sys
from typing import Any, NamedTuple

ALLOW_SOFTWARE = "WEBNN_NATIVE_ALLOW_SOFTWARE_GPU"

_NVIDIA = 0x10DE
_SOFTWARE_NAMES = ("basic render", "llvmpipe", "swiftshader")

# From the Vulkan headers: VkPhysicalDeviceType's integrated, discrete and virtual GPUs, and where the properties
# structure has its vendorID and deviceType.
_HARDWARE_TYPES = (1, 2, 3)
_VENDOR_WORD, _DEVICE_TYPE_WORD = 2, 4

# From dxgi.h and d3d12.h. A COM method is known by its place in the interface's table.
_DXGI_FACTORY1 = "770aae78-f26f-4dba-a829-253c83d1b387"
_D3D12_DEVICE = "189819f1-1db6-4b57-be54-1821339b85f7"
_RELEASE, _GET_DESC1, _ENUM_ADAPTERS1 = 2, 10, 12
_SOFTWARE_FLAG, _FEATURE_LEVEL_11_0 = 2, 0xB000


class Gpu(NamedTuple):
    vendor: int
    is_software: bool


def software_allowed() -> bool:
    return os.environ.get(ALLOW_SOFTWARE) == "1"


def names_software(description: str) -> bool:
    return any(part in description.lower() for part in _SOFTWARE_NAMES)


def why_no_gpu() -> str | None:
    """For WebGPU, which runs on Metal on a Mac, on Direct3D 12 on Windows, and on Vulkan elsewhere."""
    if sys.platform == "darwin":  # Metal has no software device.
        return None
    api, loader = ("Direct3D 12", "") if sys.platform == "win32" else ("Vulkan", " and the Vulkan loader")
    if not _gpus():
        return f"there is no {api} device; install your GPU's driver{loader}"
    if only_software_gpu() and not software_allowed():
        return f"the only {api} device is a software one; set {ALLOW_SOFTWARE}=1 to use it"
    return None


def only_software_gpu() -> bool:
    return sys.platform != "darwin" and all(gpu.is_software for gpu in _gpus())


def webgpu_is_proven() -> bool:
    """Its shaders have run only on NVIDIA's Vulkan driver and on a software one, both on Linux x86-64."""
    on_linux = sys.platform == "linux" and platform.machine() == "x86_64"
    return on_linux and all(gpu.is_software or gpu.vendor == _NVIDIA for gpu in _gpus())


@functools.cache
def has_nvidia_driver() -> bool:
    """Far cheaper than loading CUDA's libraries to find out. It starts nothing, so the process can still fork."""
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    return True


def _gpus() -> list[Gpu]:
    return _direct3d_gpus() if sys.platform == "win32" else _vulkan_gpus()


@functools.cache
def _vulkan_gpus() -> list[Gpu]:
    try:
        vulkan = ctypes.CDLL("libvulkan.so.1")
    except OSError:
        return []
    instance, create_info = ctypes.c_void_p(), (ctypes.c_uint64 * 8)(1)  # A VkInstanceCreateInfo with only its tag set.
    if vulkan.vkCreateInstance(create_info, None, ctypes.byref(instance)) != 0:
        return []
    devices, count = (ctypes.c_void_p * 64)(), ctypes.c_uint32(64)
    found = vulkan.vkEnumeratePhysicalDevices(instance, ctypes.byref(count), devices) >= 0
    gpus = []
    for device in devices[: count.value] if found else ():
        properties = (ctypes.c_uint32 * 1024)()  # Several times the structure's size.
        vulkan.vkGetPhysicalDeviceProperties(ctypes.c_void_p(device), properties)
        gpus.append(Gpu(properties[_VENDOR_WORD], properties[_DEVICE_TYPE_WORD] not in _HARDWARE_TYPES))
    vulkan.vkDestroyInstance(instance, None)
    return gpus


class _AdapterDescription(ctypes.Structure):
    """DXGI_ADAPTER_DESC1."""

    _fields_ = (
        ("name", ctypes.c_wchar * 128),
        ("vendor", ctypes.c_uint32),
        ("other_ids", ctypes.c_uint32 * 3),
        ("memory_sizes", ctypes.c_size_t * 3),
        ("luid", ctypes.c_uint32 * 2),
        ("flags", ctypes.c_uint32),
    )


@functools.cache
def _direct3d_gpus() -> list[Gpu]:
    from uuid import UUID

    try:
        dxgi, d3d12 = ctypes.CDLL("dxgi.dll"), ctypes.CDLL("d3d12.dll")
    except OSError:
        return []
    factory, adapter = ctypes.c_void_p(), ctypes.c_void_p()
    if dxgi.CreateDXGIFactory1(UUID(_DXGI_FACTORY1).bytes_le, ctypes.byref(factory)) < 0:
        return []
    gpus, number = [], 0
    while _call(factory, _ENUM_ADAPTERS1, number, ctypes.byref(adapter)) >= 0:
        found = _AdapterDescription()
        _call(adapter, _GET_DESC1, ctypes.byref(found))
        # With nowhere to put a device, the call only tells whether it could make one.
        if d3d12.D3D12CreateDevice(adapter, _FEATURE_LEVEL_11_0, UUID(_D3D12_DEVICE).bytes_le, None) >= 0:
            gpus.append(Gpu(found.vendor, bool(found.flags & _SOFTWARE_FLAG) or names_software(found.name)))
        _call(adapter, _RELEASE)
        number += 1
    _call(factory, _RELEASE)
    return gpus


def _call(interface: ctypes.c_void_p, method: int, *arguments: Any) -> int:
    table = ctypes.cast(interface, ctypes.POINTER(ctypes.POINTER(ctypes.c_void_p)))[0]
    signature = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_void_p] * (1 + len(arguments)))
    return signature(table[method])(interface, *arguments)
