"""What OpenVINO computes exactly, as found on its CPU plug-in.

It computes int64 in 32 bits and wraps with no error, so int64 is left out, which turns on narrowing. It computes
float16 in float32, so that is listed only where nothing is rounded. Integer reductions, powers, `relu` and `sign` pass
through a float, and are left out. So are SoftPlus, which is negative at -20, and Elu and Erf, which have no correct
digit near 0. So are IsInf and IsNaN: in one compilation out of ten, IsInf overwrites an operand that a fused kernel
still needs.
"""

from dataclasses import replace

from ...formats.onnx import conditions
from ...ir.data_types import BYTES, FLOATS, NIBBLES
from ...ir.graph import Node
from ...ops.transformer import key_heads
from ...passes.analysis.quantization import quantization_of
from ...passes.legalize import accuracy, guards
from ...passes.support import Support, Table, each, has_axes, having, resamples_without_ties
from ...passes.target import TRANSFORMER_FUSIONS, Target
from .recurrent import has_sequence_kernel

_FLOAT = ("float32",)
_WORDS = ("float32", "int32")
_ORDERED = (*FLOATS, "int32")
_MOVED = (*_ORDERED, *BYTES)
_CAST = (*_MOVED, *NIBBLES)


def _pools_plainly(node: Node) -> bool:
    return node.options["dilations"] == (1, 1) and conditions.pools_channels_first(node)


def _pads_exactly(node: Node) -> bool:
    """The value passes through a float."""
    return node.data_type != "int32" or abs(node.options["value"]) <= 2**24


def _without_zero_points(node: Node) -> bool:
    zeros = all(point.weight is not None and not point.weight.array().any() for point in node.inputs[2:])
    return zeros and node.inputs[1].data_type == "int8" and isinstance(node.inputs[0].shape[-1], int)


def _has_constant_parameters(node: Node) -> bool:
    return all(value.weight is not None for value in node.inputs[1:])


def _has_constant_slope(node: Node) -> bool:
    """Fused with the operator that makes its slope, the kernel swaps its operands."""
    return _has_constant_parameters(node) and conditions.keeps_input_shape(node)


def _tiles_in_order(node: Node) -> bool:
    """With dynamic dimensions it becomes a kernel for each axis, and those misread a channels-last layout."""
    return all(isinstance(dim, int) for dim in node.inputs[0].shape) or node.rank < 4


def _quantizes(node: Node) -> bool:
    return quantization_of(node) is not None and node.outputs[0].data_type in BYTES


def _dequantizes(node: Node) -> bool:
    """Blocks are for weights, and int32 for biases, whose zero points are 0."""
    x, scale, zero_point = node.inputs
    if scale.weight is None or zero_point.weight is None or scale.data_type != "float32":
        return False
    if x.weight is None and any(blocks not in (1, size) for blocks, size in zip(scale.shape, x.shape)):
        return False
    return x.data_type != "int32" or not zero_point.weight.array().any()


def _has_whole_blocks(node: Node) -> bool:
    _, blocks, block_bytes = node.input("b").sizes
    bits, depth = node.options["bits"], node.inputs[0].shape[-1]
    return bits > 2 and depth == blocks * block_bytes * 8 // bits and _has_constant_parameters(node)


def _is_plain_attention(node: Node) -> bool:
    """The decomposition shares key heads with no copy, and the kernel's causal mask starts at the first key."""
    return key_heads(node) == node.options["heads"] and not (node.options["causal"] or node.options["softcap"])


def _turns_whole_halves(node: Node) -> bool:
    return not node.options["interleaved"] and 2 * node.input("cos").shape[1] == node.inputs[0].shape[3]


