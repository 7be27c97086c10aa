"""The CPU's table with ONNX Runtime's own fused kernels. Other runtimes lack them, so exported files leave them out."""

from ...passes.fuse import TunedTable
from ...passes.support import Support, each
from .cpu_table import CPU_TABLE

TUNED_CPU_TABLE = TunedTable(
    CPU_TABLE.layout, CPU_TABLE | each("_attention _gelu_tanh _rms_norm _rotary", Support(("float32",)))
)
