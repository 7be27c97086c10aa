"""Normalisations: `(x - mean) / sqrt(variance + epsilon) * scale + bias`, over different axes."""

from collections.abc import Sequence

from ..ir.data_types import FLOATS
from ..ir.dims import Shape
from ..ir.graph import Value
from .base import BuilderBase
from .call import Call
from .convolution import LAYOUTS, Layout
from .operand import MLOperand


class NormalizationOps(BuilderBase):
    def batch_normalization(
        self,
        input: MLOperand,
        mean: MLOperand,
        variance: MLOperand,
        *,
        scale: MLOperand | None = None,
        bias: MLOperand | None = None,
        axis: int = 1,
        epsilon: float = 1e-5,
        label: str = "",
    ) -> MLOperand:
        """Normalise with a given mean and variance. They, `scale` and `bias` have a value for each index of `axis`."""
        call = self._call("batch_normalization", label)
        x = call.operand("input", input, FLOATS, min_rank=1)
        features = (x.shape[call.axis(axis, x)],)
        call.operand("mean", mean, (x.data_type,), shape=features)
        call.operand("variance", variance, (x.data_type,), shape=features)
        return _normalized(call, x, scale, bias, features, epsilon)

    def instance_normalization(
        self,
        input: MLOperand,
        *,
        scale: MLOperand | None = None,
        bias: MLOperand | None = None,
        epsilon: float = 1e-5,
        layout: Layout = "nchw",
        label: str = "",
    ) -> MLOperand:
        """Normalise each channel of each image by itself. `scale` and `bias` have a value for each channel."""
        call = self._call("instance_normalization", label)
        x = call.operand("input", input, FLOATS, rank=4)
        channels = x.shape[call.choice("layout", layout, LAYOUTS).index("c")]
        return _normalized(call, x, scale, bias, (channels,), epsilon)

    def layer_normalization(
        self,
        input: MLOperand,
        *,
        scale: MLOperand | None = None,
        bias: MLOperand | None = None,
        axes: Sequence[int] | None = None,
        epsilon: float = 1e-5,
        label: str = "",
    ) -> MLOperand:
        """Normalise over `axes` (all but the first, by default). `scale` and `bias` have those axes, in that order."""
        call = self._call("layer_normalization", label)
        x = call.operand("input", input, FLOATS)
        features = tuple(x.shape[axis] for axis in call.axes("axes", axes, x, range(1, x.rank)))
        return _normalized(call, x, scale, bias, features, epsilon)


def _normalized(
    call: Call, x: Value, scale: MLOperand | None, bias: MLOperand | None, features: Shape, epsilon: float
) -> MLOperand:
    call.optional_operand("scale", scale, x, features)
    call.optional_operand("bias", bias, x, features)
    call.finite("epsilon", epsilon, x)
    return call.result_like(x)
