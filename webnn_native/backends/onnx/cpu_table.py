"""What ONNX Runtime's CPU provider computes exactly, from release 1.23 on.

float16 arithmetic is left out: the provider does it in float32 and skips the rounding between operators, while the
legaliser's explicit casts keep it. Integer reductions and powers are left out because they pass through a double,
and Sigmoid because its error is absolute: below -10 it has hardly a correct digit.
"""

from ...ir.data_types import ALL, BYTES, FLOATS, NIBBLES, STANDARD, WIDE_INTEGERS
from ...passes import guards
from ...passes.support import Support, Table
from . import conditions

_FLOAT = ("float32",)
_SIGNED = ("float32", "int32", "int64")
_NUMERIC = ("float32", *WIDE_INTEGERS)


def _each(ops: str, support: Support) -> dict[str, Support]:
    return dict.fromkeys(ops.split(), support)


CPU_TABLE: Table = {
    **_each("ceil cos elu erf exp floor gelu gemm hard_sigmoid leaky_relu log matmul pow", Support(_FLOAT)),
    **_each("reciprocal relu round_even sin softmax softplus softsign sqrt tan tanh", Support(_FLOAT)),
    **_each("add sub mul max min greater greater_or_equal lesser lesser_or_equal", Support(_NUMERIC)),
    **_each("abs neg sign equal arg_max arg_min cumulative_sum triangular", Support(_SIGNED)),
    **_each("logical_and logical_not logical_or logical_xor", Support(("uint8",))),
    **_each("is_infinite is_nan", Support(FLOATS)),
    **_each("concat expand identity reshape slice split", Support(STANDARD)),
    **_each(
        "gather gather_elements scatter_elements", Support(STANDARD, guard=guards.clamped_indices(("int64", "int32")))
    ),
    **_each("gather_nd scatter_nd", Support(STANDARD, guard=guards.clamped_indices(("int64",)))),
    **_each("reduce_l1 reduce_l2 reduce_log_sum reduce_mean", Support(_FLOAT, when=conditions.has_axes)),
    **_each("reduce_product reduce_sum reduce_sum_square", Support(_FLOAT, when=conditions.has_axes)),
    **_each("reduce_max reduce_min", Support(_SIGNED, when=conditions.has_axes)),
    **_each("average_pool2d l2_pool2d max_pool2d", Support(_FLOAT, when=conditions.no_empty_windows)),
    **_each("pad tile", Support((*_NUMERIC, *BYTES), min_rank=1)),
    # The kernel multiplies before it subtracts the mean, which loses bits. On images that is the price of fusing it.
    "batch_normalization": Support(_FLOAT, min_rank=3, when=conditions.having(axis=1)),
    **_each("_arange _dimensions", Support(("int64",))),
    **_each("_dynamic_quantize _matmul_packed _swish", Support(_FLOAT)),
    "_matmul_integer": Support(BYTES),
    "_top_k": Support(_SIGNED),
    "cast": Support(ALL, guard=guards.saturated_nibbles),
    "clamp": Support((*_NUMERIC, *BYTES)),
    "conv2d": Support(_FLOAT, when=conditions.having(input_layout="nchw", filter_layout="oihw")),
    "conv_transpose2d": Support(_FLOAT, when=conditions.having(input_layout="nchw", filter_layout="iohw")),
    "dequantize_linear": Support((*BYTES, *NIBBLES, "int32"), when=conditions.dequantizes_to_float32),
    "div": Support(_NUMERIC, guard=guards.safe_divisor),
    "gru": Support(_FLOAT, when=conditions.having(layout="zrn")),
    "instance_normalization": Support(_FLOAT, when=conditions.having(layout="nchw")),
    "layer_normalization": Support(_FLOAT, when=conditions.normalizes_last_axes),
    "lstm": Support(_FLOAT, when=conditions.plain_lstm),
    "prelu": Support(_FLOAT, when=conditions.keeps_input_shape),
    "quantize_linear": Support(_FLOAT, when=conditions.quantizes_to_bytes),
    "resample2d": Support(("float32", *BYTES), when=conditions.resamples_without_ties),
    "reverse": Support(STANDARD, when=conditions.has_axes),
    "transpose": Support(STANDARD, min_rank=1),
    "where": Support((*_SIGNED, "uint8")),
}
