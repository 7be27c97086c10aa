"""What ONNX Runtime's WebGPU plug-in computes exactly: the CPU's conditions, at the types that it has kernels for.

The shaders add up float16 products in float16, so arithmetic goes through float32 unless the precision allows that.
Instance normalisation is left out: whether it is right depends on which shaders the device has run before.
"""

from collections.abc import Callable
from dataclasses import replace

from ...formats.onnx import transformer
from ...formats.onnx.table import CPU_TABLE
from ...ir import dims
from ...ir.data_types import Types
from ...ir.graph import Node
from ...passes.legalize import accuracy, guards
from ...passes.optimize.precision import mixed
from ...passes.rewriter import Results, Rewriter
from ...passes.support import Support, each
from ...passes.target import TRANSFORMER_FUSIONS, Target
from .fed_sizes import size_kernels
from .webgpu_trials import MOST_QUERIES_WITHOUT_TILES

_FLOAT = ("float32",)
_WORDS = ("float32", "int32", "uint32")
_BUFFERS_OF_A_SHADER = 8  # What WebGPU promises.


def _as_on_cpu(ops: str, types: Types) -> dict[str, Support]:
    return {op: replace(CPU_TABLE[op], types=types) for op in ops.split()}


def _indexing(types: Types, index_type: str) -> Support:
    return Support(types, guard=guards.clamped_in_int32(index_type))


def _into_bytes(b: Rewriter, node: Node) -> Results | None:
    """Keeps two of the runtime's rewrites away from a cast to uint8.

    It would merge it with a cast from a float before it, and then saturate where an integer has to wrap. And it would
    move the transpose of a channels-last image past it, though it has no transpose of bytes.
    """
    x, result = b.operand(node.inputs[0]), node.outputs[0]
    if result.data_type != "uint8":
        return None
    if x.data_type == "int32":
        x = b.max(x, b.constant(-(2**31), "int32"))
    flat = b.reshape(x, [dims.product(result.shape)]) if result.rank == 4 else x
    return b.reshape(b.cast(flat, "uint8"), result.shape)


def _channels_not_in_threes(b: Rewriter, node: Node) -> Results | None:
    """The shader reads channels in fours if it can, else in threes, which it gets wrong past the first three."""
    channels = dims.number(node.inputs[0].shape[1])
    if node.options["groups"] != 1 or channels == 3 or channels % 3 or channels % 4 == 0:
        return None
    arguments = b.arguments(node)
    padded = {role: b.pad(arguments[role], [0] * 4, [0, -channels % 4, 0, 0]) for role in ("input", "filter")}
    return b.call(node.op, **arguments | padded)


def _transposes_exactly(node: Node) -> bool:
    """The shader is wrong for groups that each make one channel from several."""
    (channels, made, *_), groups = node.inputs[1].sizes, node.options["groups"]
    return CPU_TABLE["conv_transpose2d"].covers(node) and (groups in (1, channels) or made > 1)


def _addend_as_matrix(b: Rewriter, node: Node) -> Results | None:
    """A scalar aborts the process."""
    arguments = b.arguments(node)
    if "c" not in arguments or arguments["c"].shape:
        return None
    return b.call(node.op, **arguments | {"c": b.reshape(arguments["c"], [1, 1])})


def _infinite_at_the_pole(b: Rewriter, node: Node) -> Results | None:
    """The shader takes 0 to a negative power for 0."""
    if (weight := node.inputs[1].weight) is not None and (weight.array() >= 0).all():
        return None
    base, exponent = map(b.operand, node.inputs)
    zero = b.constant(0.0)
    return b.where(b.logical_and(b.equal(base, zero), b.lesser(exponent, zero)), 1 / base, b.pow(base, exponent))


def webgpu_target(
    has_float16: bool, attends_in_tiles: Callable[[], bool] = lambda: True, precision: str = "exact"
) -> Target:
    """The first two say what the device does right."""

    def attends(node: Node) -> bool:
        (_, length, width), heads = node.inputs[0].shape, node.options["heads"]
        if dims.number(width) % (4 * heads) or width != node.outputs[0].shape[2]:
            return False  # Its kernel for those is no faster than the parts, and cannot be captured.
        is_short = isinstance(length, int) and length <= MOST_QUERIES_WITHOUT_TILES
        return transformer.is_multi_head_attention(node) and (is_short or attends_in_tiles())

    halves = has_float16 and precision == "float16"
    layer_norm = replace(CPU_TABLE["layer_normalization"], guard=None if halves else accuracy.centered_first)
    half = ("float16",) if has_float16 else ()
    moved, cast = (*_WORDS, *half), (*_WORDS, *half, "uint8")

    def casts(node: Node) -> bool:
        target = node.outputs[0].data_type
        return target in cast or (node.data_type, target) == ("int32", "int64")

    kernels = {
        **_as_on_cpu("abs ceil elu erf exp floor gelu hard_sigmoid leaky_relu log neg prelu", _FLOAT),
        **_as_on_cpu("reciprocal relu sqrt tanh _swish", _FLOAT),
        **_as_on_cpu("average_pool2d matmul softmax resample2d", _FLOAT),
        **_as_on_cpu("batch_normalization", _FLOAT),
        **_as_on_cpu("reduce_l1 reduce_l2 reduce_log_sum reduce_mean reduce_sum_square", _FLOAT),
        **_as_on_cpu("arg_max arg_min reduce_max reduce_min reduce_product reduce_sum", _FLOAT),
        **_as_on_cpu("add sub mul div max min cumulative_sum", _WORDS),
        **_as_on_cpu("equal greater greater_or_equal lesser lesser_or_equal", _WORDS),
        **_as_on_cpu("logical_and logical_not", ("uint8",)),
        **_as_on_cpu("concat expand identity pad tile transpose triangular where", moved),
        **_as_on_cpu("reshape", cast),
        **_as_on_cpu("reverse slice", (*_FLOAT, *half)),
        **each("cos sin tan", Support(_FLOAT, guard=accuracy.reduced_angle)),
        **each("gather scatter_elements", _indexing(moved, "int32")),
        **each("gather_nd scatter_nd", _indexing(moved, "int64")),
        **_as_on_cpu("_matmul_packed _top_k", _FLOAT),
        **size_kernels("int32"),
        **each("_gelu_tanh _rms_norm _rotary", Support(_FLOAT)),
        "_attention": Support(_FLOAT, when=attends),
        "cast": Support(cast, when=casts, guard=_into_bytes),
        "clamp": Support(_WORDS, guard=accuracy.keeping_nan),
        "conv2d": replace(CPU_TABLE["conv2d"], guard=_channels_not_in_threes),
        "conv_transpose2d": Support(_FLOAT, when=_transposes_exactly),
        "gemm": Support(_FLOAT, guard=_addend_as_matrix),
        "layer_normalization": layer_norm,  # What cancels in its variance is less than float16 has lost.
        "max_pool2d": replace(CPU_TABLE["max_pool2d"], guard=accuracy.keeping_infinity),
        "pow": Support(_FLOAT, guard=_infinite_at_the_pole),
        "split": Support(moved, when=lambda node: len(node.outputs) < _BUFFERS_OF_A_SHADER),
        "gather_elements": _indexing((*_FLOAT, *half), "int32"),
        "sigmoid": Support(_FLOAT),
    }
    return Target(
        kernels,
        fusions=TRANSFORMER_FUSIONS,
        cancels_movement=True,
        packs_weights=True,
        halved=mixed.LEADING | mixed.NORMS | mixed.FOLLOWING if has_float16 else frozenset(),
    )
