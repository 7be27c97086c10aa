"""What DirectML computes exactly, as `onnxruntime-directml` 1.24 reaches it.

The types are those of the wheel's kernel registry, less the integer powers and averages, which pass through floats.
Softplus and ReduceLogSumExp are left out because their decompositions cannot overflow, and the scatters because their
kernels stop at opset 17. In float16 the normalisations would round the mean and overflow the variance.
"""

import functools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ...formats.onnx import conditions
from ...formats.onnx.low_precision import quantization_attributes
from ...ir import dims
from ...ir.data_types import ALL, BYTES, FLOATS, INTEGER_RANGE, NIBBLES, STANDARD
from ...ir.graph import Node
from ...ops import MLOperand
from ...passes.legalize import accuracy, guards
from ...passes.optimize.precision import mixed
from ...passes.rewriter import Results, Rewriter
from ...passes.support import Support, Table, each, has_axes, having, resamples_without_ties
from ...passes.target import BASIC_FUSIONS, Target

_LONG = ("int64", "uint64")
_SIGNED = (*FLOATS, "int8", "int32", "int64")
_SUMMED = (*FLOATS, "int32", "uint32", "int64", "uint64")


def _pads_with_a_float(node: Node) -> bool:
    """The kernel holds its filler as a float32, whatever the tensor's type."""
    return node.data_type in FLOATS or abs(node.options["value"]) <= 2 ** (np.finfo(np.float32).nmant + 1)


def _whole_range_clamp(b: Rewriter, node: Node) -> Results | None:
    """The kernel drops NaN, and in float16 an infinite bound becomes the largest finite value."""
    if (selected := accuracy.keeping_nan(b, node)) is not None:
        return selected
    if node.data_type != "float16" or all(np.isfinite(bound) for bound in node.options.values()):
        return None
    return b.cast(b.clamp(b.cast(b.operand(node.inputs[0]), "float32"), **node.options), "float16")


def _wrapped_into_bytes(b: Rewriter, node: Node) -> Results | None:
    """A store into 8 bits saturates, where an integer has to lose its high bits. So those are taken off first."""
    x, target = b.operand(node.inputs[0]), node.options["data_type"]
    if target not in BYTES or x.data_type in (*FLOATS, target):
        return guards.saturated_nibbles(b, node)

    def remainder(dividend: MLOperand) -> MLOperand:
        return dividend - dividend / 256 * 256

    lowest = INTEGER_RANGE[target][0]
    near_zero = remainder(b.cast(x, "int64" if x.data_type in _LONG else "int32"))  # It has the sign of `x`.
    return b.cast(remainder(near_zero + (256 - lowest)) + lowest, target)


def _one_at_exponent_zero(b: Rewriter, node: Node) -> Results | None:
    """The kernel takes 0 to the power of 0 for 0."""
    if (weight := node.inputs[1].weight) is not None and weight.array().all():
        return None
    base, exponent = map(b.operand, node.inputs)
    is_zero = b.equal(exponent, b.constant(0, node.data_type))
    return b.pow(b.where(is_zero, b.constant(1, node.data_type), base), exponent)


def _with_an_addend(b: Rewriter, node: Node) -> Results | None:
    """The provider fuses an activation into a gemm that has to have one, and then fails to compile."""
    return None if "c" in node.roles else b.call(node.op, **b.arguments(node), c=b.constant(0, node.data_type))


def _spans_several(node: Node, axes: Sequence[int]) -> bool:
    """A normalisation over a single element gives NaN."""
    return dims.number(dims.product(node.inputs[0].shape[axis] for axis in axes)) > 1


def _normalizes_rows(node: Node) -> bool:
    return conditions.normalizes_last_axes(node) and _spans_several(node, node.options["axes"])


def _normalizes_images(node: Node) -> bool:
    return node.options["layout"] == "nchw" and _spans_several(node, (2, 3))


def _shares_scales_as_the_kernel_does(node: Node) -> bool:
    """From opset 21 on the kernel ignores `axis`, and lines a vector of scales up with the last one."""
    found = quantization_attributes(*node.inputs[:2])
    return found is not None and ("block_size" in found or found.get("axis", node.rank - 1) == node.rank - 1)


def _quantizes(node: Node) -> bool:
    return conditions.quantizes_to_bytes(node) and _shares_scales_as_the_kernel_does(node)


