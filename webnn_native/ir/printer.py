"""A graph as text, for people to debug with."""

from typing import Any

import numpy as np

from ..text import printable
from .graph import Graph, Value

_MOST_ELEMENTS_SHOWN = 8


def graph_text(graph: Graph) -> str:
    """A line for each node, as in `%2: float32[1, 4] = relu(input=%1)  # relu [label]`."""
    names: dict[Value, str] = {}
    lines: list[str] = []

    def defined(value: Value) -> str:
        names[value] = f"%{len(names)}"
        return f"{names[value]}: {value.data_type}[{', '.join(map(str, value.shape))}]"

    def used(value: Value) -> str:
        if value not in names:
            lines.append(f"{defined(value)} = {_content(value)}")
        return names[value]

    for name, value in graph.inputs.items():
        lines.append(f"{defined(value)} = input {name!r}")
    for node in graph.nodes:
        operands = [f"{role}={used(value)}" for role, value in zip(node.roles, node.inputs)]
        options = [f"{name}={_option(option)}" for name, option in node.options.items()]
        results = ", ".join(map(defined, node.outputs))
        lines.append(f"{results} = {node.op}({', '.join([*operands, *options])})  # {node.origin}")
    for name, value in graph.outputs.items():
        lines.append(f"output {name!r} = {used(value)}")
    return "".join(f"{printable(line)}\n" for line in lines)


def _content(value: Value) -> str:
    if value.weight is None:
        return "undefined"
    is_small = np.prod(value.sizes) <= _MOST_ELEMENTS_SHOWN
    return f"constant {value.weight.array().tolist()}" if is_small else "constant"


def _option(option: Any) -> str:
    with np.printoptions(threshold=_MOST_ELEMENTS_SHOWN):
        return " ".join(repr(option).split())
