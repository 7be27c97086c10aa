"""The CUDA provider's table: ONNX's operators and ONNX Runtime's fused ones, each kind once it has passed a trial."""

from collections.abc import Callable
from dataclasses import replace

from ...formats.onnx import transformer
from ...ir import dims
from ...ir.graph import Graph, Node
from ...passes.optimize.precision import mixed
from ...passes.support import Support, each
from ...passes.target import TRANSFORMER_FUSIONS, Target
from .probed_table import probed_target


def _attends(node: Node) -> bool:
    """The kernel refuses some forms only when it runs, so it gets the plainest. A causal one gets a mask first."""
    width = dims.number(node.inputs[0].shape[2]) // node.options["heads"]
    is_plain = node.inputs[1].rank == 3 and not node.options["causal"] and width % 8 == 0
    return is_plain and transformer.is_multi_head_attention(node)


_FUSED = {
    **each("_gelu_tanh _rms_norm _rotary", Support(("float32",))),
    "_attention": Support(("float32",), when=_attends),
    "_matmul_packed": Support(("float32",), when=lambda node: node.options["bits"] in (4, 8)),
}


def cuda_target(compile: Callable[[Graph], object]) -> Target:
    return replace(
        probed_target(compile, _FUSED),
        fusions=TRANSFORMER_FUSIONS,
        cancels_movement=True,
        packs_weights=True,
        halved=mixed.LEADING | mixed.NORMS | mixed.FOLLOWING,
    )
