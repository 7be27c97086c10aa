"""Closes one more gap in Wine 10's Direct3D 12, at the start of Windows Python under .ci/windows.

Wine claims 64-bit integers in shaders, but those need shader model 6, which it cannot compile. Told that there are
none, DirectML takes the shaders that it has for older GPUs. ONNX Runtime and DirectML.dll stay unmodified.
"""

import ctypes
from ctypes import POINTER, c_int, c_long, c_uint, c_void_p

import sitecustomize  # winpy's, which holds the device.

_CHECK_FEATURE_SUPPORT = 13  # Its place among the methods of ID3D12Device.
_OPTIONS1, _INT64_SHADER_OPS = 8, 5  # D3D12_FEATURE_D3D12_OPTIONS1, and the field of its answer.
_READ_WRITE = 4

_Method = ctypes.WINFUNCTYPE(c_long, c_void_p, c_int, POINTER(c_uint), c_uint)
_slot = c_void_p.from_address(c_void_p.from_address(sitecustomize.device.value).value + 8 * _CHECK_FEATURE_SUPPORT)
_wines_own = _Method(_slot.value)


@_Method
def _without_int64_shaders(device, feature, answer, size):
    result = _wines_own(device, feature, answer, size)
    if feature == _OPTIONS1 and result == 0:
        answer[_INT64_SHADER_OPS] = 0
    return result


ctypes.windll.kernel32.VirtualProtect(ctypes.byref(_slot), ctypes.c_size_t(8), _READ_WRITE, (c_uint * 1)())
_slot.value = ctypes.cast(_without_int64_shaders, c_void_p).value
