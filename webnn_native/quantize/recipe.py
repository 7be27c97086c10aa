"""What calibration decides, as plain data that knows no format."""

from collections.abc import Mapping
from typing import NamedTuple

from ..ir.data_types import Array
from ..ir.graph import Node
from ..ir.weights import Weight
from ..passes.optimize.precision.integers import IntegerWeights

STATIC = "int8-static"
# Without VNNI, ONNX Runtime's and OpenVINO's fast integer kernels overflow on large weights. See `PAIR_LIMIT`.
PAIRED, STATIC_7 = "int8, limited pairs", "int8-static, 7-bit weights"


def family(precision: str) -> str:
    """The precision as users name it."""
    return precision.partition(",")[0]


class Key(NamedTuple):
    """Names one node in every translation of a model."""

    label: str
    op: str

    @classmethod
    def of(cls, node: Node) -> "Key":
        return cls(node.origin.label, node.op)


class Place(NamedTuple):
    """One of a node's inputs, or its result."""

    key: Key
    position: int | None = None


class QuantizationParameters(NamedTuple):
    """The uint8 values that a range is rounded to."""

    scale: float
    zero_point: int

    @classmethod
    def spanning(cls, low: float, high: float) -> "QuantizationParameters":
        scale = max((high - low) / 255, 2.0**-30) if high > low else 1 / 255
        return cls(scale, round(-low / scale))


class Treatment(NamedTuple):
    """What becomes of one node. Whatever is left out stays as the model has it."""

    # With the output channels first, and a filter as "oihw". 4 bits are packed, as `_matmul_packed` takes them.
    weights: IntegerWeights | Weight | None = None
    bias: Array | IntegerWeights | None = None
    # The first input has `shift` subtracted, and is multiplied by `factors`. For a table, its rows are.
    shift: Array | None = None
    factors: Array | None = None
    constants: Mapping[int, Array] = {}  # New values for the inputs at these positions.
    operands: Mapping[int, QuantizationParameters] = {}
    result: QuantizationParameters | None = None
    passes_on: int | None = None  # The node is dropped for this input of it, since the one before does its work.
    data_type: str = "float32"  # That the node computes in.
    is_tied: bool = False  # Whether a table holds the same weights.
    is_one_row_high: bool = False  # For a convolution that the model has in one dimension.
    # Forms that have integer kernels: `alpha * x + beta` for a hard sigmoid, and a mean for a pool of a whole image.
    linear: tuple[float, float] | None = None
    mean_over: tuple[int, ...] = ()


class Recipe(NamedTuple):
    treatments: Mapping[Key, Treatment] = {}
    precisions: Mapping[str, str] = {}  # By label, which kernels the backend may use. Others follow the context.
    # For measuring. These nodes are computed in this way too, and the input `GATES` has a number for each: at 0 the
    # result is that of `treatments`, and at 1 that of these.
    gated: Mapping[Key, Treatment] = {}
    gated_precisions: Mapping[str, str] = {}
    watched: Mapping[str, Place] = {}  # Further outputs.


GATES = "webnn_native.gates"
ROUNDED = "/rounded"  # Ends the label of each quantise that a recipe adds.
