"""Bounds on the values that an operator can produce, given bounds on its operands."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from ...ir import dims
from ...ir.data_types import FLOATS, INTEGER_RANGE, Number
from ...ir.graph import Node, Value
from ...ops.call import MAX_DIMENSION
from ...ops.logical import LogicalOps
from ..optimize.folding import MAX_FOLDED_BYTES

# These only choose among the elements of their data, which is every operand but `indices` and `condition`.
MOVING = frozenset(
    {"concat", "expand", "identity", "reshape", "reverse", "slice", "split", "tile", "transpose", "where"}
    | {"gather", "gather_elements", "gather_nd", "scatter_elements", "scatter_nd"}
)

# A dynamic size that becomes data is taken to be no larger, so that sums of sizes fit int32. The runner checks it.
LARGEST_SIZE = 2**27

# The largest magnitude that each of some inputs may have, by name.
Limits: TypeAlias = Mapping[str, int]


class Range(NamedTuple):
    """Both ends are included. Integers are Python's, so no bound is ever rounded."""

    lowest: Number
    highest: Number

    def within(self, other: "Range") -> bool:
        return other.lowest <= self.lowest and self.highest <= other.highest


def of_type(data_type: str) -> Range:
    """The finite values. What an infinity or a NaN becomes as an integer is unspecified, so they need no bound."""
    return Range(*INTEGER_RANGE.get(data_type, (-65504.0, 65504.0) if data_type == "float16" else (-3.5e38, 3.5e38)))


def of_input(value: Value, limit: int | None) -> Range:
    """`limit` is the largest magnitude that it may have, if it is an integer."""
    whole = of_type(value.data_type)
    if limit is None or value.data_type in FLOATS:
        return whole
    return Range(max(whole.lowest, -limit), min(whole.highest, limit))


def of_constant(value: Value) -> Range:
    assert value.weight is not None
    if value.data_type in FLOATS and value.nbytes > MAX_FOLDED_BYTES:  # Not worth reading a model's weights for.
        return of_type(value.data_type)
    array = value.weight.array()
    found = Range(array.min().item(), array.max().item()) if array.size else Range(0, 0)
    return found if found.within(of_type(value.data_type)) else of_type(value.data_type)


def follows_operands(node: Node) -> bool:
    """Whether bounds on the operands tell anything about the results."""
    return node.op in _EXACT or (node.op in _INTEGER and node.data_type not in FLOATS)


def of_results(node: Node, of_operand: Callable[[Value], Range], largest_size: int = LARGEST_SIZE) -> list[Range]:
    """A result that may leave its type would wrap, so it may then be anything of that type."""
    whole = [of_type(value.data_type) for value in node.outputs]
    if node.op in vars(LogicalOps) and node.op != "where":
        return [Range(0, 1)]
    if node.op in ("arg_max", "arg_min", "_top_k"):
        positions = Range(0, _count(node, [node.options["axis"]]) - 1)
        return [of_operand(node.inputs[0]), positions] if node.op == "_top_k" else [positions]
    if node.op == "_arange":
        return [Range(0, largest_size)]
    if node.op == "_dimensions":
        return [_union(node, *(_of_size(size, largest_size) for size in node.options["values"]))]
    if not follows_operands(node):
        return whole
    found = (_EXACT.get(node.op) or _INTEGER[node.op])(node, *map(of_operand, data_of(node)))
    return [found if found is not None and found.within(limit) else limit for limit in whole]


def roles_of(node: Node) -> list[tuple[str, Value]]:
    return list(zip(itertools.repeat("inputs") if node.op == "concat" else node.roles, node.inputs))


def data_of(node: Node) -> list[Value]:
    return [value for role, value in roles_of(node) if role not in ("indices", "condition")]


def _span(*numbers: Number) -> Range:
    return Range(min(numbers), max(numbers))


def _union(node: Node, *ranges: Range) -> Range:
    return _span(*itertools.chain(*ranges))


def _of_size(size: dims.Dim, largest: int) -> Range:
    if isinstance(size, int):
        return Range(size, size)
    return Range(0 if dims.never_negative(size) else -largest, largest)


def _count(node: Node, axes: Sequence[int]) -> int:
    size = dims.product(node.inputs[0].shape[axis] for axis in axes)
    return size if isinstance(size, int) else MAX_DIMENSION ** len(axes)


