"""The scales and zero points of a file's tensors, as `dequantize_linear` and `quantize_linear`."""

from collections.abc import Sequence

import numpy as np

from ...ir.data_types import INTEGER_RANGE, Array
from ...ops import MLOperand
from ...ops.ir_builder import IRBuilder
from .flatbuffer import Damaged
from .tensors import StoredTensor, Unsupported


def dequantize(b: IRBuilder, x: MLOperand, tensor: StoredTensor, others: Sequence[StoredTensor]) -> MLOperand:
    scales, zero_points = _parameters(tensor, others, len(x.shape))
    if x.data_type == "int64":  # The bias beside int16 activations.
        return b.cast(x, "float32") * scales
    return b.dequantize_linear(x, b.constant(scales), _zero_points(b, zero_points, x.data_type))


def quantize(b: IRBuilder, x: MLOperand, tensor: StoredTensor, data_type: str) -> MLOperand:
    if tensor.blocks:
        raise Unsupported("with a result that is quantised in blocks")
    scales, zero_points = _parameters(tensor, (), len(x.shape))
    steps = b.quantize_linear(x, b.constant(scales), _zero_points(b, zero_points, data_type))
    return b.clamp(steps, min_value=-(2**15), max_value=2**15 - 1) if tensor.type == "int16" else steps


def symmetric_scales(tensor: StoredTensor, others: Sequence[StoredTensor]) -> Array | None:
    """As `[output channels, blocks]`, if the tensor is weights for a kernel that quantises its input as it runs."""
    kind = "int4" if tensor.blocks else "int8"
    if not (tensor.is_quantized and tensor.is_constant and tensor.type == kind and len(tensor.shape) >= 2):
        return None
    scales, zero_points = _parameters(tensor, others, len(tensor.shape))
    if (
        zero_points.any()
        or not (scales >= np.finfo(np.float32).tiny).all()
        or scales.shape[0] not in (1, tensor.shape[0])
    ):
        return None
    blocks = scales.size // scales.shape[0]
    return (
        np.broadcast_to(scales.reshape(-1, blocks), (tensor.shape[0], blocks)) if tensor.blocks or blocks == 1 else None
    )


def saturates_within(tensor: StoredTensor, lowest: float, highest: float) -> bool:
    """Whether quantising to the tensor already limits values to this range, to within half a step."""
    if tensor.type not in ("int8", "uint8") or not tensor.scales.size == tensor.zero_points.size == 1:
        return False
    first, last = (end - int(tensor.zero_points[0]) for end in INTEGER_RANGE[tensor.type])
    return lowest <= (first + 0.5) * float(tensor.scales[0]) and (last - 0.5) * float(tensor.scales[0]) <= highest


def _zero_points(b: IRBuilder, values: Array, data_type: str) -> MLOperand:
    lowest, highest = INTEGER_RANGE[data_type]
    if values.dtype.kind == "f" or values.min() < lowest or values.max() > highest:
        raise Damaged(f"a zero point does not fit {data_type}")
    return b.constant(values, data_type)


def _parameters(tensor: StoredTensor, others: Sequence[StoredTensor], rank: int) -> tuple[Array, Array]:
    scales, zero_points, shape = tensor.scales, tensor.zero_points, [1] * rank
    if (blocks := tensor.blocks) is not None:
        block = (1,) * (rank - len(blocks.shape)) + blocks.shape
        if len(block) != len(tensor.shape) or min(block) < 1:
            raise Damaged(f"the tensor {tensor.name!r} has blocks of {list(blocks.shape)}")
        shape = [size // part for size, part in zip(tensor.shape, block)]
        scales = others[blocks.scales].weight.array()
        # A writer that leaves the field out gives 0, which is some other tensor.
        stored = others[blocks.zero_points] if blocks.zero_points >= 0 else None
        given = stored is not None and stored is not tensor and stored.is_constant and "int" in stored.type
        zero_points = stored.weight.array() if stored is not None and given else np.zeros(0, np.int64)
    elif scales.size > 1 and rank:
        # Old converters give a bias the axis of its filter.
        shape[tensor.axis if 0 < tensor.axis < rank else 0] = scales.size
    if not scales.size or scales.size != np.prod(shape) or zero_points.size not in (0, 1, scales.size):
        raise Damaged(f"the tensor {tensor.name!r} has {scales.size} scales and {zero_points.size} zero points")
    return scales.astype(np.float32).reshape(shape), np.resize(zero_points, shape)
