"""What ONNX Runtime's CPU provider computes exactly. The backend's `cpu_table` has the exceptions for old releases.

float16 arithmetic is left out: the provider does it in float32 and skips the rounding between operators, while the
legaliser's explicit casts keep it. Integer reductions and powers are left out because they pass through a double,
and Sigmoid because its error is absolute: below -10 it has hardly a correct digit.
"""

from dataclasses import replace

from ...ir.data_types import ALL, BYTES, FLOATS, NIBBLES, STANDARD, WIDE_INTEGERS
from ...passes.legalize import guards
from ...passes.support import Support, Table, each, has_axes, having, resamples_without_ties
from ...passes.target import Target
from . import conditions
from .unsigned import with_unsigned_activations

_FLOAT = ("float32",)
_SIGNED = ("float32", "int32", "int64")
_NUMERIC = ("float32", *WIDE_INTEGERS)


CPU_TABLE: Table = {
    **each("ceil cos elu erf exp floor gelu gemm hard_sigmoid leaky_relu log matmul pow", Support(_FLOAT)),
    **each("reciprocal relu round_even sin softmax softplus softsign sqrt tan tanh", Support(_FLOAT)),
    **each("add sub mul max min greater greater_or_equal lesser lesser_or_equal", Support(_NUMERIC)),
    **each("abs neg sign equal arg_max arg_min cumulative_sum triangular", Support(_SIGNED)),
    **each("logical_and logical_not logical_or logical_xor", Support(("uint8",))),
    **each("is_infinite is_nan", Support(FLOATS)),
    **each("concat expand identity reshape slice split", Support(STANDARD)),
    **each(
        "gather gather_elements scatter_elements",
        Support(STANDARD, guard=guards.clamped_indices(("int64", "int32"))),
    ),
    **each("gather_nd scatter_nd", Support(STANDARD, guard=guards.clamped_indices(("int64",)))),
    **each("reduce_l1 reduce_l2 reduce_log_sum reduce_mean", Support(_FLOAT, when=has_axes)),
    **each("reduce_product reduce_sum reduce_sum_square", Support(_FLOAT, when=has_axes)),
    **each("reduce_max reduce_min", Support(_SIGNED, when=has_axes)),
    **each("l2_pool2d max_pool2d", Support(_FLOAT, when=conditions.pools_channels_first)),
    **each("pad tile", Support((*_NUMERIC, *BYTES), min_rank=1)),
    "average_pool2d": Support(_FLOAT, when=conditions.averages_without_dilation),
    "batch_normalization": Support(_FLOAT, min_rank=3, when=having(axis=1)),
    **each("_arange _dimensions", Support(("int64",))),
    **each("_dynamic_quantize _matmul_packed _swish", Support(_FLOAT)),
    "_matmul_integer": Support(BYTES),
    "_quantized": Support(BYTES, when=conditions.has_integer_kernel),
    "_top_k": Support(_SIGNED),
    "cast": Support(ALL, guard=guards.saturated_nibbles),
    "clamp": Support((*_NUMERIC, *BYTES)),
    "conv2d": Support(_FLOAT, when=having(input_layout="nchw", filter_layout="oihw")),
    "conv_transpose2d": Support(_FLOAT, when=having(input_layout="nchw", filter_layout="iohw")),
    "dequantize_linear": Support((*BYTES, *NIBBLES, "int32"), when=conditions.dequantizes_to_float32),
    "div": Support(_NUMERIC, guard=guards.safe_divisor),
    "gru": Support(_FLOAT, when=having(layout="zrn")),
    "instance_normalization": Support(_FLOAT, when=conditions.normalizes_an_image),
    "layer_normalization": Support(_FLOAT, when=conditions.normalizes_last_axes),
    "lstm": Support(_FLOAT, when=conditions.plain_lstm),
    "prelu": Support(_FLOAT, when=conditions.keeps_input_shape),
    "quantize_linear": Support(_FLOAT, when=conditions.quantizes_to_bytes),
    "resample2d": Support(("float32", *BYTES), when=resamples_without_ties([2, 3])),
    "reverse": Support(STANDARD, when=has_axes),
    "transpose": Support(STANDARD, min_rank=1),
    "where": Support((*_SIGNED, "uint8")),
}
ONNX_TARGET = Target(CPU_TABLE, compresses_weights=True)
ONNX_FILE_TARGET = replace(ONNX_TARGET, late_passes=(with_unsigned_activations,))