def _product(a: Range, b: Range) -> Range:
    return _span(*(left * right for left in a for right in b))


def _difference(a: Range, b: Range) -> Range:
    return Range(a.lowest - b.highest, a.highest - b.lowest)


def _magnitude(x: Range) -> Range:
    return Range(max(x.lowest, -x.highest, 0), max(-x.lowest, x.highest))


def _sum(node: Node, x: Range) -> Range:
    """Of any number of the elements, so that it bounds running totals too."""
    axes = node.options["axes"] if "axes" in node.options else [node.options["axis"]]
    return _product(x, Range(0, _count(node, axes)))


def _power(base: Range, exponent: int) -> Range | None:
    """For every exponent up to this one. A negative one gives -1, 0 or 1."""
    size = int(max(_magnitude(base).highest, 1))
    if size > 1 and exponent > 64:
        return None
    bound = size ** max(exponent, 0)
    return Range(-bound if base.lowest < 0 else 0, bound)


def _quotient(node: Node, a: Range, b: Range) -> Range:
    """The extremes come from the divisors nearest to 0. Division by 0 gives 0."""
    divisors = [max(b.lowest, 1)] * (b.highest > 0) + [min(b.highest, -1)] * (b.lowest < 0)
    return _span(0, *(abs(x) // abs(y) * (-1 if (x < 0) != (y < 0) else 1) for x in a for y in divisors))


def _matmul_range(node: Node, a: Range, b: Range, a_zero_point: Range, b_zero_point: Range) -> Range:
    terms = _product(_difference(a, a_zero_point), _difference(b, b_zero_point))
    return _product(terms, Range(0, _count(node, [-1])))


def _clamped(node: Node, x: Range) -> Range:
    return Range(*(min(max(end, node.options["min_value"]), node.options["max_value"]) for end in x))


def _cast(node: Node, x: Range) -> Range | None:
    target = node.outputs[0].data_type
    if target not in FLOATS:
        return Range(math.trunc(x.lowest), math.trunc(x.highest))
    # Whole numbers this small are floats, so rounding cannot pass them.
    exact = 2**11 if target == "float16" else 2**24
    return _rounded(node, x) if x.within(Range(-exact, exact)) else None


def _rounded(node: Node, x: Range) -> Range:
    return Range(math.floor(x.lowest), math.ceil(x.highest))


_Rule = Callable[..., Range | None]

# These hold for floats too, because they never round.
_EXACT: dict[str, _Rule] = {
    **dict.fromkeys((*MOVING, "reduce_max", "reduce_min"), _union),
    **dict.fromkeys(("ceil", "floor", "round_even"), _rounded),
    **dict.fromkeys(("max_pool2d", "triangular"), lambda node, x: _span(0, *x)),
    "_top_k": _union,
    "abs": lambda node, x: _magnitude(x),
    "cast": _cast,
    "clamp": _clamped,
    "max": lambda node, a, b: Range(*map(max, a, b)),
    "min": lambda node, a, b: Range(*map(min, a, b)),
    "neg": lambda node, x: Range(-x.highest, -x.lowest),
    "pad": lambda node, x: _span(node.options["value"], *x) if node.options["mode"] == "constant" else x,
    "relu": lambda node, x: Range(max(x.lowest, 0), max(x.highest, 0)),
    "sign": lambda node, x: Range(-1, 1),
}
_INTEGER: dict[str, _Rule] = {
    "_matmul_integer": _matmul_range,
    "add": lambda node, a, b: Range(a.lowest + b.lowest, a.highest + b.highest),
    "cumulative_sum": _sum,
    "div": _quotient,
    "mul": lambda node, a, b: _product(a, b),
    "pow": lambda node, a, b: _power(a, b.highest),
    "prelu": lambda node, x, slope: _span(*x, *_product(Range(min(x.lowest, 0), 0), slope)),
    "reduce_l1": lambda node, x: _sum(node, _magnitude(x)),
    "reduce_product": lambda node, x: _power(x, _count(node, node.options["axes"])),
    "reduce_sum": _sum,
    "reduce_sum_square": lambda node, x: _sum(node, _product(_magnitude(x), _magnitude(x))),
    "sub": lambda node, a, b: _difference(a, b),
}
