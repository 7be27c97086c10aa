"""What LiteRT's GPU accelerator computes exactly."""

from collections.abc import Callable
from dataclasses import replace

from ...ir.graph import Node
from ...passes.support import Support, Table
from .tables import CPU_TABLE

_FLOAT = ("float32",)


def _on_gpu(ops: str, when: Callable[[Node], bool] = lambda node: True) -> dict[str, Support]:
    def narrowed(cpu: Support) -> Support:
        return replace(
            cpu, types=_FLOAT, max_rank=4, when=lambda node: (cpu.when is None or cpu.when(node)) and when(node)
        )

    return {op: narrowed(CPU_TABLE[op]) for op in ops.split()}


def _constant_weights(node: Node) -> bool:
    return all(value.weight is not None for value in node.inputs[1:])


GPU_TABLE = Table(
    "nhwc",
    {
        **_on_gpu("abs ceil cos exp floor gelu hard_swish leaky_relu log neg relu sigmoid sin sqrt tanh"),
        **_on_gpu("add sub mul div max min pow"),
        **_on_gpu("average_pool2d max_pool2d resample2d softmax matmul"),
        **_on_gpu("concat expand identity pad reshape slice split tile transpose"),
        **_on_gpu("reduce_max reduce_mean reduce_min reduce_product reduce_sum"),
        **_on_gpu("conv2d conv_transpose2d gemm", _constant_weights),
    },
)
