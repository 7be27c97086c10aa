"""What MIL's operators of iOS 17 and macOS 14 compute exactly.

Leaving int64 out turns on narrowing. float16 is left out of whatever sums or takes several steps, where an
intermediate could overflow or lose bits, so the legaliser does those in float32. `inverse`, `rsqrt` and `band_part`
are not used: the first two add an epsilon, and the last multiplies by a mask, which makes NaN of an infinity.
"""

import functools
import math
from collections.abc import Iterable
from dataclasses import replace

from ...ir import dims, windows
from ...ir.data_types import BYTES, FLOATS, NIBBLES
from ...ir.graph import Node
from ...ops.call import MAX_RANK as ANY_RANK
from ...passes.analysis.quantization import quantization_of
from ...passes.legalize import guards, state
from ...passes.legalize.decompositions.elementwise import simple_exponent
from ...passes.support import Support, Table, each, has_axes, having, pads_within_windows
from ...passes.target import BASIC_FUSIONS, Target
from .features import MAX_RANK

_kernel = functools.partial(Support, max_rank=MAX_RANK)
# The GPU fuses a normalisation, even a written-out one, into a kernel that aborts the process on a fifth axis.
_summing = functools.partial(Support, max_rank=4)

_FLOAT = ("float32",)
_NUMERIC = (*FLOATS, "int32")
_WORDS = ("float32", "int32")
# Narrower integers are held as int32, so they need no cast to be moved or compared.
_HELD = (*_NUMERIC, *BYTES)
_CAST = (*_HELD, *NIBBLES)


def _has_constant_parameters(node: Node) -> bool:
    return all(value.weight is not None for value in node.inputs[1:])


def _normalizes_last_axes(node: Node) -> bool:
    axes = node.options["axes"]
    return bool(axes) and axes == tuple(range(node.rank - len(axes), node.rank)) and _has_constant_parameters(node)


def _plain_convolution(node: Node) -> bool:
    return having(input_layout="nchw", filter_layout="oihw")(node) and _rounds_once(node)


def _plain_transpose(node: Node) -> bool:
    """The result can be cut but not extended."""
    cuts = zip(node.options["output_padding"], node.options["padding"][1::2])
    plain = having(input_layout="nchw", filter_layout="iohw", dilations=(1, 1))
    return plain(node) and _rounds_once(node) and all(more <= cut for more, cut in cuts)


def _pools_plainly(node: Node) -> bool:
    """Only a window that is the whole image may be dynamic, and no padding."""
    if not having(layout="nchw", dilations=(1, 1))(node) or not pads_within_windows(node):
        return False
    options, image = (
        {name: option for name, option in node.options.items() if name != "layout"},
        node.inputs[0].shape[2:],
    )
    pads = dims.numbers(windows.whole_window_padding(image, **options))
    return (options["window_dimensions"] == image and not any(pads)) or _are_numbers(options["window_dimensions"])


def _are_numbers(sizes: Iterable[dims.Dim]) -> bool:
    return all(isinstance(size, int) for size in sizes)


def _pads_natively(node: Node) -> bool:
    """Only a constant can be put on other axes than the last two, and an edge is repeated at most `size` times."""
    widths = list(map(max, node.options["beginning_padding"], node.options["ending_padding"]))
    mode, shape = node.options["mode"], node.inputs[0].shape
    if not _are_numbers(widths) or mode == "constant":
        return _are_numbers(widths)
    # A reflection that is too wide is not valid in the first place.
    return (
        node.rank >= 2
        and not any(widths[:-2])
        and all(w <= 1 or mode != "edge" or w <= s for w, s in zip(widths, shape))
    )


