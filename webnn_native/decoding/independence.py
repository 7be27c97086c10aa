"""Shows that a model's tokens meet only in attention.

That is what lets a text go in chunks, a step be padded, and the tokens of several sequences share one step.
"""

from collections.abc import Container, Iterable
from typing import NamedTuple

from ..ir import dims
from ..ir.dims import Shape
from ..ir.graph import Node, Origin, Value
from ..passes.legalize.ranks import ELEMENTWISE
from .parts import NoFixedCache
from .roles import NEW, PAST

# These act only along the axes that their options name, or along ones whose sizes are those of their weights.
_ALONG_OTHER_AXES = ELEMENTWISE | frozenset(
    [
        "_matmul_dynamic",
        "_matmul_packed",
        "_rms_norm",
        "_round_bfloat16",
        "_top_k",
        "arg_max",
        "arg_min",
        "cast",
        "concat",
        "cumulative_sum",
        "dequantize_linear",
        "expand",
        "gather_elements",
        "identity",
        "layer_normalization",
        "quantize_linear",
        "reduce_l1",
        "reduce_l2",
        "reduce_log_sum",
        "reduce_log_sum_exp",
        "reduce_max",
        "reduce_mean",
        "reduce_min",
        "reduce_product",
        "reduce_sum",
        "reduce_sum_square",
        "reverse",
        "scatter_elements",
        "softmax",
        "split",
        "transpose",
        "where",
    ]
)


class Independence(NamedTuple):
    of_sequences: bool  # Not if the model quantises a step's tokens together, or gives logits for the last alone.
    scores_each_token: bool


def check_independence(nodes: Iterable[Node], layers: Container[Origin]) -> Independence:
    """`nodes` are those that a step runs. Raises `NoFixedCache` at one that may mix tokens."""
    of_last: set[Value] = set()
    rounds_together = False
    for node in nodes:
        if node.op in ("_attention", "_cached_attention") and node.origin in layers:
            stays = of_last.isdisjoint(node.inputs)
        elif any(str(PAST) in _names(value.shape) for value in node.outputs):
            continue  # The cache, which only attention may read.
        elif not any(_has_tokens(value) for value in (*node.inputs, *node.outputs)):
            of_last.update(() if of_last.isdisjoint(node.inputs) else node.outputs)
            continue
        elif _takes_last_token(node):
            of_last.update(node.outputs)
            continue
        else:
            rounds_together |= node.op == "_dynamic_quantize"
            stays = of_last.isdisjoint(node.inputs) and (node.op == "_dynamic_quantize" or _keeps_tokens_apart(node))
        if not stays:
            raise NoFixedCache(f"{node.origin} may mix the tokens of a step")
    return Independence(not (rounds_together or of_last), not of_last)


def _names(shape: Shape) -> set[str]:
    return {name for size in shape for name in dims.names_in(size)}


def _has_tokens(value: Value) -> bool:
    return str(NEW) in _names(value.shape)


def _token_axis(value: Value) -> int | None:
    """The one axis that the tokens lie along, each with a fixed number of places in a row."""
    axes = [axis for axis, size in enumerate(value.shape) if str(NEW) in dims.names_in(size)]
    is_plain = len(axes) == 1 and isinstance(share := value.shape[axes[0]] // NEW, int) and share > 0
    return axes[0] if is_plain else None


def _keeps_tokens_apart(node: Node) -> bool:
    varying = {role: value for role, value in zip(node.roles, node.inputs) if _has_tokens(value)}
    found = {value: _token_axis(value) for value in (*filter(_has_tokens, node.inputs), *node.outputs)}
    axes = {value: axis for value, axis in found.items() if axis is not None}
    if len(axes) < len(found):
        return False
    first, result = node.inputs[0], node.outputs[0]
    axis = axes.get(first)
    if node.op == "reshape":
        return axis is not None and dims.product(first.shape[:axis]) == dims.product(result.shape[: axes[result]])
    if len({value.shape[axis] for value, axis in axes.items()}) > 1:
        return False
    if node.op in ("_matmul_integer", "gemm", "matmul"):
        flips = node.options.get("a_transpose", False), node.options.get("b_transpose", False)
        summed = zip(node.inputs, (first.rank - 1 - flips[0], node.inputs[1].rank - 2 + flips[1]))
        return all(axes.get(value) != summed_axis for value, summed_axis in summed)
    if node.op == "gather":
        return axis is None or (axis != node.options["axis"] and "indices" not in varying)
    if node.op == "slice":
        return axis is not None and node.options["starts"][axis] == 0
    if node.op in ("pad", "tile"):
        return axis is not None  # It has kept its size.
    if node.op == "_attention":
        return varying.keys() <= {"query", "mask"} and not node.options["causal"]
    if node.op == "_rotary":
        return axis == 2
    named = node.options.get("axes", [node.options["axis"]] if "axis" in node.options else [])
    return node.op in _ALONG_OTHER_AXES and not any(axes[value] in named for value in node.inputs if value in axes)


def _takes_last_token(node: Node) -> bool:
    if node.op not in ("gather", "slice") or any(map(_has_tokens, node.outputs)):
        return False
    source = node.inputs[0]
    if (axis := _token_axis(source)) is None or source.shape[axis] != NEW:
        return False
    if node.op == "slice":
        return node.options["starts"][axis] == NEW - 1
    indices = node.inputs[1].weight
    return node.options["axis"] == axis and indices is not None and bool((indices.array() == -1).all())
