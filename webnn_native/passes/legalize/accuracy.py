"""Guards for native kernels that lose digits, or give NaN, on a part of their range."""

import math

import numpy as np

from ...ir import dims
from ...ir.data_types import FLOATS
from ...ir.graph import Node
from ...ops import MLOperand
from ...ops.reduction import reduced_shape
from ..analysis.extremes import may_be_extreme
from ..rewriter import Results, Rewriter
from .decompositions import DECOMPOSITIONS
from .decompositions.elementwise import log_near_one
from .decompositions.movement import part

# Kernels add in float32, one term after another, so their error grows with the count: to 1% for a million equal terms.
_MAX_TERMS = 1 << 13
_BLOCK = 1 << 10
_MAX_BLOCKED_RANK = 5  # Blocks take one more axis.
_BOUNDED_BELOW = ("gelu", "hard_swish", "relu", "sigmoid", "tanh")
_MAX_DEVIATIONS = 32  # A mean this far from 0 costs 5 bits.


def decomposed_outside_layers(b: Rewriter, node: Node) -> Results | None:
    """For an activation whose kernel has an absolute error of 1e-7, so that a tiny result has no correct digit.

    Behind a matmul or a convolution the kernel stays: it is fused there, and their own rounding is no smaller.
    """
    return DECOMPOSITIONS[node.op][-1](b, node) if may_be_extreme(node.inputs[0], b.nodes) else None


def mean_subtracted_first(b: Rewriter, node: Node) -> Results | None:
    """For a batch normalisation that scales before it subtracts, which cancels if the mean dwarfs the deviation."""
    mean, variance = node.input("mean").weight, node.input("variance").weight
    if mean is not None and variance is not None:
        spread = np.abs(variance.array().astype(np.float64) + node.options["epsilon"]) ** 0.5
        if (np.abs(mean.array()) <= _MAX_DEVIATIONS * spread).all():
            return None
    return decomposed_outside_layers(b, node)


def bounded_sigmoid(b: Rewriter, node: Node) -> Results | None:
    """For a kernel that gives NaN beyond 1e26, as on a mask. Beyond these bounds the result is 0 or 1."""
    # A recurrent gate, and a swish behind a matmul, are on a hot path and never meet a mask.
    is_swish = node.origin.op in ("mul", "_swish")
    if node.origin.op != "sigmoid" and not (is_swish and may_be_extreme(node.inputs[0], b.nodes)):
        return None
    return b.sigmoid(b.clamp(b.operand(node.inputs[0]), min_value=-128, max_value=128))


def away_from_overflow(b: Rewriter, node: Node) -> Results | None:
    """For an exp or sqrt whose kernel fails within a factor of 4 of the largest float32.

    The excess is split off and handled apart. For ordinary values it is neutral, so they lose no bits.
    """
    if node.origin.op not in (node.op, "pow", "reduce_log_sum_exp"):  # In a softmax or a norm, none comes so near.
        return None
    x = b.operand(node.inputs[0])
    if node.op == "exp":
        excess = b.clamp(x - 87, min_value=0, max_value=1)
        return b.exp(x - excess) * b.exp(excess) + excess  # The sum changes no number, and keeps NaN from becoming 0.
    excess = b.clamp(x, min_value=2.0**125, max_value=2.0**127) * 2.0**-125
    return b.sqrt(x / excess) * b.sqrt(excess)


def log_in_two_factors(b: Rewriter, node: Node) -> Results:
    """For a log whose error is absolute, so that near 1 it has no correct digit. There its kernel now sees only 1.

    It also keeps the kernel from the largest octave of float32, where XNNPACK's fails.
    """
    x = b.operand(node.inputs[0])
    near = b.clamp(x, min_value=0.5, max_value=2)
    return b.log(x / near) + log_near_one((near - 1) / (near + 1))


def keeping_infinity(b: Rewriter, node: Node) -> Results | None:
    """For a maximum that starts from the lowest finite number, and gives that for a row of minus infinity.

    Of halved values only such a row gives it, and doubling then makes it infinite again. Likewise for a minimum.
    """
    is_a_shift = node.origin.op in ("reduce_log_sum_exp", "softmax")
    if is_a_shift or node.data_type not in FLOATS or not may_be_extreme(node.inputs[0], b.nodes):
        return None
    x = b.operand(node.inputs[0])
    if node.data_type == "float16":  # In which halving would round the subnormal numbers.
        return b.cast(b.call(node.op, **node.options, input=b.cast(x, "float32"))[0], "float16")
    return b.call(node.op, **node.options, input=x * 0.5)[0] * 2


