"""The version of each operator, as TFLite's converter sets it (`op_version.cc`).

A delegate reads only the options that the version promises, so one that is too low gives wrong answers with no error.
"""

from .emitter import Operator

_SECOND_FOR_INT8 = {
    "ADD", "AVERAGE_POOL_2D", "CONCATENATION", "DEQUANTIZE", "GATHER", "LOGISTIC", "MAX_POOL_2D", "MEAN", "MUL", "PAD",
    "PADV2", "RELU", "SLICE", "SOFTMAX", "SPLIT", "STRIDED_SLICE", "SUB", "TANH", "TRANSPOSE",
}  # fmt: skip
_ALWAYS = {"BROADCAST_TO": 2, "RESIZE_BILINEAR": 3, "RESIZE_NEAREST_NEIGHBOR": 3, "TRANSPOSE_CONV": 3}


def version_of(operator: Operator) -> int:
    code, options = operator.code, operator.options
    x, *others = (tensor for tensor in operator.inputs if tensor is not None)
    is_int8 = x.type == "int8" and x.quantization is not None
    is_dynamic = x.type == "float32" and bool(others) and others[0].type in ("int8", "int4")
    if code == "CONV_2D" and x.shape[3] != others[0].shape[3]:  # It has groups.
        return 6
    if code in ("CONV_2D", "DEPTHWISE_CONV_2D"):
        # The converter leaves a dilated CONV_2D at 1, but Mesa's Teflon reads its dilations only from 2.
        is_dilated = (options["dilationHFactor"], options["dilationWFactor"]) != (1, 1)
        return 5 if is_dynamic else 3 if is_int8 else 2 if is_dilated else 1
    if code == "FULLY_CONNECTED":
        return 12 if is_dynamic else 5 if options.get("keepNumDims") else 4 if is_int8 else 1
    if code == "DEQUANTIZE" and x.type == "float16":
        return 3
    return _ALWAYS.get(code, 2 if is_int8 and code in _SECOND_FOR_INT8 else 1)
