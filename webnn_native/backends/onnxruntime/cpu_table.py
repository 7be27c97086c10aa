"""The CPU's table with ONNX Runtime's own fused kernels. Other runtimes lack them, so exported files leave them out."""

from dataclasses import replace

from ...formats.onnx import transformer
from ...formats.onnx.conditions import normalizes_last_axes
from ...formats.onnx.table import CPU_TABLE
from ...ir import dims
from ...ir.data_types import BYTES, NIBBLES
from ...ir.graph import Node
from ...passes.legalize import accuracy, guards
from ...passes.rewriter import Results, Rewriter
from ...passes.support import Support
from ...passes.target import TRANSFORMER_FUSIONS, Target
from .biases import with_biases_in_matmuls
from .halved_bytes import with_bytes_halved
from .merged_matmuls import with_matmuls_merged
from .saturation import adds_neighbours, without_saturation
from .token_steps import is_token_step, with_integers_in_blocks

_SUMS_OF_FUNCTIONS = ("reduce_l1", "reduce_l2", "reduce_log_sum", "reduce_sum_square")


def _wrapped_after_the_cast_before(b: Rewriter, node: Node) -> Results | None:
    """The runtime would merge a cast from float to int64 into this one, and a float does not wrap."""
    if (node.data_type, node.options["data_type"]) != ("int64", "uint32"):
        return guards.saturated_nibbles(b, node)
    return b.cast(b.operand(node.inputs[0]) + 2**32, "uint32")


CPU_TARGET = Target(
    {
        **CPU_TABLE,
        **transformer.KERNELS,
        **{op: replace(CPU_TABLE[op], guard=accuracy.summed_in_stages) for op in ("reduce_mean", "reduce_sum")},
        **{op: replace(CPU_TABLE[op], when=accuracy.is_short_sum) for op in _SUMS_OF_FUNCTIONS},
        **{op: replace(CPU_TABLE[op], guard=accuracy.decomposed_outside_layers) for op in ("elu", "_swish")},
        "batch_normalization": replace(CPU_TABLE["batch_normalization"], guard=accuracy.mean_subtracted_first),
        "max_pool2d": replace(CPU_TABLE["max_pool2d"], guard=accuracy.keeping_infinity),
        "_matmul_dynamic": Support(("float32",), min_rank=2),
        "cast": replace(CPU_TABLE["cast"], guard=_wrapped_after_the_cast_before),
    },
    fusions=TRANSFORMER_FUSIONS,
    cancels_movement=True,
    limits_pairs=adds_neighbours,
    rounds_in_blocks=is_token_step,
    late_passes=(
        with_integers_in_blocks,
        with_matmuls_merged,
        with_bytes_halved,
        without_saturation,
        with_biases_in_matmuls,
    ),
)


def target_for_old_releases() -> Target:
    """Without the kernels that are wrong or missing in 1.23."""
    table = dict(CPU_TARGET.kernels)
    table.pop("_cached_attention", None)  # The sliding window of GroupQueryAttention was one position longer.
    # The first four compare the low half of an int64 as if it had a sign. The last has no int32.
    faults = {"clamp": "int64", "max": "int64", "min": "int64", "sign": "int64", "triangular": "int32"}
    for op, faulty in faults.items():
        table[op] = replace(table[op], types=tuple(name for name in table[op].types if name != faulty))
    table["_matmul_packed"] = replace(table["_matmul_packed"], when=lambda node: node.options["bits"] > 2)
    table["layer_normalization"] = replace(
        table["layer_normalization"], when=_normalizes_several, guard=accuracy.centered_first
    )
    table["_rms_norm"] = replace(table["_rms_norm"], when=lambda node: dims.number(node.inputs[0].shape[-1]) > 1)
    for op in ("reduce_max", "reduce_min"):
        table[op] = replace(table[op], guard=_int64_by_position)
    table["cast"] = replace(table["cast"], guard=_kept_apart_from_bool)
    return replace(CPU_TARGET, kernels=table)


def _int64_by_position(b: Rewriter, node: Node) -> Results | None:
    """These reductions compare an int64 as `max` does, but ArgMax and ArgMin are right."""
    if node.data_type != "int64":
        return None
    x, find = b.operand(node.inputs[0]), b.arg_max if node.op == "reduce_max" else b.arg_min
    for axis in node.options["axes"]:
        x = b.gather_elements(x, find(x, axis, keep_dimensions=True), axis=axis)
    return b.reshape(x, node.outputs[0].shape)


def _kept_apart_from_bool(b: Rewriter, node: Node) -> Results | None:
    """A condition is cast on to bool. The runtime would merge the two casts, and then 0.5 and 256 are true."""
    if node.options["data_type"] == "uint8" and node.data_type not in (*BYTES, *NIBBLES):
        return b.clamp(b.cast(b.operand(node.inputs[0]), "uint8"), min_value=0, max_value=255)
    return _wrapped_after_the_cast_before(b, node)


def _normalizes_several(node: Node) -> bool:
    shape = node.inputs[0].shape
    return normalizes_last_axes(node) and dims.number(dims.product([shape[a] for a in node.options["axes"]])) > 1