def keeping_nan(b: Rewriter, node: Node) -> Results | None:
    """For a clamp whose kernel turns NaN into a bound. Behind a matmul or a convolution it stays, to be fused there."""
    if node.origin.op != "clamp" or node.data_type not in FLOATS or not may_be_extreme(node.inputs[0], b.nodes):
        return None
    x = result = b.operand(node.inputs[0])
    for name, is_beyond in ("min_value", b.lesser), ("max_value", b.greater):
        bound = b.constant(node.options[name], node.data_type)
        result = b.where(is_beyond(x, bound), bound, result)
    return result


def below_ten_thousand(b: Rewriter, node: Node) -> Results | None:
    """For a pool whose maximum starts from -10,000. A second pool, of values scaled into range, adds the rest."""
    source = node.inputs[0]
    if any(made.op in _BOUNDED_BELOW and source in made.outputs for made in b.nodes):
        return None
    x = b.operand(source)
    plain, scaled = (b.max_pool2d(image, **node.options) for image in (x, x * 2.0**-115))
    return plain + b.clamp(scaled * 2.0**115 + 1e4, max_value=0)


def is_short_sum(node: Node) -> bool:
    """Whether it has axes, and few enough terms for one pass. Two dynamic axes are an image, of any size."""
    sizes = [node.inputs[0].shape[axis] for axis in node.options["axes"]]
    fixed = [size for size in sizes if isinstance(size, int)]
    return bool(sizes) and len(sizes) - len(fixed) < 2 and math.prod(fixed) <= _MAX_TERMS


def summed_in_stages(b: Rewriter, node: Node) -> Results | None:
    """For `reduce_sum` and `reduce_mean`: one axis at a time, and a long axis in blocks."""
    if node.data_type not in FLOATS or is_short_sum(node):
        return None
    source = node.inputs[0]
    if any(made.op == "dequantize_linear" and source in made.outputs for made in b.nodes):
        return None  # It is for an integer kernel, which is exact.
    x = b.operand(source)
    for axis in sorted(node.options["axes"]):
        size = x.shape[axis]
        if isinstance(size, int) and size > _MAX_TERMS and source.rank <= _MAX_BLOCKED_RANK:
            x = _sum_of_blocks(b, x, axis) / size if node.op == "reduce_mean" else _sum_of_blocks(b, x, axis)
        elif size != 1:
            (x,) = b.call(node.op, input=x, axes=[axis], keep_dimensions=True)
    return b.reshape(x, reduced_shape(source.shape, **node.options))


def _sum_of_blocks(b: Rewriter, x: MLOperand, axis: int) -> MLOperand:
    size = dims.number(x.shape[axis])
    if size <= _MAX_TERMS:
        return b.reduce_sum(x, axes=[axis], keep_dimensions=True)
    count, rest = divmod(size, _BLOCK)
    whole = part(b, x, axis, 0, size - rest) if rest else x
    blocks = b.reshape(whole, [*x.shape[:axis], count, _BLOCK, *x.shape[axis + 1 :]])
    total = _sum_of_blocks(b, b.reduce_sum(blocks, axes=[axis + 1]), axis)
    return total + _sum_of_blocks(b, part(b, x, axis, size - rest, rest), axis) if rest else total


def centered_first(b: Rewriter, node: Node) -> Results:
    """For a layer normalisation whose variance is `mean(x ** 2) - mean(x) ** 2`, which cancels far from 0."""
    arguments = b.arguments(node)
    mean = b.reduce_mean(arguments["input"], axes=node.options["axes"], keep_dimensions=True)
    return b.call(node.op, **arguments | {"input": arguments["input"] - mean})


def reduced_angle(b: Rewriter, node: Node) -> Results:
    """For a GPU's sin, cos or tan, which loses a bit each time that the angle doubles.

    A turn is taken off in three parts. The first two have so few bits that up to 2**16 of them multiply exactly.
    """
    x, rest = b.operand(node.inputs[0]), 2 * math.pi
    turns = b.floor(x * (1 / rest) + 0.5)
    for piece in (201 * 2.0**-5, 253 * 2.0**-17):
        x, rest = x - turns * piece, rest - piece
    return b.call(node.op, input=x - turns * rest)