DIRECTML_TABLE: Table = {
    **each("ceil cos elu erf exp floor gelu hard_sigmoid is_nan leaky_relu log", Support(FLOATS)),
    **each("reciprocal relu round_even sigmoid sin softmax softsign sqrt tan tanh _swish", Support(FLOATS)),
    **each("add sub mul max min equal greater greater_or_equal lesser lesser_or_equal", Support(STANDARD)),
    **each("arg_max arg_min sign triangular where", Support(STANDARD)),
    **each("concat expand identity reshape slice split", Support(STANDARD)),
    **each("abs neg", Support(_SIGNED)),
    **each("logical_and logical_not logical_or logical_xor", Support(("uint8",))),
    **each("gather gather_elements", Support(STANDARD, guard=guards.clamped_indices(("int64", "int32")))),
    **each("reduce_l2 reduce_log_sum reduce_mean", Support(FLOATS, when=has_axes)),
    **each("reduce_l1 reduce_product reduce_sum reduce_sum_square", Support(_SUMMED, when=has_axes)),
    **each("reduce_max reduce_min reverse", Support(STANDARD, when=has_axes)),
    **each("average_pool2d l2_pool2d max_pool2d", Support(FLOATS, when=conditions.pools_channels_first)),
    **each("tile transpose", Support(STANDARD, min_rank=1)),
    "_dynamic_quantize": Support(("float32",)),
    "_matmul_integer": Support(BYTES, max_rank=4),
    "_matmul_packed": Support(FLOATS, max_rank=4),
    "_rms_norm": Support(("float32",), when=lambda node: _spans_several(node, (-1,))),
    "_rotary": Support(FLOATS, when=lambda node: 2 * node.input("cos").shape[1] == node.inputs[0].shape[3]),
    "_top_k": Support(STANDARD),
    "batch_normalization": Support(FLOATS, min_rank=3, when=having(axis=1)),
    "cast": Support(ALL, guard=_wrapped_into_bytes),
    "clamp": Support((*FLOATS, *BYTES, "int32", "uint32"), guard=_whole_range_clamp),
    "conv2d": Support(FLOATS, when=having(input_layout="nchw", filter_layout="oihw")),
    "conv_transpose2d": Support(FLOATS, when=having(input_layout="nchw", filter_layout="iohw")),
    "cumulative_sum": Support(_SUMMED),
    "dequantize_linear": Support((*BYTES, *NIBBLES), when=_shares_scales_as_the_kernel_does),
    "div": Support(STANDARD, guard=guards.safe_divisor),
    "gather_nd": Support(STANDARD, guard=guards.clamped_indices(("int64",))),
    "gemm": Support(FLOATS, guard=_with_an_addend),
    "gru": Support(FLOATS, when=having(layout="zrn")),
    "instance_normalization": Support(("float32",), when=_normalizes_images),
    "is_infinite": Support(("float32",)),
    "layer_normalization": Support(("float32",), when=_normalizes_rows),
    "lstm": Support(FLOATS, when=conditions.plain_lstm),
    "matmul": Support(FLOATS, max_rank=4),
    "pad": Support(STANDARD, min_rank=1, when=_pads_with_a_float),
    "pow": Support(FLOATS, guard=_one_at_exponent_zero),
    "prelu": Support(FLOATS, when=conditions.keeps_input_shape),
    "quantize_linear": Support(FLOATS, when=_quantizes),
    "resample2d": Support((*FLOATS, *BYTES), when=resamples_without_ties([2, 3])),
}
DIRECTML_TARGET = Target(
    DIRECTML_TABLE,
    fusions=BASIC_FUSIONS | {"rms_norm", "rotary"},
    packs_weights=True,
    halved=(mixed.LEADING | mixed.FOLLOWING) - {"clamp"},
)


@functools.cache
def target_without_int64() -> Target:
    """For an adapter that gets 64-bit integers wrong. They are then narrowed, and only positions are widened again."""

    def casts(node: Node) -> bool:
        target = node.outputs[0].data_type
        return target not in _LONG or (node.data_type, target) == ("int32", "int64")

    kernels = {
        op: replace(support, types=tuple(name for name in support.types if name not in _LONG))
        for op, support in DIRECTML_TABLE.items()
    }
    for op in ("gather", "gather_elements", "gather_nd"):
        kernels[op] = replace(kernels[op], guard=guards.clamped_in_int32("int64" if op.endswith("nd") else "int32"))
    return replace(DIRECTML_TARGET, kernels=kernels | {"cast": replace(kernels["cast"], when=casts)})
