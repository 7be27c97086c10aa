"""What a quantised model means: its own weights, and its activations clipped to their ranges but never rounded."""

from dataclasses import replace

import numpy as np

from .. import kernels
from ..backends.reference import Interpreter
from ..ir.data_types import FLOATS, INTEGER_RANGE, STORAGE, Array
from ..ir.graph import Graph, Node, Value

_QUANTIZING = ("quantize_linear", "_dynamic_quantize")
_ROUNDING_INSIDE = ("_conv2d_dynamic", "_matmul_dynamic")
_READING_STEPS = ("dequantize_linear", "_matmul_integer")
_MOVING = ("concat", "expand", "gather", "identity", "max_pool2d", "pad", "reshape", "slice", "split", "transpose")


def rounds_activations(node: Node) -> bool:
    return node.op in (*_QUANTIZING, *_ROUNDING_INSIDE, "_round_bfloat16") and node.inputs[0].weight is None


class FloatMeaning(Interpreter):
    """A quantised activation is held as a fractional number of steps, until something needs an integer."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph, rounds_to_half=False)
        self._outputs = graph.outputs

    def run(self, inputs: dict[str, Array]) -> dict[str, Array]:
        return {name: _whole(self._outputs[name], array) for name, array in super().run(inputs).items()}

    def evaluate(self, node: Node, inputs: list[Array]) -> list[Array]:
        if rounds_activations(node):
            return _without_rounding(node, inputs)
        if node.op in _READING_STEPS or (node.op == "cast" and node.outputs[0].data_type in FLOATS):
            return kernels.evaluate(node, inputs)
        if node.op in _MOVING and _is_fractional(node.inputs[0], inputs[0]):
            as_floats = tuple(Value(value.shape, "float32") for value in node.outputs)
            return kernels.evaluate(replace(node, outputs=as_floats), inputs)
        return kernels.evaluate(node, list(map(_whole, node.inputs, inputs)))


def _without_rounding(node: Node, inputs: list[Array]) -> list[Array]:
    if node.op in _ROUNDING_INSIDE:
        return kernels.evaluate(replace(node, options={**node.options, "rounds": False}), inputs)
    if node.op not in _QUANTIZING:
        return inputs
    x, results = inputs[0], kernels.evaluate(node, inputs)
    scale, zero_point = [scalar.reshape((1,) * x.ndim) for scalar in results[1:]] or inputs[1:]
    dequantize = kernels.KERNELS["dequantize_linear"].function
    with np.errstate(all="ignore"):
        step = dequantize(np.ones(x.shape), scale, np.zeros_like(zero_point))
        steps = np.nan_to_num((x - dequantize(np.zeros(x.shape), scale, zero_point)) / step)
    return [np.asarray(steps.clip(*INTEGER_RANGE[node.outputs[0].data_type]), np.float32), *results[1:]]


def _is_fractional(value: Value, array: Array) -> bool:
    return value.data_type in INTEGER_RANGE and array.dtype.kind == "f"


def _whole(value: Value, array: Array) -> Array:
    return np.rint(array).astype(STORAGE[value.data_type]) if _is_fractional(value, array) else array
