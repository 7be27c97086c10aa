"""Whether the machine has a real GPU. The GPU runtimes do not say: they run just as well on a software driver."""

import ctypes
import functools
import os
import sys

ALLOW_SOFTWARE = "WEBNN_NATIVE_ALLOW_SOFTWARE_GPU"

# From the Vulkan headers: VkPhysicalDeviceType's integrated, discrete and virtual GPUs, and where the properties
# structure has its deviceType.
_HARDWARE_TYPES = (1, 2, 3)
_DEVICE_TYPE_WORD = 4


def software_allowed() -> bool:
    return os.environ.get(ALLOW_SOFTWARE) == "1"


def why_no_gpu() -> str | None:
    if sys.platform == "darwin":  # Metal has no software device.
        return None
    types = _vulkan_device_types()
    if not types:
        return "there is no Vulkan device; install your GPU's driver and the Vulkan loader"
    if software_allowed() or any(kind in _HARDWARE_TYPES for kind in types):
        return None
    return f"the only Vulkan device is a software one; set {ALLOW_SOFTWARE}=1 to use it"


@functools.cache
def _vulkan_device_types() -> list[int]:
    try:
        vulkan = ctypes.CDLL("vulkan-1.dll" if sys.platform == "win32" else "libvulkan.so.1")
    except OSError:
        return []
    instance, create_info = ctypes.c_void_p(), (ctypes.c_uint64 * 8)(1)  # A VkInstanceCreateInfo with only its tag set.
    if vulkan.vkCreateInstance(create_info, None, ctypes.byref(instance)) != 0:
        return []
    devices, count = (ctypes.c_void_p * 64)(), ctypes.c_uint32(64)
    found = vulkan.vkEnumeratePhysicalDevices(instance, ctypes.byref(count), devices) >= 0
    types = []
    for device in devices[: count.value] if found else ():
        properties = (ctypes.c_uint32 * 1024)()  # Several times the structure's size.
        vulkan.vkGetPhysicalDeviceProperties(ctypes.c_void_p(device), properties)
        types.append(properties[_DEVICE_TYPE_WORD])
    vulkan.vkDestroyInstance(instance, None)
    return types
