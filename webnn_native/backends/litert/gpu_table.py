"""What LiteRT's GPU accelerator computes exactly.

POW is left out because it is NaN for a negative base. So is padding with a constant: the accelerator merges it into a
pool or convolution that follows, and loses the constant. SPLIT does not compile if its parts are joined again, so
slices do its work.
"""

import math
from collections.abc import Callable

from ...formats.tflite.table import CPU_TABLE
from ...ir.graph import Node, Value
from ...passes.legalize import accuracy
from ...passes.optimize.deferred import fold_when_read
from ...passes.rewriter import Rewrite
from ...passes.support import Support, Table, having
from ...passes.target import Target
from . import gpu_guards
from .gpu_copies import with_copies

# What WebGPU promises for one buffer. With a larger one than the device takes, a run gives zeros and no error.
_MAX_BYTES = 128 << 20


def _fits(value: Value) -> bool:
    channels = gpu_guards.channel_count(value)
    return math.prod(value.sizes) // channels * -(-channels // 4) * 16 <= _MAX_BYTES


def _on_gpu(
    ops: str, when: Callable[[Node], bool] = lambda node: True, guard: Rewrite | None = None
) -> dict[str, Support]:
    def narrowed(cpu: Support) -> Support:
        def covers(node: Node) -> bool:
            fed = any(value.weight is None for value in node.inputs)
            fits = all(map(_fits, (*node.inputs, *node.outputs)))
            return fed and fits and (cpu.when is None or cpu.when(node)) and when(node)

        return Support(("float32",), min_rank=cpu.min_rank, max_rank=4, when=covers, guard=guard)

    return {op: narrowed(CPU_TABLE[op]) for op in ops.split()}


def _constant_weights(node: Node) -> bool:
    return all(value.weight is not None for value in node.inputs[1:])


def _convolves_exactly(node: Node) -> bool:
    """A depthwise filter of one tap is wrong if it makes several channels from each."""
    (made, *taps), groups = node.inputs[1].sizes, node.options["groups"]
    return _constant_weights(node) and not (1 < groups < made and taps == [1, 1, 1])


GPU_TABLE: Table = {
    **_on_gpu("abs ceil floor gelu hard_swish neg relu sigmoid tanh"),
    **_on_gpu("cos sin", guard=accuracy.reduced_angle),
    **_on_gpu("div exp log sqrt", guard=gpu_guards.with_clean_spare_channels),
    **_on_gpu("add sub mul max min", guard=gpu_guards.broadcast_at_rank_4),
    **_on_gpu("average_pool2d resample2d"),
    **_on_gpu("max_pool2d", guard=accuracy.below_ten_thousand),
    **_on_gpu("identity reshape slice tile transpose"),
    **_on_gpu("reduce_max reduce_mean reduce_min reduce_product reduce_sum"),
    **_on_gpu("conv_transpose2d gemm", _constant_weights),
    **_on_gpu("conv2d", _convolves_exactly),
    **_on_gpu("concat", guard=gpu_guards.unlike_padding),
    **_on_gpu("expand", guard=gpu_guards.expand_by_tiling),
    **_on_gpu("leaky_relu", guard=gpu_guards.any_slope),
    **_on_gpu("matmul", guard=gpu_guards.matmul_of_equal_batches),
    **_on_gpu("pad", having(mode="reflection"), gpu_guards.pad_at_rank_4),
    **_on_gpu("softmax", guard=gpu_guards.softmax_of_a_row),
}
GPU_TARGET = Target(
    GPU_TABLE, "nhwc", defers_weights=True, needs_constants=True, late_passes=(with_copies, fold_when_read)
)
