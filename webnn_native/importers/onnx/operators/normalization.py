"""Normalisations, with the fused ones of ONNX Runtime's transformer optimiser."""

from ....ir import dims
from ....ops import Builder, MLOperand
from ....passes.legalize.decompositions.elementwise import scalar
from ..node import Invalid, OnnxNode, lowers
from .elementwise import converted

# WebNN casts epsilon to the input's type, and float16 has too few bits for one below this.
_LEAST_HALF_EPSILON = 1e-6


@lowers("BatchNormalization")
def _batch_normalization(n: OnnxNode) -> MLOperand:
    n.refuse(spatial=1)
    x, scale, bias, mean, variance = (converted(n.b, operand, n[0].data_type) for operand in n.operands())
    # Before opset 14, having more outputs is what asks for the batch's own statistics.
    if n.attribute("training_mode", n.opset < 14 and len(n.outputs) > 1):
        wide, axes = converted(n.b, x, "float32"), [0, *range(2, len(x.shape))]
        centre = n.b.reduce_mean(wide, axes=axes, keep_dimensions=True)
        spread = n.b.reduce_mean((wide - centre) * (wide - centre), axes=axes)
        mean, variance = (converted(n.b, y, x.data_type) for y in (n.b.reshape(centre, spread.shape), spread))
    return n.b.batch_normalization(x, mean, variance, scale=scale, bias=bias, epsilon=n.attribute("epsilon", 1e-5))


@lowers("InstanceNormalization")
def _instance_normalization(n: OnnxNode) -> MLOperand:
    x = n[0]
    image = x if len(x.shape) == 4 else n.b.reshape(x, [*x.shape[:2], 1, dims.product(x.shape[2:])])
    y = n.b.instance_normalization(image, scale=n[1], bias=n[2], epsilon=n.attribute("epsilon", 1e-5))
    return y if image is x else n.b.reshape(y, x.shape)


def layer_norm(
    b: Builder, x: MLOperand, axis: int, scale: MLOperand, bias: MLOperand | None, epsilon: float
) -> MLOperand:
    if x.data_type == "float16" and epsilon < _LEAST_HALF_EPSILON:
        wide_bias = bias and b.cast(bias, "float32")
        return b.cast(
            layer_norm(b, b.cast(x, "float32"), axis, b.cast(scale, "float32"), wide_bias, epsilon), "float16"
        )
    axes = range(axis, len(x.shape))
    if all(parameter is None or parameter.shape == x.shape[axis:] for parameter in (scale, bias)):
        return b.layer_normalization(x, scale=scale, bias=bias, axes=axes, epsilon=epsilon)
    scaled = b.layer_normalization(x, axes=axes, epsilon=epsilon) * scale
    return scaled if bias is None else scaled + bias


def rms_norm(b: Builder, x: MLOperand, axis: int, scale: MLOperand, epsilon: float) -> MLOperand:
    wide = converted(b, x, "float32")
    mean_square = b.reduce_mean(b.pow(wide, scalar(b, 2, wide)), axes=range(axis, len(x.shape)), keep_dimensions=True)
    return converted(b, wide / b.sqrt(mean_square + epsilon), scale.data_type) * scale


@lowers("LayerNormalization")
def _layer_normalization(n: OnnxNode) -> list[MLOperand]:
    b, x, axis, epsilon = n.b, n[0], n.axis(-1), n.attribute("epsilon", 1e-5)
    y = layer_norm(b, x, axis, n[1], n.optional(2), epsilon)
    if not (n.wants(1) or n.wants(2)):
        return [y]
    wide, axes = converted(b, x, "float32"), range(axis, len(x.shape))
    mean = b.reduce_mean(wide, axes=axes, keep_dimensions=True)
    centered = wide - mean
    return [y, mean, 1 / b.sqrt(b.reduce_mean(centered * centered, axes=axes, keep_dimensions=True) + epsilon)]


@lowers("RMSNormalization", "SimplifiedLayerNormalization")
def _rms_normalization(n: OnnxNode) -> MLOperand:
    return rms_norm(n.b, n[0], n.axis(-1), n[1], n.attribute("epsilon", 1e-5))


@lowers("LpNormalization")
def _lp_normalization(n: OnnxNode) -> MLOperand:
    b, x = n.b, n[0]
    if (p := n.attribute("p", 2)) not in (1, 2):
        raise Invalid(f"p must be 1 or 2; got {p}")
    norm = (b.reduce_l1 if p == 1 else b.reduce_l2)(x, axes=[n.axis(-1)], keep_dimensions=True)
    return x / b.where(b.equal(norm, scalar(b, 0, x)), scalar(b, 1, x), norm)


@lowers("com.microsoft.SkipLayerNormalization", "com.microsoft.SkipSimplifiedLayerNormalization")
def _skip_layer_normalization(n: OnnxNode) -> list[MLOperand | None]:
    simplified, epsilon = "Simplified" in n.op, n.attribute("epsilon", 1e-12)
    total = n[0] + n[1]
    if (bias := n.optional(3 if simplified else 4)) is not None:
        total += bias
    last = len(total.shape) - 1
    y = (
        rms_norm(n.b, total, last, n[2], epsilon)
        if simplified
        else layer_norm(n.b, total, last, n[2], n.optional(3), epsilon)
    )
    return [y, None, None, total]


@lowers("com.microsoft.EmbedLayerNormalization")
def _embed_layer_normalization(n: OnnxNode) -> list[MLOperand]:
    b, (batch, length) = n.b, n.shape()
    positions = b.gather(n[3], n[8]) if n.has(8) else b.slice(n[3], [0, 0], [length, n.shape(3)[1]])
    total = b.gather(n[2], n[0]) + positions
    if n.has(1):
        total += b.gather(n[4], n[1])
    lengths = b.reduce_sum(n[7], axes=[1]) if n.has(7) else b.expand(b.constant(0), [batch])
    return [layer_norm(b, total, 2, n[5], n[6], n.attribute("epsilon", 1e-12)), lengths, total]
