"""Closes three more gaps in Wine 10's Direct3D 12, at the start of Windows Python under .ci/windows.

ONNX Runtime and DirectML.dll stay unmodified.
"""

import ctypes
from ctypes import POINTER, c_int, c_long, c_uint, c_void_p

import sitecustomize  # winpy's, which holds a device.

# Places in the tables of methods of IUnknown and ID3D12Device.
_QUERY_INTERFACE, _ADD_REF, _RELEASE, _SET_PRIVATE_DATA, _SET_PRIVATE_INTERFACE = 0, 1, 2, 4, 5
_CREATE_COMPUTE_PIPELINE, _CHECK_FEATURE_SUPPORT, _CREATE_DESCRIPTOR_HEAP = 11, 13, 14
_OPTIONS1, _INT64_SHADER_OPS = 8, 5  # D3D12_FEATURE_D3D12_OPTIONS1, and the field of its answer.
_READ_WRITE_EXECUTE = 0x40

_DEVICE = sitecustomize.device.value
_methods = c_void_p.from_address(_DEVICE).value
_heaps, _shared_keys, _failures = {}, set(), []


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


@_replaces(_SET_PRIVATE_INTERFACE, c_void_p, c_void_p)
def _noting_what_sessions_share(own, device, key, interface):
    _shared_keys.add(ctypes.string_at(key, 16))
    return own(device, key, interface)


@_replaces(_CREATE_COMPUTE_PIPELINE, c_void_p, c_void_p, c_void_p)
def _noting_failures(own, *arguments):
    if (result := own(*arguments)) != 0:
        _failures.append(result)
    return result


@ctypes.WINFUNCTYPE(c_long, c_void_p, c_int, c_void_p, c_void_p)
def _one_device(_adapter, _feature_level, interface_id, made):
    """Windows has one device an adapter. Wine makes another at each call, so each session would leak one."""
    if not made:
        return 1  # S_FALSE: it could be made.
    # A shader that Wine cannot compile leaves half a command list in what ONNX Runtime keeps on the device.
    for key in list(_shared_keys) if _failures else ():
        _method(_SET_PRIVATE_DATA, c_void_p, c_uint, c_void_p)(_DEVICE, key, 0, None)
    _failures.clear()
    return _method(_QUERY_INTERFACE, c_void_p, c_void_p)(_DEVICE, interface_id, made)


_JUMP = b"\x48\xb8" + bytes(_one_device) + b"\xff\xe0"  # mov rax, _one_device; jmp rax
_overwrite(ctypes.cast(ctypes.windll.d3d12.D3D12CreateDevice, c_void_p).value, _JUMP)
