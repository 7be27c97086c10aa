"""Three more gaps in Wine 10's Direct3D 12, closed at the start of Windows Python by .ci/windows.

ONNX Runtime and DirectML.dll stay unmodified.
"""

import ctypes
from ctypes import POINTER, c_int, c_long, c_uint, c_void_p

import sitecustomize  # winpy's, which holds the device.

# Places in the tables of methods of IUnknown and ID3D12Device.
_QUERY_INTERFACE, _ADD_REF, _RELEASE, _CHECK_FEATURE_SUPPORT, _CREATE_DESCRIPTOR_HEAP = 0, 1, 2, 13, 14
_OPTIONS1, _INT64_SHADER_OPS = 8, 5  # D3D12_FEATURE_D3D12_OPTIONS1, and the field of its answer.
_READ_WRITE_EXECUTE = 0x40

_DEVICE = sitecustomize.device.value
_heaps = {}


def _slot(interface, index):
    return c_void_p.from_address(c_void_p.from_address(interface).value + 8 * index)


def _count(interface, method):
    return ctypes.WINFUNCTYPE(c_uint, c_void_p)(_slot(interface, method).value)(interface)


def _overwrite(address, data):
    size = ctypes.c_size_t(len(data))
    ctypes.windll.kernel32.VirtualProtect(c_void_p(address), size, _READ_WRITE_EXECUTE, (c_uint * 1)())
    ctypes.memmove(address, data, len(data))


def _replaces(index, *argument_types):
    """The function gets Wine's own method as its first argument."""

    def install(function):
        signature = ctypes.WINFUNCTYPE(c_long, c_void_p, *argument_types)
        slot = _slot(_DEVICE, index)
        own = signature(slot.value)
        method = signature(lambda *arguments: function(own, *arguments))
        _overwrite(ctypes.addressof(slot), bytes(method))
        return method

    return install


@_replaces(_CHECK_FEATURE_SUPPORT, c_int, POINTER(c_uint), c_uint)
def _without_int64_shaders(own, device, feature, answer, size):
    """Wine claims them, but they need shader model 6, which it cannot compile. DirectML has others for old GPUs."""
    result = own(device, feature, answer, size)
    if feature == _OPTIONS1 and result == 0:
        answer[_INT64_SHADER_OPS] = 0
    return result


@_replaces(_CREATE_DESCRIPTOR_HEAP, POINTER(c_uint), c_void_p, POINTER(c_void_p))
def _recycling_heaps(own, device, description, interface_id, made):
    """Software Vulkan clears 500 MB for each heap, however small, so one that nobody holds is handed out again."""
    alike = _heaps.setdefault(tuple(description[:4]), [])
    for heap in alike:
        if _count(heap, _ADD_REF) == 2:
            made[0] = heap
            return 0
        _count(heap, _RELEASE)
    result = own(device, description, interface_id, made)
    if result == 0:
        _count(made[0], _ADD_REF)
        alike.append(made[0])
    return result


@ctypes.WINFUNCTYPE(c_long, c_void_p, c_int, c_void_p, c_void_p)
def _one_device(_adapter, _feature_level, interface_id, made):
    """Windows has one device an adapter. Wine makes another at each call, so each session would leak one."""
    if not made:
        return 1  # S_FALSE: it could be made.
    query = ctypes.WINFUNCTYPE(c_long, c_void_p, c_void_p, c_void_p)(_slot(_DEVICE, _QUERY_INTERFACE).value)
    return query(_DEVICE, interface_id, made)


# mov rax, _one_device; jmp rax
_overwrite(
    ctypes.cast(ctypes.windll.d3d12.D3D12CreateDevice, c_void_p).value, b"\x48\xb8" + bytes(_one_device) + b"\xff\xe0"
)
