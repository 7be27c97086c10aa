"""A digest of what a graph computes, the same in every process."""

from typing import Any

import numpy as np
import xxhash

from .graph import Graph, Value
from .weights import content_key


def fingerprint(graph: Graph) -> str:
    """It covers the names of inputs and outputs, every node, and the content of every weight, but not labels."""
    digest = xxhash.xxh3_128()
    numbers: dict[Value, int] = {}

    def number(value: Value) -> int:
        if value not in numbers:
            numbers[value] = len(numbers)
            content = value.weight and content_key(value.weight)
            digest.update(repr((value.shape, value.data_type, content)).encode())
        return numbers[value]

    digest.update(repr([(name, number(value)) for name, value in graph.inputs.items()]).encode())
    for node in graph.nodes:
        values = [number(value) for value in (*node.inputs, *node.outputs)]
        digest.update(
            repr((node.op, node.origin.precision, node.roles, values, _in_full(tuple(node.options.items())))).encode()
        )
    digest.update(repr([(name, number(value)) for name, value in graph.outputs.items()]).encode())
    return digest.hexdigest()


def _in_full(option: Any) -> Any:
    """An array's own text is rounded and abridged."""
    if isinstance(option, tuple | list):
        return [_in_full(item) for item in option]
    return option.tolist() if isinstance(option, np.ndarray) else option
