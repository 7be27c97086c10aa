"""When ONNX's form of an operator means what WebNN's does, on any provider."""

from ...ir.data_types import BYTES, NIBBLES
from ...ir.graph import Node
from ...passes.support import pads_within_windows
from .low_precision import quantization_attributes


def normalizes_last_axes(node: Node) -> bool:
    axes = node.options["axes"]
    return bool(axes) and axes == tuple(range(node.rank - len(axes), node.rank))


def keeps_input_shape(node: Node) -> bool:
    """ONNX broadcasts a slope to the input, never the input to the slope."""
    return node.inputs[0].shape == node.outputs[0].shape


def pools_channels_first(node: Node) -> bool:
    """A window of a dynamic size is a whole image, which only the global average and maximum can take."""
    is_fixed = all(isinstance(size, int) for size in node.options["window_dimensions"])
    is_global = node.op != "l2_pool2d" and not any(node.options["padding"])
    return node.options["layout"] == "nchw" and (is_fixed or is_global) and pads_within_windows(node)


def averages_without_dilation(node: Node) -> bool:
    """Between quantised values the runtime swaps in an integer kernel that has no dilations, and fails to compile."""
    return node.options["dilations"] == (1, 1) and pools_channels_first(node)


def normalizes_an_image(node: Node) -> bool:
    """The kernel scales before it subtracts the mean. Of a single pixel that leaves only the rounding error."""
    return node.options["layout"] == "nchw" and node.inputs[0].shape[2:] != (1, 1)


def quantizes_to_bytes(node: Node) -> bool:
    return node.outputs[0].data_type in BYTES and quantization_attributes(*node.inputs[:2]) is not None


def dequantizes_to_float32(node: Node) -> bool:
    if node.outputs[0].data_type != "float32" or quantization_attributes(*node.inputs[:2]) is None:
        return False
    if node.data_type in (*BYTES, *NIBBLES):
        return True
    # ONNX defines int32 for biases, with a zero point of 0. Behind any other, the runtime may quantise to int32 again.
    steps, _, zero_point = (value.weight for value in node.inputs)
    return steps is not None and zero_point is not None and not zero_point.array().any()


def plain_lstm(node: Node) -> bool:
    """ONNX's output peephole sees the new cell state, and WebNN's the old."""
    return node.options["layout"] == "iofg" and "peephole_weight" not in node.roles


def has_integer_kernel(node: Node) -> bool:
    """QLinearConv. The runtime finds its other integer kernels by itself, in the nodes that are left."""
    if node.options["op"] != "conv2d":
        return False
    image, kernel, *_ = node.options["parameters"]
    types = node.data_type, node.inputs[1].data_type, node.outputs[0].data_type
    same_zero_points = (kernel.zero_points == kernel.zero_points[0]).all()
    laid_out = image.per_tensor and (kernel.per_tensor or kernel.axis == 0)
    # On x86 the kernels for int8 images are slow, and the runtime converts those graphs to uint8 if it is left to.
    return laid_out and same_zero_points and types[0] == types[2] == "uint8"
