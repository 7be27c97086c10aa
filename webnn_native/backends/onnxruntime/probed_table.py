"""The table of a provider that has none written for it: what the CPU's has, if a trial of the node compiles."""

from collections.abc import Callable, Hashable
from dataclasses import replace

from ...errors import NotSupportedError, OperationError
from ...formats.onnx.table import CPU_TABLE
from ...ir.graph import Graph, Node
from ...passes.support import Support, Table
from ...passes.target import Target
from ...runtime.executable import DeviceLost
from .fed_sizes import size_kernels

# The options that only follow from the sizes of the tensors. Any other may be what a provider turns a node down for.
_SIZES = frozenset({"new_shape", "output_sizes", "sizes", "splits", "starts"})


def probed_target(compile: Callable[[Graph], object], more: Table | None = None) -> Target:
    """A node stands for all those of its kind, so a model takes a few dozen trials however deep it is.

    `more` has the fused kernels to try too.
    """
    verdicts: dict[Hashable, bool] = {}

    def compiles(node: Node) -> bool:
        kind = _kind(node)
        if kind not in verdicts:
            try:
                compile(_alone(node))
            except DeviceLost:
                raise
            except (NotSupportedError, OperationError):
                verdicts[kind] = False
            else:
                verdicts[kind] = True
        return verdicts[kind]

    def tried(cpu: Support) -> Support:
        types = (*cpu.types, "float16") if "float32" in cpu.types else cpu.types
        return replace(cpu, types=types, when=lambda node: (cpu.when is None or cpu.when(node)) and compiles(node))

    return Target({op: tried(support) for op, support in {**CPU_TABLE, **(more or {})}.items()} | size_kernels("int64"))


def _kind(node: Node) -> Hashable:
    operands = tuple((value.data_type, value.rank, value.weight is None) for value in (*node.inputs, *node.outputs))
    options = repr([(name, option) for name, option in node.options.items() if name not in _SIZES])
    window = node.input("filter").shape[2:] if "filter" in node.roles else None
    return node.op, operands, options, window


def _alone(node: Node) -> Graph:
    fed = dict.fromkeys(value for value in node.inputs if value.weight is None)
    return Graph(
        {f"input{index}": value for index, value in enumerate(fed)},
        [node],
        {f"output{index}": value for index, value in enumerate(node.outputs)},
    )
