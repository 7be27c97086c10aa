"""Where OpenVINO must not fuse an operator with a constant into the kernel before it, as a post-op."""

from collections.abc import Callable

from ...ir import dims
from ...ir.dims import Shape
from ...ir.graph import Graph, Node, Value
from ...passes.legalize.ranks import ELEMENTWISE

_FUSIBLE = ELEMENTWISE | {"batch_normalization", "dequantize_linear", "quantize_linear", "_round_bfloat16"}

# Of the shape of a constant, as it broadcasts.
_Test = Callable[[Shape], bool]


def misfused_results(graph: Graph, varying: set[Value]) -> set[Value]:
    """The values that must not be fused with their readers."""
    behind_kernels: dict[Value, set[_Test]] = {}
    misfused: set[Value] = set()
    for node in graph.nodes:
        if test := _constants_misread_by(node, varying):
            behind_kernels[node.outputs[0]] = {test}
        elif node.op in _FUSIBLE and (read := [value for value in node.inputs if value in behind_kernels]):
            tests = {test for value in read for test in behind_kernels[value]}
            if any(test(shape) for test in tests for shape in _constant_shapes(node, varying)):
                misfused.update(value for value in read if value.data_type == "float32")
            else:
                behind_kernels[node.outputs[0]] = tests
    return misfused


def _constant_shapes(node: Node, varying: set[Value]) -> list[Shape]:
    if node.op == "batch_normalization":
        return [node.input("mean").shape + (1,) * (node.rank - 2)]
    return [value.shape for value in node.inputs if value not in varying]


def _constants_misread_by(node: Node, varying: set[Value]) -> _Test | None:
    if node.op.startswith("reduce_"):  # It may take another axis for the channels.
        return _is_not_scalar
    if node.op not in ("matmul", "_matmul_dynamic", "_matmul_packed"):
        return None
    if node.rank > 3 and node.inputs[1] not in varying:  # It takes one along axis 1, and lays it along the last axis.
        return _varies_by_row
    if node.rank > 4 or not isinstance(node.outputs[0].shape[-1], int):  # It fails to compile.
        return _varies_only_by_column
    return None


def _is_not_scalar(shape: Shape) -> bool:
    return dims.product(shape) != 1


def _varies_by_row(shape: Shape) -> bool:
    return _is_not_scalar(shape[:-1])


def _varies_only_by_column(shape: Shape) -> bool:
    return _is_not_scalar(shape) and not _varies_by_row(shape)
