"""Scaled dot-product attention: `softmax(query @ key.T * scale + masks) @ value`."""

import functools
import math
import operator
from dataclasses import dataclass, field

from ....ir import dims
from ....ir.data_types import FLOATS
from ....ir.graph import Node, Value
from ....ops import MLOperand
from ...legalize.decompositions.transformer import attend, heads_apart, heads_together
from .matcher import Matcher, orders, scalar

# Adding a score to a number as low as this leaves it as it is, so choosing it and adding it are the same.
_SWAMPS_ANY_SCORE = -1e30
_HIDES_A_SCORE = -1e4  # Beside a score that is not hidden, its weight is 0 either way.
_LEAST_SCALE, _GREATEST_SCALE = 1e-6, 1e4  # A kernel takes a scale of 0 to mean its default.
_MAX_STEPS = 8


@dataclass
class _Scores:
    product: Node | None = None
    scale: float = 1.0
    masks: list[MLOperand] = field(default_factory=list)


def attention(m: Matcher, node: Node) -> MLOperand | None:
    return _match(m, node, in_decoder=False)


def decoder_attention(m: Matcher, node: Node) -> MLOperand | None:
    """Also with a softmax in a wider type, or a milder number for hidden scores, since no row is hidden whole."""
    return _match(m, node, in_decoder=True) or _with_heads_in_rows(m, node)


def _with_heads_in_rows(m: Matcher, node: Node) -> MLOperand | None:
    """As `attend` writes it into saved models: the query heads that share a key head are more rows in the matmuls."""
    chain, value = [], node.inputs[0]
    for op in ("reshape", "softmax", "add", "reshape", "matmul", "reshape"):
        if (maker := m.made_only_for_this_by(value, op)) is None or maker.inputs[0].rank != 4:
            return None
        chain.append(maker)
        value = maker.inputs[0]
    _, softmax, masked, apart, scores, grouped = chain
    turned_key, values, (batch, heads, length, _) = scores.inputs[1], node.inputs[1], value.shape
    shapes = {x.shape[:-2] for x in (grouped.outputs[0], turned_key, values)}
    if len(shapes) > 1 or values.shape[0] != batch or not all(isinstance(n, int) for n in (heads, values.shape[1])):
        return None
    is_by_head = softmax.inputs[0].shape == apart.outputs[0].shape == (batch, heads, length, turned_key.shape[3])
    is_regrouped = scores.outputs[0].shape == node.inputs[0].shape and value.shape[3] == turned_key.shape[2]
    if not (is_by_head and is_regrouped) or dims.number(heads) % dims.number(values.shape[1]):
        return None
    query, scale = _unscaled(m, value)
    if softmax.options["axis"] != 3 or not _LEAST_SCALE < abs(scale) < _GREATEST_SCALE:
        return None
    result = _attention(m, query, turned_key, values, scale, m.operand(masked.inputs[1]))
    return m.b.reshape(result, node.outputs[0].shape)


def _match(m: Matcher, node: Node, in_decoder: bool) -> MLOperand | None:
    weights, value = node.inputs
    if node.data_type not in FLOATS or weights.rank not in (3, 4):
        return None
    source = _before_views(m, weights, in_decoder)
    guarded = _without_nan_guard(m, source)
    softmax = m.made_by(guarded, "softmax") if guarded else m.made_only_for_this_by(source, "softmax")
    if softmax is None or softmax.options["axis"] != source.rank - 1:
        return None
    ceiling = _HIDES_A_SCORE if in_decoder else _SWAMPS_ANY_SCORE
    scores = _scores(m, _before_views(m, softmax.inputs[0], in_decoder), weights, ceiling)
    if scores is None or scores.product is None:
        return None
    query, turned_key = scores.product.inputs
    shapes = {operand.shape[:-2] for operand in (query, turned_key, value, weights)}
    if len(shapes) > 1 or query.data_type != node.data_type or scores.product.outputs[0].shape != weights.shape:
        return None
    query, query_scale = _unscaled(m, query)
    turned_key, key_scale = _unscaled(m, turned_key)
    scale = scores.scale * query_scale * key_scale
    if not _LEAST_SCALE < abs(scale) < _GREATEST_SCALE:
        return None

    b = m.b
    mask = functools.reduce(operator.add, scores.masks) if scores.masks else None
    alive = None
    # A decoder checks for itself that each token attends to itself.
    sees_itself = in_decoder and set() < dims.names_in(weights.shape[-2]) <= dims.names_in(weights.shape[-1])
    if guarded and mask is not None and not sees_itself:
        # The guard zeroes the rows that are masked whole. The mask alone tells which, once for all layers.
        mask = b.reshape(mask, mask.shape or [1])
        highest = b.reduce_max(mask, axes=[len(mask.shape) - 1], keep_dimensions=True)
        is_alive = b.greater(highest, b.constant(-math.inf, node.data_type))
        mask, alive = b.where(is_alive, mask, b.constant(0, node.data_type)), b.cast(is_alive, node.data_type)
    result = _attention(m, query, turned_key, value, scale, mask)
    return result if alive is None else result * alive


