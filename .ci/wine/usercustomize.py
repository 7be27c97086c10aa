"""Closes three more gaps in Wine 10's Direct3D 12, at the start of Windows Python under .ci/windows.

ONNX Runtime and DirectML.dll stay unmodified.
"""

import ctypes
from ctypes import POINTER, c_int, c_long, c_uint, c_void_p

import sitecustomize  # winpy's, which holds a device.

# Places in the tables of methods of IUnknown and ID3D12Device.
_QUERY_INTERFACE, _ADD_REF, _RELEASE = 0, 1, 2
_CREATE_COMPUTE_PIPELINE, _CHECK_FEATURE_SUPPORT, _CREATE_DESCRIPTOR_HEAP = 11, 13, 14
_OPTIONS1, _INT64_SHADER_OPS = 8, 5  # D3D12_FEATURE_D3D12_OPTIONS1, and the field of its answer.
_READ_WRITE_EXECUTE = 0x40

_device = sitecustomize.device.value
_methods = c_void_p.from_address(_device).value
_heaps = {}


def _overwrite(address, data):
    size = ctypes.c_size_t(len(data))
    ctypes.windll.kernel32.VirtualProtect(c_void_p(address), size, _READ_WRITE_EXECUTE, (c_uint * 1)())
    ctypes.memmove(address, data, len(data))


def _method(index, *argument_types):
    return ctypes.WINFUNCTYPE(c_long, c_void_p, *argument_types)(c_void_p.from_address(_methods + 8 * index).value)


def _count(interface, index):
    method = c_void_p.from_address(c_void_p.from_address(interface).value + 8 * index)
    return ctypes.WINFUNCTYPE(c_uint, c_void_p)(method.value)(interface)


def _replaces(index, *argument_types):
    """The function gets Wine's own method as its first argument."""

    def install(function):
        own = _method(index, *argument_types)
        method = type(own)(lambda *arguments: function(own, *arguments))
        _overwrite(_methods + 8 * index, bytes(method))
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
    alike = _heaps.setdefault((device, *description[:4]), [])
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


@_replaces(_CREATE_COMPUTE_PIPELINE, c_void_p, c_void_p, c_void_p)
def _retiring_the_device_on_failure(own, *arguments):
    """A session that fails half-way leaves work on the device that crashes Wine in the next one."""
    global _device
    if (result := own(*arguments)) != 0:
        _device = None
    return result


@ctypes.WINFUNCTYPE(c_long, c_void_p, c_int, c_void_p, POINTER(c_void_p))
def _one_device(adapter, feature_level, interface_id, made):
    """Windows has one device an adapter. Wine makes another at each call, so each session would leak one."""
    global _device
    if not made:
        return 1  # S_FALSE: it could be made.
    if _device is None:
        while _heaps:
            for heap in _heaps.popitem()[1]:
                _count(heap, _RELEASE)
        _overwrite(_CREATE, _OWN_START)
        result = type(_one_device)(_CREATE)(adapter, feature_level, interface_id, made)
        _overwrite(_CREATE, _JUMP)
        if result != 0:
            return result
        _device = made[0]
    return _method(_QUERY_INTERFACE, c_void_p, POINTER(c_void_p))(_device, interface_id, made)


_CREATE = ctypes.cast(ctypes.windll.d3d12.D3D12CreateDevice, c_void_p).value
_JUMP = b"\x48\xb8" + bytes(_one_device) + b"\xff\xe0"  # mov rax, _one_device; jmp rax
_OWN_START = ctypes.string_at(_CREATE, len(_JUMP))
_overwrite(_CREATE, _JUMP)