def _magnifies_whole(node: Node) -> bool:
    sizes = dict(zip(node.options["axes"], node.options["sizes"]))
    shape = node.inputs[0].shape
    return sorted(sizes) == [2, 3] and all(
        n % shape[a] == 0 and isinstance(n // shape[a], int) for a, n in sizes.items()
    )


def _quantizes(node: Node) -> bool:
    return quantization_of(node) is not None and node.outputs[0].data_type in BYTES


def _dequantizes(node: Node) -> bool:
    if node.data_type != "int32":
        return quantization_of(node) is not None
    x, scale, _ = node.inputs
    return scale.data_type == "float32" and all(blocks in (1, size) for blocks, size in zip(scale.shape, x.shape))


def has_weights_in_blocks(node: Node) -> bool:
    if node.op != "dequantize_linear":
        return node.op == "_matmul_packed"
    is_compressed = node.data_type != "int32" and all(value.weight is not None for value in node.inputs)
    return is_compressed and not _dequantizes(node)


def _fills_constant_blocks(node: Node) -> bool:
    _, blocks, block_bytes = node.input("b").sizes
    return (
        _has_constant_parameters(node) and node.input("a").shape[-1] * node.options["bits"] == 8 * blocks * block_bytes
    )


def _without_zero_points(node: Node) -> bool:
    zeros = all(point.weight is not None and not point.weight.array().any() for point in node.inputs[2:])
    return zeros and node.inputs[1].data_type == "int8"


def _rounds_once(node: Node) -> bool:
    """A bias that is added apart would round a float16 result twice."""
    return node.data_type == "float32" or "bias" not in node.roles or _has_constant_parameters(node)


def _plain_matmul(node: Node) -> bool:
    return node.data_type == "float32" or (len(node.inputs) == 2 and node.options["alpha"] == 1)


def _has_both_bounds(node: Node) -> bool:
    return math.isfinite(node.options["min_value"]) and math.isfinite(node.options["max_value"])


# An index that is negative or out of range has an undefined result.
_INDEXING = _kernel(_HELD, guard=guards.indexing_from_zero)

TABLE: Table = {
    **each("ceil cos erf exp floor leaky_relu log relu round_even sigmoid sin sqrt tan tanh", _kernel(FLOATS)),
    **each("gelu matmul", _kernel(FLOATS)),
    **each("elu hard_sigmoid softmax softplus softsign", _kernel(_FLOAT)),
    **each("abs add mul sign sub", _kernel(_NUMERIC)),
    **each("equal not_equal greater greater_or_equal lesser lesser_or_equal max min where", _kernel(_HELD)),
    **each("logical_and logical_not logical_or logical_xor", _kernel(("uint8",))),
    **each("arg_max arg_min concat slice transpose", _kernel(_HELD, min_rank=1)),
    **each("_arange _dimensions", Support(("int32",))),
    **each("expand identity reshape", Support(_HELD)),
    **each("gather_elements scatter_nd", _INDEXING),
    **each("reduce_max reduce_min reverse", _kernel(_HELD, when=has_axes)),
    **each("reduce_l1 reduce_l2 reduce_mean reduce_sum_square", _summing(_FLOAT, when=has_axes)),
    **each("reduce_product reduce_sum", _summing(_WORDS, when=has_axes)),
    **each("average_pool2d max_pool2d", Support(FLOATS, when=_pools_plainly)),
    "_matmul_integer": _kernel(("int8",), when=_without_zero_points),
    "_top_k": _kernel(_HELD, min_rank=1, when=lambda node: isinstance(node.options["k"], int)),
    "batch_normalization": Support(
        _FLOAT, 3, 4, when=lambda node: node.options["axis"] == 1 and _has_constant_parameters(node)
    ),
    "cast": Support(_CAST, when=lambda node: node.outputs[0].data_type in _CAST, guard=guards.saturated_nibbles),
    "clamp": _kernel(FLOATS, when=_has_both_bounds),
    "conv2d": Support(FLOATS, when=_plain_convolution),
    "conv_transpose2d": Support(FLOATS, when=_plain_transpose),
    "cumulative_sum": _kernel(_WORDS),
    "dequantize_linear": _kernel((*BYTES, *NIBBLES, "int32"), when=_dequantizes),
    "div": _kernel(_NUMERIC, guard=guards.safe_divisor),
    "gather": replace(_INDEXING, max_rank=ANY_RANK),
    # Otherwise it becomes a gather of rows, whose numbers are products of sizes that may be too large to stay exact.
    "gather_nd": replace(_INDEXING, when=lambda node: not _are_numbers(node.inputs[0].shape)),
    "gemm": Support(FLOATS, when=_plain_matmul),
    "instance_normalization": Support(
        _FLOAT, when=lambda node: node.options["layout"] == "nchw" and _has_constant_parameters(node)
    ),
    "layer_normalization": _summing(_FLOAT, when=_normalizes_last_axes),
    "pad": _kernel(FLOATS, min_rank=1, when=_pads_natively),
    # A GPU's power goes through a logarithm, which has no value for a negative base.
    "pow": _kernel(FLOATS, when=lambda node: simple_exponent(*node.inputs) is None),
    "quantize_linear": _kernel(_FLOAT, when=_quantizes),
    "resample2d": Support(FLOATS, when=_magnifies_whole),
    # coremltools wants the same symbol on each other axis.
    "scatter_elements": replace(_INDEXING, when=lambda node: _are_numbers(node.inputs[0].shape) or node.rank == 1),
    "split": _kernel(_HELD, min_rank=1, when=lambda node: _are_numbers(node.options["splits"])),
    "tile": _kernel(_HELD, min_rank=1, when=lambda node: _are_numbers(node.options["repetitions"])),
}
# macOS 15 and iOS 18 add compressed weights with a scale for each block, which is what 4 bits need.
_BLOCKS: Table = {
    "_matmul_packed": _kernel(FLOATS, when=_fills_constant_blocks),
    "dequantize_linear": replace(
        TABLE["dequantize_linear"], when=lambda node: _dequantizes(node) or has_weights_in_blocks(node)
    ),
}
# They add states too, which are float16. Rotary tables would be copied in at each token, so a decoder keeps those out.
_STATES: Table = {
    "_cached_attention": Support(
        FLOATS,
        when=lambda node: state.fills_one_cache(node) and "cos" not in node.roles,
        guard=state.written_into_the_past,
    ),
    "_update_slice": _kernel(FLOATS),
}


def _attends_by_head(node: Node) -> bool:
    heads = [value.shape[1] for value in node.inputs if value.rank == 4]
    widths = [value.shape[-1] for value in node.inputs[:3]]
    return having(causal=False, softcap=0)(node) and _are_numbers([*heads, *widths])


@functools.cache
def core_ml_target(
    *, blocks: bool = False, states: bool = False, half: bool = False, neural_engine: bool = False
) -> Target:
    """Where float32 is computed in `half`, RMS norm is kept whole, and for the `neural_engine` attention is too.

    Each is then written in a form of our own.
    """
    whole = {"_rms_norm": _summing(FLOATS)} if half else {}
    whole |= {"_attention": Support(FLOATS, when=_attends_by_head)} if neural_engine else {}
    return Target(
        {**TABLE, **whole, **(_BLOCKS if blocks else {}), **(_STATES if states else {})},
        fusions=BASIC_FUSIONS | {op.removeprefix("_") for op in whole},
        cancels_movement=neural_engine,
        compresses_weights=True,
        largest_exact_integer=2**24,
    )


CORE_ML_TARGET = core_ml_target()