def _attention(
    m: Matcher, query: Value, turned_key: Value, value: Value, scale: float, mask: MLOperand | None
) -> MLOperand:
    b = m.b
    key, key_source = _turned_back(m, turned_key)
    q, k, v = m.operand(query), key, m.operand(value)
    if query.rank == 3:  # The heads are already among the batch.
        q, k, v = (b.reshape(x, [x.shape[0], 1, *x.shape[1:]]) for x in (q, k, v))
        mask = mask if mask is None or len(mask.shape) < 3 else b.reshape(mask, [mask.shape[0], 1, *mask.shape[1:]])
    elif key_source is not None:
        shared_key, shared_value = _before_repeat(m, key_source), _before_repeat(m, value)
        if shared_key is not None and shared_value is not None and shared_key.shape[1] == shared_value.shape[1]:
            k, v = shared_key, shared_value
    if mask is not None:
        mask = b.reshape(mask, (1,) * (4 - len(mask.shape)) + mask.shape)
    result = _in_one_kernel(m, q, k, v, scale, mask, value) or attend(b, q, [k], [v], scale, mask)
    return b.reshape(result, [*query.shape[:-1], value.shape[-1]])


def _in_one_kernel(
    m: Matcher, q: MLOperand, k: MLOperand, v: MLOperand, scale: float, mask: MLOperand | None, written_value: Value
) -> MLOperand | None:
    if not m.has_kernel("_attention") or not all(isinstance(x.shape[axis], int) for x in (q, v) for axis in (1, 3)):
        return None
    b, heads, start = m.b, dims.number(q.shape[1]), len(m.b.nodes)
    while node := m.made_by(written_value, "reshape"):
        written_value = node.inputs[0]
    # Heads that were only just taken apart go back together, and both moves cancel. A cache or an input stays.
    if not m.made_by(written_value, "concat", "expand") and written_value in m.producers:
        k, v = heads_together(b, k), heads_together(b, v)
    result = b._attention(heads_together(b, q), k, v, heads, scale, mask)
    if m.target.kernels["_attention"].covers(b.nodes[-1]):
        return heads_apart(b, result, heads)
    b.discard_from(start)
    return None


def _before_views(m: Matcher, value: Value, casts_too: bool = False) -> Value:
    """Some models merge the batch and the heads for the matmuls, and take them apart for the mask."""
    while (node := m.made_only_for_this_by(value, "reshape", "cast")) and node.inputs[0].shape[-2:] == value.shape[-2:]:
        if node.op == "cast" and not (casts_too and node.data_type in FLOATS):
            break
        value = node.inputs[0]
    return value


