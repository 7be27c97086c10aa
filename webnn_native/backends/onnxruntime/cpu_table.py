"""The CPU's table with ONNX Runtime's own fused kernels. Other runtimes lack them, so exported files leave them out."""

from dataclasses import replace

from ...formats.onnx.conditions import normalizes_last_axes
from ...formats.onnx.table import CPU_TABLE
from ...ir import dims
from ...ir.graph import Node
from ...passes.optimize.fuse import TunedTable
from ...passes.support import Support, each

TUNED_CPU_TABLE = TunedTable(
    CPU_TABLE.layout, CPU_TABLE | each("_attention _gelu_tanh _rms_norm _rotary", Support(("float32",)))
)


def table_for_old_releases() -> TunedTable:
    """Without the kernels that are wrong or missing in 1.23."""
    table = TunedTable(TUNED_CPU_TABLE.layout, TUNED_CPU_TABLE)
    # The first four compare the low half of an int64 as if it had a sign. The last has no int32.
    faults = {"clamp": "int64", "max": "int64", "min": "int64", "sign": "int64", "triangular": "int32"}
    for op, faulty in faults.items():
        table[op] = replace(table[op], types=tuple(name for name in table[op].types if name != faulty))
    table["_matmul_packed"] = replace(table["_matmul_packed"], when=lambda node: node.options["bits"] > 2)
    table["layer_normalization"] = replace(table["layer_normalization"], when=_normalizes_several)
    table["_rms_norm"] = replace(table["_rms_norm"], when=lambda node: dims.number(node.inputs[0].shape[-1]) > 1)
    return table


def _normalizes_several(node: Node) -> bool:
    shape = node.inputs[0].shape
    return normalizes_last_axes(node) and dims.number(dims.product([shape[a] for a in node.options["axes"]])) > 1
