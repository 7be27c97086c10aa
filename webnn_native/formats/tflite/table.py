"""What TFLite's kernels compute exactly.

What is left out matters as much. On integers without quantisation parameters, int8 and uint8 arithmetic and
comparisons abort the process or give wrong answers, so they are widened. The built-in float ADD, MUL and DIV clamp
infinities, so they are kept to the ranks that XNNPACK takes. TRANSPOSE aborts at rank 0.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ...ir import dims, windows
from ...ir.data_types import ALL, BYTES, FLOATS, STANDARD, Array
from ...ir.graph import Node
from ...passes.analysis.quantization import Quantization, quantization_of
from ...passes.legalize import accuracy, guards
from ...passes.legalize.decompositions.elementwise import simple_exponent
from ...passes.optimize.deferred import fold_when_read
from ...passes.rewriter import Results, Rewriter
from ...passes.support import Support, Table, each, has_axes, having, pads_within_windows, resamples_without_ties
from ...passes.target import Target
from .lowerings import same_padding

_FLOAT = ("float32",)
_TO_INT32 = ("float32", "int32")
_SIGNED = ("float32", "int32", "int64")
_MOVED = (*_SIGNED, *BYTES)
_MAX_XNNPACK_CONCAT, _MOST_SLICES = 5, 16


def _outside_xnnpack(b: Rewriter, node: Node) -> Results | None:
    """XNNPACK's sine and cosine drift from a million on, and end in NaN. TFLite's own, which rank 7 gets, do not."""
    x = b.operand(node.inputs[0])
    if node.rank > 6:
        return None
    return b.reshape(b.call(node.op, input=b.reshape(x, (1,) * (7 - node.rank) + x.shape))[0], x.shape)


def _is_count(number: float) -> bool:
    return number >= 1 and number.is_integer()


def _exponent_for_each(b: Rewriter, node: Node) -> Results | None:
    """One whole exponent for all elements is applied by squaring, which loses digits and clamps infinity."""
    base, exponent = map(b.operand, node.inputs)
    weight = node.inputs[1].weight
    if dims.product(exponent.shape) != 1 or (weight is not None and not _is_count(weight.array().item())):
        return None
    # With equal shapes it takes the plain loop.
    shape = node.outputs[0].shape
    return b.pow(b.reshape(base, shape), b.expand(exponent, shape))


def _splits_in_xnnpack(node: Node) -> bool:
    """It takes up to four equal parts. Any other split of floats would cut its graph in two, which slices do not."""
    splits = node.options["splits"]
    return node.data_type != "float32" or (len(set(splits)) == 1 and len(splits) <= 4) or len(splits) > _MOST_SLICES


def _has_fixed_sizes(node: Node) -> bool:
    return all(isinstance(size, int) for value in (*node.inputs, *node.outputs) for size in value.shape)


def _on_last_axis(node: Node) -> bool:
    return node.options["axis"] == node.rank - 1


def _fully_connected(node: Node) -> bool:
    options, bias = node.options, node.inputs[2:]
    plain = options["alpha"] == options["beta"] == 1 and not options["a_transpose"]
    return plain and all(c.shape == node.outputs[0].shape[1:] for c in bias)


def _plain_transpose(node: Node) -> bool:
    """The kernel has no groups or dilations, and its result can be cut but not extended."""
    plain = having(input_layout="nhwc", filter_layout="ohwi", groups=1, dilations=(1, 1))(node)
    return plain and all(
        more <= cut for more, cut in zip(node.options["output_padding"], node.options["padding"][1::2])
    )


def _pool(explicit_padding: bool) -> Callable[[Node], bool]:
    def covers(node: Node) -> bool:
        options = {
            name: node.options[name]
            for name in ("padding", "output_sizes", "window_dimensions", "strides", "dilations")
        }
        # XNNPACK takes a window of one element for a plain copy, whatever the strides.
        if node.options["layout"] != "nhwc" or options["dilations"] != (1, 1) or options["window_dimensions"] == (1, 1):
            return False
        image = node.inputs[0].shape[1:3]
        padding = windows.whole_window_padding(image, **options)
        known = ((0, 0, 0, 0), same_padding(image, dims.numbers(options["window_dimensions"]), options["strides"]))
        return pads_within_windows(node) and (explicit_padding or padding in known)

    return covers


def _quantizes_whole_tensor(node: Node) -> bool:
    parameters = quantization_of(node)
    return parameters is not None and parameters.per_tensor and node.outputs[0].data_type in BYTES


def _dequantizes(node: Node) -> bool:
    parameters = quantization_of(node)
    return parameters is not None and (node.data_type != "int32" or not parameters.zero_points.any())


def _casts_exactly(node: Node) -> bool:
    types = {node.data_type, node.outputs[0].data_type}
    return "uint64" not in types or types.isdisjoint(FLOATS)


def _without_zero_points(node: Node) -> bool:
    zeros = node.inputs[2:]
    return node.inputs[1].data_type == "int8" and all(
        z.weight is not None and not z.weight.array().any() for z in zeros
    )


def _has_dynamic_kernel(node: Node) -> bool:
    """XNNPACK takes blocks of a multiple of 32, with positive float16 scales."""
    weights, scales = node.input("weights"), node.input("scales").weight
    if weights.weight is None or scales is None or weights.data_type != "int4":
        return weights.weight is not None and scales is not None and weights.data_type == "int8"
    in_range = (scales.array() >= 2.0**-24) & (scales.array() <= 65504)
    return weights.sizes[1] // scales.shape[1] % 32 == 0 and bool(in_range.all())


def _has_integer_kernel(node: Node) -> bool:
    op, result = node.options["op"], node.options["result"]
    first, *others = parameters = node.options["parameters"]
    types = [value.data_type for value in node.inputs]

    def unchanged(found: Quantization, data_type: str) -> bool:
        return data_type == node.outputs[0].data_type and all(map(np.array_equal, found[:2], result[:2]))

    def ratios_within(scales: Array, lowest: float, highest: float) -> bool:
        return bool(((scales / result.scales >= lowest) & (scales / result.scales < highest)).all())

    if not first.per_tensor:
        return False
    if op in ("conv2d", "gemm", "matmul"):
        weights, found = node.inputs[1], others[0]
        output_axis = 0 if op == "conv2d" or node.options.get("b_transpose") else 1
        symmetric = (found.zero_points == (128 if types[1] == "uint8" else 0)).all()
        laid_out = weights.rank == (4 if op == "conv2d" else 2) and (found.per_tensor or found.axis == output_axis)
        return (
            weights.weight is not None
            and symmetric
            and laid_out
            and ratios_within(first.scales * found.scales, 2**-32, 1)
        )
    if op in ("add", "sub", "mul"):
        scales = first.scales * others[0].scales if op == "mul" else np.concatenate([first.scales, others[0].scales])
        return others[0].per_tensor and ratios_within(scales, 2**-16 if op == "mul" else 2**-10, 2**8)
    if op == "reduce_mean":
        return ratios_within(first.scales, 2**-8, 2**8)
    if op in ("hard_swish", "leaky_relu"):
        return ratios_within(first.scales, 2**-7, 2**7) and 2**-7 <= node.options.get("alpha", 1) <= 1
    if op in ("sigmoid", "softmax", "tanh"):  # Their kernels give only one range.
        scale, zero_point = (1 / 128, 0) if op == "tanh" else (1 / 256, -128)
        shift = 128 if node.outputs[0].data_type == "uint8" else 0
        return bool(result.scales[0] == scale and result.zero_points[0] == zero_point + shift)
    moves = op in ("average_pool2d", "concat", "max_pool2d", "relu", "resample2d", "reshape", "slice", "transpose")
    moves |= op == "pad" and node.options["mode"] == "constant" and node.options["value"] == 0
    return moves and all(map(unchanged, parameters, types))


CPU_TABLE: Table = {
    **each("ceil floor gelu leaky_relu relu round_even tanh", Support(_FLOAT, max_rank=6)),
    **each("exp sqrt", Support(_FLOAT, max_rank=6, guard=accuracy.away_from_overflow)),
    **each("cos sin", Support(_FLOAT, guard=_outside_xnnpack)),
    **each("add sub mul", Support(_SIGNED, max_rank=6)),
    **each("max min neg", Support(_SIGNED, max_rank=5)),
    **each("equal not_equal greater greater_or_equal lesser lesser_or_equal", Support(_SIGNED, max_rank=4)),
    **each("logical_and logical_not logical_or", Support(("uint8",), max_rank=4)),
    **each("arg_max arg_min", Support(_TO_INT32)),
    **each("identity reshape", Support(STANDARD)),
    **each("reduce_max reduce_min", Support(_SIGNED, max_rank=6, when=has_axes)),
    "_conv2d_dynamic": Support(_FLOAT, when=having(input_layout="nhwc", filter_layout="ohwi", groups=1)),
    "_matmul_dynamic": Support(_FLOAT, min_rank=2, max_rank=6, when=_has_dynamic_kernel),
    "_last_positions": Support(("int32",), when=_has_fixed_sizes),
    "_matmul_integer": Support(("int8",), max_rank=5, when=_without_zero_points),
    "_quantized": Support(BYTES, max_rank=4, when=_has_integer_kernel),
    "_top_k": Support(_SIGNED, when=lambda node: node.options["largest"] and _on_last_axis(node)),
    "abs": Support(_FLOAT, max_rank=6),
    "average_pool2d": Support(_FLOAT, when=_pool(explicit_padding=False)),
    "cast": Support(ALL, when=_casts_exactly, guard=guards.saturated_nibbles),
    # A longer one would run outside XNNPACK, and cut its graph in two.
    "concat": Support(
        (*_MOVED, "float16"),
        max_rank=6,
        when=lambda node: node.data_type != "float32" or len(node.inputs) <= _MAX_XNNPACK_CONCAT,
    ),
    "conv2d": Support(_FLOAT, when=having(input_layout="nhwc", filter_layout="ohwi")),
    "conv_transpose2d": Support(_FLOAT, when=_plain_transpose),
    "cumulative_sum": Support(_SIGNED),
    "dequantize_linear": Support((*BYTES, "int32"), max_rank=6, when=_dequantizes),
    "div": Support(_TO_INT32, max_rank=5, guard=guards.safe_divisor),
    "expand": Support(_MOVED, min_rank=1),
    "gather": Support((*_MOVED, "float16"), guard=guards.indexing_from_zero),
    "gemm": Support(_FLOAT, when=_fully_connected),
    "hard_swish": Support(_FLOAT, max_rank=6),
    "log": Support(_FLOAT, max_rank=6, guard=accuracy.log_in_two_factors),
    "matmul": Support(_FLOAT, max_rank=5),
    "max_pool2d": Support(_FLOAT, when=_pool(explicit_padding=True)),
    "pad": Support(_SIGNED, min_rank=1, max_rank=5, when=lambda node: node.options["mode"] != "edge"),
    # POW runs outside XNNPACK, so the powers that have a cheaper form take that.
    "pow": Support(
        _FLOAT, max_rank=4, when=lambda node: simple_exponent(*node.inputs) is None, guard=_exponent_for_each
    ),
    "quantize_linear": Support(_FLOAT, max_rank=6, when=_quantizes_whole_tensor),
    "reduce_mean": Support(_FLOAT, max_rank=6, when=has_axes, guard=accuracy.summed_in_stages),
    "reduce_product": Support(_FLOAT, max_rank=6, when=has_axes),
    "reduce_sum": Support(_SIGNED, max_rank=6, when=has_axes, guard=accuracy.summed_in_stages),
    "resample2d": Support(_FLOAT, when=resamples_without_ties([1, 2])),
    "reverse": Support(_SIGNED, when=has_axes),
    "sigmoid": Support(_FLOAT, max_rank=6, guard=accuracy.bounded_sigmoid),
    "slice": Support(_MOVED, min_rank=1, max_rank=5),
    "softmax": Support(_FLOAT, max_rank=6, when=_on_last_axis),
    "split": Support(_MOVED, max_rank=6, when=_splits_in_xnnpack),
    "tile": Support(_SIGNED, min_rank=1),
    "transpose": Support(_MOVED, min_rank=2, max_rank=6),
    "where": Support(_SIGNED, max_rank=5),
}
# For a model that has dynamic dimensions, which a GPU and an NPU never get.
COUNTING: Table = each("_arange _dimensions", Support(("int64",)))
TFLITE_TARGET = Target(CPU_TABLE, "nhwc", defers_weights=True, compresses_weights=True, late_passes=(fold_when_read,))
# For a dynamic scatter the backend can compile a model for each shape, and a file cannot.
TFLITE_FILE_TARGET = replace(TFLITE_TARGET, kernels={**CPU_TABLE, **COUNTING, "_last_positions": Support(("int32",))})
