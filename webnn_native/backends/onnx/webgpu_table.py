"""What ONNX Runtime's WebGPU plug-in computes exactly: the CPU's conditions, at the types that it has kernels for."""

from dataclasses import replace

from ...passes import guards
from ...passes.support import Support, Table, each
from .cpu_table import CPU_TABLE

_FLOAT = ("float32",)
_WORDS = ("float32", "int32")


def _as_on_cpu(ops: str, types: tuple[str, ...]) -> dict[str, Support]:
    return {op: replace(CPU_TABLE[op], types=types) for op in ops.split()}


WEBGPU_TABLE = Table(
    "nchw",
    {
        **_as_on_cpu(
            "abs ceil cos elu erf exp floor gelu hard_sigmoid leaky_relu log neg pow reciprocal relu sin sqrt tan tanh _swish",
            _FLOAT,
        ),
        **_as_on_cpu(
            "average_pool2d max_pool2d conv2d conv_transpose2d gemm matmul softmax resample2d clamp pad", _FLOAT
        ),
        **_as_on_cpu("instance_normalization layer_normalization cumulative_sum max min", _FLOAT),
        **_as_on_cpu(
            "reduce_l1 reduce_l2 reduce_log_sum reduce_max reduce_mean reduce_min reduce_product reduce_sum reduce_sum_square",
            _FLOAT,
        ),
        **_as_on_cpu("add sub mul div equal greater greater_or_equal lesser lesser_or_equal where", _WORDS),
        **_as_on_cpu("concat expand identity reshape reverse slice split tile transpose", _WORDS),
        **each(
            "gather gather_elements scatter_elements",
            Support(
                _WORDS,
                when=lambda node: node.input("indices").data_type == "int32",
                guard=guards.clamped_indices(("int32",)),
            ),
        ),
        "cast": Support(_WORDS, when=lambda node: node.outputs[0].data_type in _WORDS),
    },
)
