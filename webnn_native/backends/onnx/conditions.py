"""When ONNX's form of an operator means what WebNN's does, on any provider."""

from collections.abc import Callable
from typing import Any

from ...ir import windows
from ...ir.data_types import BYTES, NIBBLES
from ...ir.graph import Node
from .lowerings import quantization_attributes


def having(**options: Any) -> Callable[[Node], bool]:
    return lambda node: all(node.options[name] == value for name, value in options.items())


def has_axes(node: Node) -> bool:
    """To ONNX an empty list of axes means all of them."""
    return bool(node.options["axes"])


def normalizes_last_axes(node: Node) -> bool:
    axes = node.options["axes"]
    return bool(axes) and axes == tuple(range(node.rank - len(axes), node.rank))


def keeps_input_shape(node: Node) -> bool:
    """ONNX broadcasts a slope to the input, never the input to the slope."""
    return node.inputs[0].shape == node.outputs[0].shape


def no_empty_windows(node: Node) -> bool:
    """ONNX refuses a pool whose padding is as wide as its window, and does not define a window of only padding."""
    options = dict(node.options)
    if options.pop("layout") != "nchw":
        return False
    if options["window_dimensions"] == node.inputs[0].shape[2:] and not any(options["padding"]):
        return True
    pads = windows.whole_window_padding(node.inputs[0].shape[2:], **options)
    return all(
        pad == 0 or (pad < options["window_dimensions"][index // 2] and options["dilations"][index // 2] == 1)
        for index, pad in enumerate(pads)
    )


def resamples_without_ties(node: Node) -> bool:
    """Runtimes find source coordinates in floats, so they break ties at random. Whole magnifications have none."""
    x, axes, sizes = node.inputs[0], node.options["axes"], node.options["sizes"]
    if sorted(axes) != [2, 3]:
        return False
    if node.options["mode"] == "linear":
        return x.data_type not in BYTES
    return all(size % x.shape[axis] == 0 for axis, size in zip(axes, sizes))


def quantizes_to_bytes(node: Node) -> bool:
    return node.outputs[0].data_type in BYTES and quantization_attributes(*node.inputs[:2]) is not None


def dequantizes_to_float32(node: Node) -> bool:
    if node.outputs[0].data_type != "float32" or quantization_attributes(*node.inputs[:2]) is None:
        return False
    zero_point = node.input("zero_point").weight
    # ONNX defines int32, which biases have, only for a zero point of 0.
    return node.data_type in (*BYTES, *NIBBLES) or (zero_point is not None and not zero_point.array().any())


def plain_lstm(node: Node) -> bool:
    """ONNX's output peephole sees the new cell state, and WebNN's the old."""
    return node.options["layout"] == "iofg" and "peephole_weight" not in node.roles