def _scores(m: Matcher, value: Value, weights: Value, ceiling: float, steps: int = _MAX_STEPS) -> _Scores | None:
    """Takes the masks and then the scales off a softmax's input, down to the matmul.

    A `where` is a mask if it puts in a number that is at most `ceiling`.
    """
    value = _before_views(m, value)
    node = m.made_only_for_this_by(value, "add", "div", "matmul", "mul", "where") if steps else None
    if node is None or node.op == "matmul":
        return _Scores(node) if node else None

    def for_weights(mask: MLOperand) -> MLOperand:
        if value.shape != weights.shape and dims.product(mask.shape[:-2]) == 1:
            return m.b.reshape(mask, mask.shape[-2:])
        return mask if value.shape == weights.shape else m.b.reshape(m.b.expand(mask, value.shape), weights.shape)

    if node.op == "where":
        condition, *choices = node.inputs
        for kept, filler in (choices, choices[::-1]):
            lowest = scalar(filler, kept)
            if lowest is not None and lowest <= ceiling and (found := _scores(m, kept, weights, ceiling, steps - 1)):
                # It replaces the masks before it. Added to them, two of the lowest number would be minus infinity.
                before = functools.reduce(operator.add, found.masks) if found.masks else m.b.constant(0, kept.data_type)
                added = [before if choice is kept else m.b.constant(lowest, kept.data_type) for choice in choices]
                found.masks = [m.b.where(for_weights(m.operand(condition)), added[0], added[1])]
                return found
        return None
    for rest, other in orders(node):
        factor = scalar(other, rest)
        found = _scores(m, rest, weights, ceiling, steps - 1) if node.op == "add" or factor else None
        if found is not None and node.op == "add":
            found.masks.append(for_weights(m.operand(other)))
            return found
        if found is not None and factor and not found.masks:
            found.scale *= factor if node.op == "mul" else 1 / factor
            return found
    return None


def _without_nan_guard(m: Matcher, weights: Value) -> Value | None:
    """`p`, if the weights are `where(is_nan(p), 0, p)` as from PyTorch, or guarded as in ONNX's own Attention."""
    if (choice := m.made_only_for_this_by(weights, "where")) is None:
        return None
    condition, zero, kept = choice.inputs
    if scalar(zero, kept) != 0:
        return None
    if test := m.made_only_for_this_by(condition, "is_nan"):
        return kept if test.inputs[0] is kept and m.readers[kept] == 2 else None
    # That one tests whether the largest number in a row of the mask is minus infinity.
    test, softmax = m.made_by(condition, "equal"), m.made_only_for_this_by(kept, "softmax")
    highest = test and scalar(test.inputs[1], test.inputs[0]) == -math.inf and m.made_by(test.inputs[0], "reduce_max")
    masked = softmax and m.made_by(softmax.inputs[0], "add")
    if not (highest and masked) or kept.shape != weights.shape:
        return None
    by_row = highest.options == {"axes": (highest.inputs[0].rank - 1,), "keep_dimensions": True}
    return kept if by_row and masked.inputs[1] is highest.inputs[0] else None


def _unscaled(m: Matcher, value: Value) -> tuple[Value, float]:
    node = m.made_only_for_this_by(value, "mul", "div")
    for rest, other in orders(node):
        if node is not None and (factor := scalar(other, rest)):
            return rest, factor if node.op == "mul" else 1 / factor
    return value, 1.0


def _turned_back(m: Matcher, turned: Value) -> tuple[MLOperand, Value | None]:
    """The key with its last two axes swapped back, and the value that it was made from by just that swap, if any."""
    swap = (*range(turned.rank - 2), turned.rank - 1, turned.rank - 2)
    node = m.made_by(turned, "transpose")
    if node is not None and node.options["permutation"] == swap:
        return m.operand(node.inputs[0]), node.inputs[0]
    # PyTorch's exporter swaps them with the batch and the heads merged.
    outer = m.made_by(turned, "reshape")
    node = outer and m.made_by(outer.inputs[0], "transpose")
    inner = node and node.options["permutation"] == (0, 2, 1) and m.made_by(node.inputs[0], "reshape")
    shape = tuple(turned.shape[axis] for axis in swap)
    if inner and inner.inputs[0].shape == shape and inner.outputs[0].shape[1:] == shape[-2:]:
        return m.operand(inner.inputs[0]), inner.inputs[0]
    return m.b.transpose(m.operand(turned), permutation=swap), None


def _before_repeat(m: Matcher, value: Value) -> MLOperand | None:
    """The fewer heads that `value` repeats, each several times in a row."""
    merged = m.made_by(value, "reshape")
    spread = merged and m.made_by(merged.inputs[0], "expand")
    if spread is None or spread.inputs[0].rank != 5 or spread.outputs[0].rank != 5:
        return None
    (batch, heads, repeats, *rest), few = spread.outputs[0].shape, spread.inputs[0]
    if few.shape != (batch, heads, 1, *rest) or value.shape != (batch, heads * repeats, *rest):
        return None
    return m.b.reshape(m.operand(few), [batch, heads, *rest]) if isinstance(value.shape[1], int) else None