TABLE: Table = {
    **each("cos gemm hard_swish leaky_relu log matmul pow sigmoid sin softmax", Support(_FLOAT)),
    **each("softsign sqrt tan tanh _gelu_tanh _rms_norm _swish", Support(_FLOAT)),
    **each("ceil clamp floor relu round_even sign", Support(FLOATS)),
    **each("add cumulative_sum mul sub", Support(_WORDS)),
    **each("abs max min neg", Support(_ORDERED)),
    **each("equal not_equal greater greater_or_equal lesser lesser_or_equal", Support(_ORDERED)),
    **each("arg_max arg_min _top_k", Support(_ORDERED)),
    **each("logical_and logical_not logical_or logical_xor", Support(("uint8",))),
    **each("concat expand identity reshape slice split where", Support(_MOVED)),
    **each(
        "gather gather_elements gather_nd scatter_elements scatter_nd",
        Support(_MOVED, guard=guards.clamped_in_int32("int32")),
    ),
    **each("reduce_l1 reduce_l2", Support(_FLOAT, when=accuracy.is_short_sum)),
    **each("reduce_mean reduce_sum", Support(_FLOAT, when=has_axes, guard=accuracy.summed_in_stages)),
    **each("reduce_max reduce_min", Support(FLOATS, when=has_axes, guard=accuracy.keeping_infinity)),
    **each("gru lstm", Support(_FLOAT, when=has_sequence_kernel)),
    **each("_arange _dimensions", Support(("int32",))),
    "_attention": Support(_FLOAT, when=_is_plain_attention),
    # With no type it is decomposed. If it were absent, its matmuls would go to `_matmul_dynamic`, and round otherwise.
    "_dynamic_quantize": Support(()),
    "_matmul_dynamic": Support(_FLOAT, min_rank=2, when=_has_constant_parameters),
    "_matmul_integer": Support(("int8",), when=_without_zero_points),
    "_matmul_packed": Support(_FLOAT, min_rank=2, when=_has_whole_blocks),
    "_rotary": Support(_FLOAT, when=_turns_whole_halves),
    "average_pool2d": Support(_FLOAT, when=_pools_plainly),
    "batch_normalization": Support(_FLOAT, min_rank=3, when=having(axis=1), guard=accuracy.mean_subtracted_first),
    "cast": Support(_CAST, when=lambda node: node.outputs[0].data_type in _CAST, guard=guards.saturated_nibbles),
    "conv2d": Support(_FLOAT, when=having(input_layout="nchw", filter_layout="oihw")),
    "conv_transpose2d": Support(_FLOAT, when=having(input_layout="nchw", filter_layout="iohw")),
    "dequantize_linear": Support((*BYTES, *NIBBLES, "int32"), when=_dequantizes),
    "div": Support(_WORDS, guard=guards.safe_divisor),
    "exp": Support(_FLOAT, guard=accuracy.away_from_overflow),
    "instance_normalization": Support(_FLOAT, when=having(layout="nchw")),
    "layer_normalization": Support(_FLOAT, when=conditions.normalizes_last_axes),
    # With AVX-512 its kernel overflows in the last binade.
    "gelu": Support(_FLOAT, guard=accuracy.decomposed_outside_layers),
    "max_pool2d": Support(_FLOAT, when=_pools_plainly, guard=accuracy.keeping_infinity),
    "pad": Support(_MOVED, min_rank=1, when=_pads_exactly),
    "prelu": Support(_FLOAT, min_rank=1, when=_has_constant_slope),
    "quantize_linear": Support(_FLOAT, when=_quantizes),
    "reduce_product": Support(_FLOAT, when=has_axes),
    "resample2d": Support(_FLOAT, when=resamples_without_ties([2, 3])),
    "reverse": Support(_MOVED, when=has_axes),
    "tile": Support(_MOVED, min_rank=1, when=_tiles_in_order),
    "transpose": Support(_MOVED, min_rank=1),
}
TARGET = Target(TABLE, fusions=TRANSFORMER_FUSIONS, cancels_movement=True, rounds_in_blocks=lambda _: True)
BFLOAT16_TARGET = replace(TARGET, kernels={**TABLE, "_round_bfloat16": Support(_FLOAT)})
