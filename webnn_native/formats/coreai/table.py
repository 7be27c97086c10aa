"""What Core AI computes exactly, as found on Apple's CPU runtime.

float16 is left out of whatever sums or takes several steps, where an intermediate could overflow or lose bits, so the
legaliser does those in float32. `silu` is not used, because the Neural Engine has no kernel for it.
"""

from dataclasses import replace

from ...ir import dims
from ...ir.data_types import ALL, BYTES, FLOATS, NIBBLES, SIGNED, STANDARD
from ...ir.graph import Node
from ...passes.analysis.quantization import quantization_of
from ...passes.legalize import accuracy, guards, state
from ...passes.support import Support, Table, each, has_axes, having, pads_within_windows, resamples_without_ties
from ...passes.target import TRANSFORMER_FUSIONS, Target

_FLOAT = ("float32",)
_SUMMED = tuple(data_type for data_type in STANDARD if data_type != "float16")
# A longer sum of products of int8 values could overflow, which stops the process.
_MOST_INTEGER_TERMS = 2**17 - 1


def _has_constant_parameters(node: Node) -> bool:
    return all(value.weight is not None for value in node.inputs[1:])


def _has_fixed(node: Node, *axes: int) -> bool:
    return all(isinstance(node.inputs[0].shape[axis], int) for axis in axes)


def _normalizes_last_axes(node: Node) -> bool:
    axes = node.options["axes"]
    return bool(axes) and axes == tuple(range(node.rank - len(axes), node.rank)) and _has_fixed(node, *axes)


def _pools_plainly(node: Node) -> bool:
    """A window of a dynamic size is a whole image."""
    is_fixed = all(isinstance(size, int) for size in node.options["window_dimensions"])
    return (
        node.options["layout"] == "nchw"
        and (is_fixed or not any(node.options["padding"]))
        and pads_within_windows(node)
    )


def _quantizes(node: Node) -> bool:
    return quantization_of(node) is not None and node.outputs[0].data_type in BYTES


def _dequantizes(node: Node) -> bool:
    """Blocks and 4 bits are for weights."""
    if node.inputs[0].weight is not None:
        return _has_constant_parameters(node)
    return node.data_type in BYTES and quantization_of(node) is not None


def _has_whole_blocks(node: Node) -> bool:
    _, blocks, block_bytes = node.input("b").sizes
    bits, depth = node.options["bits"], node.inputs[0].shape[-1]
    return (
        bits > 2
        and depth == blocks * block_bytes * 8 // bits
        and _has_constant_parameters(node)
        and node.inputs[0].rank > 1
    )


def _is_plain_integer_matmul(node: Node) -> bool:
    zeros = all(point.weight is not None and not point.weight.array().any() for point in node.inputs[2:])
    return zeros and node.inputs[1].data_type == "int8" and dims.number(node.inputs[0].shape[-1]) <= _MOST_INTEGER_TERMS


TABLE: Table = {
    **each("ceil cos erf exp floor log pow relu round_even sigmoid sin sqrt tan tanh", Support(FLOATS)),
    **each("gelu gemm matmul softmax _gelu_tanh _rms_norm _rotary _update_slice", Support(FLOATS)),
    **each("add equal greater lesser max min mul not_equal sub where", Support(STANDARD)),
    **each("logical_and logical_not logical_or logical_xor", Support(("uint8",))),
    **each("identity reshape", Support(STANDARD)),
    **each("arg_max arg_min concat expand pad slice split tile transpose _top_k", Support(STANDARD, min_rank=1)),
    # An index that is out of range stops the process.
    **each(
        "gather gather_elements gather_nd scatter_elements scatter_nd",
        Support(STANDARD, guard=guards.indexing_from_zero),
    ),
    **each("reduce_max reduce_min reverse", Support(STANDARD, when=has_axes)),
    **each("_arange _dimensions", Support(("int64",))),
    "_attention": Support(FLOATS, when=having(causal=False, softcap=0)),
    "_cached_attention": Support(FLOATS, when=state.fills_one_cache, guard=state.written_into_the_past),
    "_matmul_integer": Support(("int8",), when=_is_plain_integer_matmul),
    "_matmul_packed": Support(FLOATS, when=_has_whole_blocks),
    "abs": Support(SIGNED),
    "average_pool2d": Support(_FLOAT, when=_pools_plainly),
    "batch_normalization": Support(FLOATS, 2, 5, when=lambda node: node.options["axis"] == 1 and _has_fixed(node, 1)),
    "cast": Support(ALL, guard=guards.saturated_nibbles),
    "conv2d": Support(FLOATS, when=having(input_layout="nchw", filter_layout="oihw")),
    "conv_transpose2d": Support(FLOATS, when=having(input_layout="nchw", filter_layout="iohw")),
    "cumulative_sum": Support(("float32", "int32", "int64")),
    "dequantize_linear": Support((*BYTES, *NIBBLES), min_rank=1, when=_dequantizes),
    "div": Support(STANDARD, guard=guards.safe_divisor),
    "instance_normalization": Support(
        FLOATS, when=lambda node: node.options["layout"] == "nchw" and _has_fixed(node, 1)
    ),
    "layer_normalization": Support(FLOATS, when=_normalizes_last_axes),
    "max_pool2d": Support(FLOATS, when=_pools_plainly),
    "quantize_linear": Support(_FLOAT, min_rank=1, when=_quantizes),
    "reduce_mean": Support(_FLOAT, when=has_axes, guard=accuracy.summed_in_stages),
    "reduce_product": Support(_SUMMED, when=has_axes),
    "reduce_sum": Support(_SUMMED, when=has_axes, guard=accuracy.summed_in_stages),
    "resample2d": Support(FLOATS, when=resamples_without_ties([2, 3])),
}

CORE_AI_TARGET = Target(TABLE, fusions=TRANSFORMER_FUSIONS - {"swish"}, cancels_movement=True, compresses_weights=True)

# The CPU runtime rounds each step of these to float16, which loses digits and overflows, so there they are widened too.
_IN_STEPS = (
    "batch_normalization conv2d conv_transpose2d gelu gemm instance_normalization layer_normalization matmul "
    "resample2d softmax _attention _gelu_tanh _matmul_packed _rms_norm _rotary"
)
CORE_AI_CPU_TARGET = replace(
    CORE_AI_TARGET, kernels={**TABLE, **{op: replace(TABLE[op], types=_FLOAT) for op in _IN_STEPS.split()}}
)
