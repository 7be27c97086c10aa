"""Evens out the channels between convolutions, which all have to share one scale.

A relu, a pool and an addition let a positive factor through. So a channel may be made larger by the operators that
write it, and smaller again by those that read it, and the model stays the same.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ..ir.data_types import Array
from ..ir.graph import Node, Value
from ..passes.optimize.precision.weighted import Kind
from .operators import Operator, Structure

_HOMOGENEOUS = frozenset({"average_pool2d", "identity", "leaky_relu", "max_pool2d", "relu", "resample2d"})
_STRENGTH = 0.75
# A channel that the examples leave quiet may not be so in others, so it counts as this share of a usual one at least.
_QUIETEST = 0.25


class Stream(NamedTuple):
    """Values that have the same channels, such as those along the shortcuts of a residual network."""

    values: Sequence[Value]
    writers: Sequence[Operator]
    readers: Sequence[Operator]
    axis: int


def find_streams(structure: Structure) -> Iterator[Stream]:
    layers = [
        o for o in structure.operators if o.kind in (Kind.CONVOLUTION, Kind.MATMUL) and o.node.data_type == "float32"
    ]
    reading = {operator.node: operator for operator in layers}
    writing = {o.nodes[-1].outputs[0]: o for o in layers if o.kind is Kind.CONVOLUTION}
    seen: set[Value] = set()
    for first, writer in writing.items():
        if first in seen:
            continue
        axis, values, is_closed = writer.channel_axis, [first], True
        readers: dict[Operator, None] = {}
        seen.add(first)
        for value in values:  # The list grows.
            maker = [] if value in writing else [structure.makers.get(value)]
            for node in (*maker, *structure.readers[value]):
                if node in reading and node not in maker and _reads_channels(reading[node], value, axis):
                    readers[reading[node]] = None
                elif node is not None and _lets_factors_through(node, axis):
                    linked = [other for other in dict.fromkeys((*node.inputs, *node.outputs)) if other not in seen]
                    seen.update(linked)
                    values += linked
                else:
                    is_closed = False
        writers = [writing[value] for value in values if value in writing]
        if is_closed and all(operator.channel_axis == axis for operator in writers):
            yield Stream(values, writers, list(readers), axis)


def _reads_channels(operator: Operator, value: Value, axis: int) -> bool:
    return operator.operands[0] is value and (operator.channel_axis == axis or value.rank == 2)


def _lets_factors_through(node: Node, axis: int) -> bool:
    if not node.inputs or any(value.weight or value.rank < 2 for value in (*node.inputs, *node.outputs)):
        return False
    x, y = node.inputs[0], node.outputs[0]
    if node.op == "add":
        return all(value.rank == y.rank and value.shape[axis] == y.shape[axis] for value in node.inputs)
    if node.op == "reshape":
        return x.shape[:2] == y.shape[:2] if axis == 1 else x.shape[-1] == y.shape[-1]
    if node.op == "reduce_mean":
        return 0 not in node.options["axes"] and axis % x.rank not in node.options["axes"]
    is_over_images = node.options.get("layout", "") in ("", "nchw" if axis == 1 else "nhwc")
    return node.op in _HOMOGENEOUS and is_over_images and axis % x.rank not in node.options.get("axes", ())


def equalized(
    operators: Sequence[Operator], streams: Sequence[Stream], reaches: Mapping[Value, Array]
) -> list[Operator]:
    """`reaches` has the largest magnitude in each channel, for those of the streams' values that were watched."""
    of_result: dict[Operator, Array] = {}
    of_input: dict[Operator, Array] = {}
    for stream in streams:
        found = [reach / reach.max() for value in stream.values if (reach := reaches.get(value, np.zeros(1))).any()]
        if found and np.isfinite(sizes := np.sqrt(np.mean(np.square(found), 0))).all():
            usual = max(float(np.median(sizes)), float(sizes.mean()) / 4)
            factors = np.maximum(sizes / usual, _QUIETEST) ** -_STRENGTH
            of_result |= dict.fromkeys(stream.writers, factors)
            of_input |= dict.fromkeys(stream.readers, factors)

    def scaled(operator: Operator) -> Operator:
        (count, depth), groups = operator.rows.shape[:2], operator.groups
        own, given = of_result.get(operator, np.ones(count)), of_input.get(operator, np.ones(depth * groups))
        operator = operator.scaled(own[:, None], None if operator.bias is None else (operator.bias * own).astype("f"))
        by_group = 1 / given.reshape(groups, depth)
        return operator.scaled(by_group if groups == 1 else by_group.repeat(count // groups, 0), operator.bias)

    return [scaled(o) if o in of_result or o in of_input else o for o in operators]
