"""Saves one operator as a script and its inputs."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ...files import protect_inputs, protect_side_file, staged
from ...ir.data_types import Array
from ...ir.graph import Node

_SCRIPT = '''"""One operator that `webnn-native parity` found at fault. It exits with 1 while the fault stays."""

from math import inf, nan  # noqa: F401
from pathlib import Path

import numpy as np

import webnn_native as webnn

data = np.load(Path(__file__).with_suffix(".npz"))
builder = webnn.MLGraphBuilder(webnn.create_context(backend="reference"))
{operands}
result = builder.{op}({arguments})
results = result if isinstance(result, list) else [result]
graph = builder.build({{f"y{{index}}": operand for index, operand in enumerate(results)}})
report = webnn.parity(graph, {{name: data[name] for name in graph.inputs}}, **{options!a})
print(report)
raise SystemExit(not report.ok)
'''


class _Variable(str):
    def __repr__(self) -> str:
        return str(self)


def check_destination(path: Path, read: Collection[Path]) -> None:
    if path.suffix != ".py":
        raise TypeError(f"a reproduction is a script, so its path must end in .py; got {path.name!r}")
    data = path.with_suffix(".npz")
    protect_inputs([path, data], read)
    protect_side_file(data, path, lambda: b'np.load(Path(__file__).with_suffix(".npz"))' in path.read_bytes())


def write_reproduction(path: Path, node: Node, inputs: Sequence[Array], options: Mapping[str, Any]) -> None:
    """`options` are those of `parity`. Whatever a user named goes into the script as a string literal."""
    arrays = dict(zip(node.inputs, inputs))
    names = {value: _Variable(f"x{index}") for index, value in enumerate(arrays)}
    operands = [
        f'{name} = builder.input("{name}", {list(value.shape)}, "{value.data_type}")'
        if value.weight is None
        else f'{name} = builder.constant(data["{name}"], "{value.data_type}")'
        for value, name in names.items()
    ]
    arguments = node.arguments(names.__getitem__) | {"label": node.origin.label}
    script = _SCRIPT.format(
        operands="\n".join(operands),
        op=node.op,
        arguments=", ".join(f"{name}={argument!a}" for name, argument in arguments.items()),
        options=dict(options),
    )
    saved: dict[str, Any] = {str(names[value]): array for value, array in arrays.items()}
    with staged(path) as target:
        target.write_text(script, encoding="ascii")
        np.savez_compressed(target.with_suffix(".npz"), **saved)
