"""All that the passes know about the runtime or the file format that they work for."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from ..ir.graph import Graph, Origin
from .support import Table

# Patterns whose fused operator is one of WebNN's own, or as good as one. They do no harm anywhere.
BASIC_FUSIONS = frozenset({"gelu", "layer_normalization", "swish"})
# Only for runtimes on which they were measured. Core ML and DirectML fuse best what is left as it was written.
TRANSFORMER_FUSIONS = BASIC_FUSIONS | {"attention", "gelu_tanh", "rms_norm", "rotary"}


@dataclass(frozen=True, eq=False)
class Target:
    kernels: Table
    layout: str = "nchw"  # The one that the kernels take images in.
    fusions: frozenset[str] = BASIC_FUSIONS
    cancels_movement: bool = False  # Whether runs of reshapes and transposes are collapsed, before and after fusion.
    # Whether a rearranged weight that is too large to fold counts as a constant, to be computed as it is written out:
    defers_weights: bool = False  # when integer kernels are chosen,
    needs_constants: bool = False  # and while the graph is legalised.
    # A lower precision goes to the kernels `_matmul_dynamic`, `_conv2d_dynamic` and `_round_bfloat16`, where they are
    # listed. With this, any other matmul gets integer weights all the same, and a `dequantize_linear` before it.
    compresses_weights: bool = False
    packs_weights: bool = False  # Whether a lower precision goes to `_matmul_packed`, whose activations stay floats.
    # The operators that `precision="float16"` moves to float16, where the runtime does not do that by itself.
    halved: frozenset[str] = frozenset()
    # Whether this machine's fast kernel for `_matmul_dynamic` needs int8 weights within `integers.PAIR_LIMIT`.
    limits_pairs: Callable[[], bool] = lambda: False
    # Whether that kernel rounds this graph's activations in blocks, where an outlier does little harm.
    rounds_in_blocks: Callable[[Graph], bool] = lambda _: False
    # For a runtime that rounds larger integers. See `legalize/integer_limits.py`.
    largest_exact_integer: int | None = None
    # These run last, on each piece by itself, since partitioning makes new inputs and outputs.
    late_passes: tuple[Callable[[Graph], Graph], ...] = ()


class Fusion(NamedTuple):
    op: str  # The fused operator, with no underscore. A target that lacks it gets other nodes in its place.
    name: str  # What placement calls it.
    last: Origin  # The operator whose result it gives.
