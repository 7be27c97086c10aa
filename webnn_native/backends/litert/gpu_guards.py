"""Rewrites that keep LiteRT's GPU kernels from the shapes and values that they get wrong.

The accelerator holds every tensor as batch, height, width and channels, and places a lower rank among those in one way
for a constant and in another for a result. So whatever broadcasts is brought to rank 4 first.
"""

import math

from ...ir.graph import Node, Value
from ...ops import MLOperand
from ...passes.rewriter import Results, Rewriter


def channel_count(value: Value) -> int:
    return value.sizes[-1] if value.rank > 1 else 1


def _lifted(b: Rewriter, value: Value) -> MLOperand:
    x = b.operand(value)
    return x if value.rank == 4 else b.reshape(x, (1,) * (4 - value.rank) + value.shape)


def broadcast_at_rank_4(b: Rewriter, node: Node) -> Results | None:
    shape, fed = node.outputs[0].shape, [value for value in node.inputs if value.weight is None]
    plain = (value.shape == shape if value.weight is None else value.rank == 0 for value in node.inputs)
    # A constant's batch is read only as far as the other operand's goes.
    batch = shape[0] if len(shape) == 4 else 1
    lacks_batch = len(fed) == 1 and batch != (fed[0].shape[0] if fed[0].rank == 4 else 1)
    if all(plain) or (all(value.rank == 4 for value in node.inputs) and not lacks_batch):
        return None

    def operand(value: Value) -> MLOperand:
        x = _lifted(b, value)
        return b.expand(x, (batch, *x.shape[1:])) if lacks_batch and value in fed else x

    return b.reshape(b.call(node.op, **node.arguments(operand))[0], shape)


def with_clean_spare_channels(b: Rewriter, node: Node) -> Results | None:
    """Channels are computed in fours. An infinity in a spare one, such as 1 / 0, makes the next product NaN.

    So an operator that can make one works on another shape, and the reshape back clears the spare channels.
    """
    result, last = node.outputs[0], node.inputs[-1]
    channels, count = channel_count(result), math.prod(result.sizes)
    is_spread = (last.weight is not None and last.rank == 0) or (channels > 1 and last.shape[-1:] in ((), (1,)))
    # A normalisation takes the root of a positive number, and then reads only its first channel.
    if channels % 4 == 0 or is_spread or (node.op == "sqrt" and node.origin.op.endswith("_normalization")):
        return broadcast_at_rank_4(b, node) if node.op == "div" else None

    def moved(value: Value) -> MLOperand:
        x = b.operand(value)
        if value.weight is not None and value.rank == 0:
            return x
        if count == 1:
            return b.expand(b.reshape(x, [1, 1, 1, 1]), [1, 1, 1, 4])
        whole = x if value.shape == result.shape else b.expand(x, result.shape)
        return b.reshape(whole, [1, 1, count, 1] if channels == count else [1, 1, 1, count])

    (y,) = b.call(node.op, **node.arguments(moved))
    return b.reshape(b.slice(y, [0] * 4, [1] * 4) if count == 1 else y, result.shape)


def expand_by_tiling(b: Rewriter, node: Node) -> Results:
    x, shape = _lifted(b, node.inputs[0]), node.outputs[0].sizes
    repetitions = [new // old for new, old in zip((1,) * (4 - len(shape)) + shape, x._value.sizes)]
    return b.reshape(b.tile(x, repetitions), shape)


def matmul_of_equal_batches(b: Rewriter, node: Node) -> Results | None:
    """Unless the second operand is a constant matrix, the kernel needs the same batch on both, and has to have one.

    The first operand cannot be a constant, so that matmul is taken of the transposes, the other way round.
    """
    first, second = node.inputs
    shape = node.outputs[0].shape
    batch = shape[:-2] or (1,)
    if second.weight is not None and second.rank == 2:
        return None
    if first.weight is None and first.shape[:-2] == second.shape[:-2] == batch:
        return None
    pair = [b.expand(b.operand(value), batch + value.shape[-2:]) for value in node.inputs]
    if first.weight is None:
        return b.reshape(b.matmul(*pair), shape)
    swap = [*range(len(batch)), len(batch) + 1, len(batch)]
    product = b.matmul(*(b.transpose(x, permutation=swap) for x in reversed(pair)))
    return b.reshape(b.transpose(product, permutation=swap), shape)


def softmax_of_a_row(b: Rewriter, node: Node) -> Results | None:
    """A vector is held as a batch of single channels, each of which would become 1."""
    return b.reshape(b.softmax(_lifted(b, node.inputs[0]), 3), node.outputs[0].shape) if node.rank == 1 else None


def pad_at_rank_4(b: Rewriter, node: Node) -> Results | None:
    if node.rank == 4:
        return None
    before, after = ((0,) * (4 - node.rank) + node.options[end] for end in ("beginning_padding", "ending_padding"))
    return b.reshape(b.pad(_lifted(b, node.inputs[0]), before, after, mode=node.options["mode"]), node.outputs[0].shape)


def unlike_padding(b: Rewriter, node: Node) -> Results | None:
    """Zeros joined to one other operand are taken for padding, and lost in a pool. Joined at both ends they are not."""
    if len(node.inputs) == 1:  # The accelerator would drop it, and leave its output unwritten.
        return b.identity(b.operand(node.inputs[0]))
    zeros = [value for value in node.inputs if value.weight is not None and not value.weight.array().any()]
    if len(node.inputs) != 2 or not zeros:
        return None
    operands, axis = [b.operand(value) for value in (*node.inputs, zeros[0])], node.options["axis"]
    return b.slice(b.concat(operands, axis), [0] * node.rank, node.outputs[0].shape)


def any_slope(b: Rewriter, node: Node) -> Results | None:
    """The kernel takes the larger of x and alpha * x, which is right only for an alpha from 0 to 1."""
    x, alpha = b.operand(node.inputs[0]), node.options["alpha"]
    return None if 0 <= alpha <= 1 else b.relu(x) + b.clamp(x, max_value=0) * alpha
