"""Which backends gain from which precisions on this machine."""

import functools

from ..backends.base import Backend, Settings
from ..backends.onnxruntime import saturation
from ..backends.onnxruntime.backend import OnnxRuntimeBackend
from ..backends.openvino import precision as openvino_precision
from ..backends.openvino.backend import OpenVinoBackend
from ..passes.optimize.precision.weighted import Kind
from ..quantize.operators import Operator
from ..quantize.recipe import STATIC, family

_KERNELS = {
    "bfloat16": "_round_bfloat16",
    "int4": "_matmul_dynamic",
    "int8": "_matmul_dynamic",
    STATIC: "quantize_linear",
}


@functools.cache
def overflows_in_onnx_runtime() -> bool:
    """Whether its kernels for int8 weights saturate, as on x86 without VNNI."""
    return OnnxRuntimeBackend.missing("cpu", Settings()) is None and saturation.saturates()


def has_precision(backend: Backend, precision: str) -> bool:
    if backend.target is None or precision == "exact":
        return True
    if precision == "float16":
        return backend.device in backend.float16_devices or bool(backend.target.halved)
    compresses = precision in ("int8", "int4") and (backend.target.compresses_weights or backend.target.packs_weights)
    return compresses or _KERNELS[precision] in backend.target.kernels


def _overflows(backend: Backend, precision: str) -> bool:
    if backend.device != "cpu":
        return False
    if isinstance(backend, OnnxRuntimeBackend):
        return overflows_in_onnx_runtime()
    return isinstance(backend, OpenVinoBackend) and precision == STATIC and openvino_precision.saturates()


def has_kernel(backend: Backend, operator: Operator, precision: str) -> bool:
    """Without one, the weights would be dequantised at each run, and the error would buy nothing."""
    target, name = backend.target, family(precision)
    if name != precision and not _overflows(backend, name):
        return False
    if operator.kind is Kind.TABLE and name in ("int8", "int4") and target and target.packs_weights:
        return False
    if operator.kind is Kind.CONVOLUTION and name == "int8" and target and not target.compresses_weights:
        return "_conv2d_dynamic" in target.kernels
    return has_precision(backend, name)
