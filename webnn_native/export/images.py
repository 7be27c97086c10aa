"""Inputs that take a picture's bytes, with the arithmetic that prepares them inside the model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from ..errors import ValidationError
from ..ir.data_types import FLOATS, Array
from ..ir.graph import Graph, Origin, Value
from ..ops import MLOperand
from ..passes.rewriter import Rewriter

_CHANNELS = (1, 3)


@dataclass(frozen=True, kw_only=True)
class ImageInput:
    """How a model expects a picture, for `MLGraph.export`: as `(bytes * scale - mean) / std`.

    `mean` and `std` are one number, or one for each channel in the model's order. `layout` is that of the model's own
    input, and is needed only if its shape fits both. `channel_order` is the model's too: the app always gives RGB.
    """

    mean: float | Sequence[float] = 0.0
    std: float | Sequence[float] = 1.0
    scale: float = 1 / 255
    layout: Literal["nchw", "nhwc"] | None = None
    channel_order: Literal["rgb", "bgr"] = "rgb"

    def __post_init__(self) -> None:
        for name in ("mean", "std", "scale"):
            numbers = np.asarray(given := getattr(self, name))
            counts, wanted = ((1,), "a finite number") if name == "scale" else (_CHANNELS, "1 or 3 finite numbers")
            if numbers.dtype.kind not in "iuf" or numbers.size not in counts or not np.isfinite(numbers).all():
                raise ValidationError(f"ImageInput: {name} must be {wanted}; got {given!r}")
        if not np.all(self.std):
            raise ValidationError(f"ImageInput: std must not be 0; got {self.std!r}")
        if self.layout not in (None, "nchw", "nhwc"):
            raise ValidationError(f'ImageInput: layout must be "nchw" or "nhwc"; got {self.layout!r}')
        if self.channel_order not in ("rgb", "bgr"):
            raise ValidationError(f'ImageInput: channel_order must be "rgb" or "bgr"; got {self.channel_order!r}')


def check_images(graph: Graph, images: object) -> None:
    if not isinstance(images, Mapping) or not all(isinstance(image, ImageInput) for image in images.values()):
        raise ValidationError(f"export: images must be a dict from inputs' names to ImageInput; got {images!r}")
    for name in images:
        if (value := graph.inputs.get(name)) is None:
            raise ValidationError(f"export: images names {name!r}, but the inputs are {list(graph.inputs)}")
        if value.rank != 4 or value.data_type not in FLOATS:
            found = f"{value.data_type}{list(value.shape)}"
            raise ValidationError(f"export: an image replaces an input of floats of rank 4, and {name!r} is {found}")


def with_image_inputs(graph: Graph, images: Mapping[str, ImageInput], as_planes: bool) -> Graph:
    """They become uint8 with the channels last, or `as_planes` of float32, as Core ML passes a picture on."""
    b, inputs = Rewriter(), dict(graph.inputs)
    prepared: dict[Value, Value] = {}
    for name, image in images.items():
        b.origin, value = Origin("image", name), graph.inputs[name]
        layout, given = _layout(name, value, image), "nchw" if as_planes else "nhwc"
        shape = [value.shape[layout.index(axis)] for axis in given]
        inputs[name] = Value(tuple(shape), "float32" if as_planes else "uint8")
        x = _normalized(b, name, b.operand(inputs[name]), given.index("c"), image)
        x = x if given == layout else b.transpose(x, permutation=[given.index(axis) for axis in layout])
        prepared[value] = b.cast(x, value.data_type)._value
    nodes = [node.with_inputs(tuple(prepared.get(value, value) for value in node.inputs)) for node in graph.nodes]
    return Graph(inputs, [*b.nodes, *nodes], {name: prepared.get(v, v) for name, v in graph.outputs.items()})


def _layout(name: str, value: Value, image: ImageInput) -> str:
    layouts = [image.layout] if image.layout else ["nchw", "nhwc"]
    fitting = [layout for layout in layouts if value.shape[layout.index("c")] in _CHANNELS]
    if len(fitting) != 1:
        fault = "fits both layouts; give one" if fitting else f"has neither 1 nor 3 channels as {' or '.join(layouts)}"
        raise ValidationError(f"export: the image {name!r}, of shape {list(value.shape)}, {fault}")
    return fitting[0]


def _normalized(b: Rewriter, name: str, pixels: MLOperand, axis: int, image: ImageInput) -> MLOperand:
    mean, std = (np.asarray(numbers, np.float64).reshape(-1) for numbers in (image.mean, image.std))
    if max(mean.size, std.size) not in (1, pixels.shape[axis]):
        raise ValidationError(f"export: the image {name!r} has one channel, but its mean or std has three")

    def by_channel(numbers: Array) -> MLOperand:
        return b.constant(numbers.reshape([-1 if index == axis else 1 for index in range(4)]), "float32")

    x = b.cast(pixels, "float32")
    x = b.reverse(x, axes=[axis]) if image.channel_order == "bgr" else x
    x = x * by_channel(np.asarray(image.scale).reshape(()) / std)
    return x - by_channel(mean / std) if mean.any() else x
