"""What is known about each operator once the examples have run: which precisions it can take, and at what scales."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Set
from typing import NamedTuple

import numpy as np

from ..autotune.tolerances import MASK
from ..importers.onnx.editable import EditableModel
from ..ir.data_types import Array
from ..passes.optimize.precision.integers import INT4_BLOCK
from .calibration import Channels, Extent
from .operators import KEEPING_SCALE, Kind, Operator, Structure, attribute
from .rounding import Rounded, round_weights
from .smoothing import SharedInput, Smoothing

STATIC = "int8-static"
# Without VNNI, ONNX Runtime's and OpenVINO's fast integer kernels overflow on large weights. See `PAIR_LIMIT`.
PAIRED, STATIC_7 = "int8, limited pairs", "int8-static, 7-bit weights"
_WEIGHT_BITS = {"int4": 4, STATIC_7: 7}

# As in the precision pass: with fewer terms in each sum, quantising the input costs more than the kernel saves.
_LEAST_DEPTH, _LEAST_CHANNELS = 16, 8
# An operator that is left in float32 between two in int8 costs about this many multiplications for each element.
_CONVERSION_COST = 50
# Saturating does the first one's clipping. For the others, TFLite's integer kernels take no other range.
_FIXED_RANGES = {"HardSigmoid": (0, 1), "Sigmoid": (0, 255 / 256), "Softmax": (0, 255 / 256), "Tanh": (-1, 127 / 128)}


def family(precision: str) -> str:
    """The precision as users name it."""
    return precision.partition(",")[0]


class QuantizationParameters(NamedTuple):
    """The uint8 values that a range is rounded to."""

    scale: float
    zero_point: int

    @classmethod
    def spanning(cls, low: float, high: float) -> "QuantizationParameters":
        scale = max((high - low) / 255, 2.0**-30) if high > low else 1 / 255
        return cls(scale, round(-low / scale))


class Analysis:
    def __init__(
        self,
        structure: Structure,
        examples: int,
        learns: bool,
        with_fixed_scales: bool,
        unexercised: Set[str],
        tick: Callable[[], None],
    ) -> None:
        """Give `observe` the results of `watching` on up to `examples` examples, before asking anything else.

        Unless it `learns`, no weight depends on them. `tick` is called during long work, which it may end by raising.
        """
        self._learns, self._unexercised, self._tick = learns, unexercised, tick
        self.structure = structure
        self._seen = 0
        operators = [o for o in structure.operators if with_fixed_scales or o.kind is not Kind.BETWEEN]
        self._operators = operators
        self._extents = {
            name: Extent(with_fixed_scales)
            for operator in operators
            if operator.kind not in (Kind.OTHER_MATMUL, Kind.NESTED)
            for name in (_values_of(operator) if with_fixed_scales else operator.operands)
            if name not in structure.constants
        }
        self._channels: dict[tuple[str, Kind], Channels] = {
            (operator.operands[0], operator.kind): Channels(-1 if operator.kind is Kind.MATMUL else 1, examples)
            for operator in operators
            if operator.kind in (Kind.MATMUL, Kind.CONVOLUTION)
        }
        # A convolution's cost follows from the size of its result.
        self._extents |= {o.output: Extent(with_fixed_scales) for o in operators if o.kind is Kind.CONVOLUTION}
        self._rounded: dict[tuple[Operator, str], tuple[Smoothing | None, Rounded]] = {}

    def watching(self) -> EditableModel:
        """The model with the values that matter as further outputs."""
        graph = self.structure.model.header.graph
        given = {info.name for info in (*graph.input, *graph.output)}
        names = [name for name in self._extents if name not in given]
        return self.structure.model.with_header(lambda header: [header.graph.output.add(name=name) for name in names])

    def observe(self, values: Mapping[str, Array]) -> None:
        self._seen, model = self._seen + 1, self.structure.model
        values = {**{name: model.weights[name].array() for name in model.overridden & model.weights.keys()}, **values}
        with np.errstate(all="ignore"):
            for name, extent in self._extents.items():
                extent.add(values[name])
            for (name, _), channels in self._channels.items():
                channels.add(values[name])

    def takers(self, precision: str) -> list[Operator]:
        """The operators that can have this precision."""
        return [operator for operator in self._usable if self._takes(operator, family(precision))]

    def cost(self, operator: Operator) -> float:
        """Roughly what lowering it saves, in multiplications for each run. A table saves only its size."""
        if operator.kind is Kind.MATMUL:
            return self._elements(operator.operands[0]) * operator.stored.shape[operator.output_axis]
        if operator.kind is Kind.CONVOLUTION:
            return self._elements(operator.output) * math.prod(operator.stored.shape[1:])
        if operator.kind is Kind.BETWEEN:
            return self._elements(operator.output) * _CONVERSION_COST
        if operator.kind is Kind.TABLE:
            return math.prod(operator.stored.shape)
        return 1  # The others are not watched.

    def shared_input(self, operator: Operator) -> SharedInput | None:
        return self._shared_inputs.get(operator) if self._learns else None

    def rounded(self, operator: Operator, precision: str, smoothing: Smoothing | None = None) -> Rounded:
        """Only the last for each precision is kept, so that trials hold few copies of the weights."""
        known = self._rounded.get((operator, precision))
        if known is None or known[0] is not smoothing:
            self._tick()
            inputs = self._channels[operator.operands[0], operator.kind] if operator.operands and self._learns else None
            least = self._least_scales(operator) if family(precision) == STATIC else None
            bits = _WEIGHT_BITS.get(precision, 8)
            known = smoothing, round_weights(operator, bits, inputs, smoothing, least, precision == PAIRED)
            self._rounded[operator, precision] = known
        return known[1]

    def forget_rounded(self) -> None:
        self._rounded.clear()

    def parameters(self, name: str) -> QuantizationParameters:
        return self._parameters[name]

    def rank(self, name: str) -> int:
        return self._extents[name].rank

    def _elements(self, name: str) -> float:
        return self._extents[name].elements / self._seen

    @functools.cached_property
    def _usable(self) -> list[Operator]:
        def is_usable(operator: Operator) -> bool:
            watched = [self._extents[name] for name in _values_of(operator) if name in self._extents]
            constants = [operator.weight, operator.bias, *map(self.structure.constants.get, operator.operands)]
            return all(extent.is_finite_float and extent.elements for extent in watched) and all(
                math.isfinite(float((values := weight.array()).max()) - float(values.min()))
                for weight in filter(None, constants)
            )

        return list(filter(is_usable, self._operators))

    def _takes(self, operator: Operator, precision: str) -> bool:
        kind = operator.kind
        if kind is Kind.NESTED:
            return precision in ("bfloat16", "float16", "int8")
        if kind is Kind.TABLE or kind is Kind.OTHER_MATMUL:
            return kind is Kind.TABLE or precision in ("bfloat16", "float16")
        if precision == STATIC and not all(map(self._has_known_range, _values_of(operator))):
            return False
        is_float32 = all(self._extents[name].is_float32 for name in operator.operands if name in self._extents)
        if kind is Kind.BETWEEN or precision not in ("int8", "int4"):
            return is_float32 and (kind is not Kind.BETWEEN or precision == STATIC)
        if kind is Kind.CONVOLUTION:
            is_dense = attribute(operator.node, "group", 1) == 1 and operator.stored.shape[1] >= _LEAST_CHANNELS
            return precision == "int8" and is_dense and len(operator.stored.shape) <= 4
        depth = operator.stored.shape[1 - operator.output_axis]
        return depth >= _LEAST_DEPTH if precision == "int8" else is_float32 and depth % INT4_BLOCK == 0

    def _has_known_range(self, name: str) -> bool:
        extent = self._extents.get(name)
        return name not in self._unexercised and (extent is None or 0.99 * MASK < extent.low < extent.high)

    @functools.cached_property
    def _shared_inputs(self) -> dict[Operator, SharedInput]:
        groups = defaultdict(list)
        for operator in self.takers("int8"):
            if operator.kind is Kind.MATMUL and operator.stored.data_type == "float32":
                groups[operator.operands[0]].append(operator)
        found: dict[Operator, SharedInput] = {}
        for name, matmuls in groups.items():
            self._tick()
            with np.errstate(all="ignore"):
                shared = SharedInput(self.structure, matmuls, self._channels[name, Kind.MATMUL])
            found |= dict.fromkeys(matmuls, shared)
        return found

    @functools.cached_property
    def _parameters(self) -> dict[str, QuantizationParameters]:
        operators = [operator for operator in self.takers(STATIC) if operator.kind is not Kind.TABLE]
        tied = {name: [name] for operator in operators for name in _values_of(operator)}
        ranges: dict[str, tuple[float, float]] = {}
        for name in tied:
            if name in self._extents:
                ranges[name] = self._extents[name].best_range()
            else:
                values = self.structure.constants[name].array()
                ranges[name] = float(values.min(initial=0)), float(values.max(initial=0))
        for operator in operators:
            if operator.node.op_type in _FIXED_RANGES:
                ranges[operator.output] = _FIXED_RANGES[operator.node.op_type]
            for name in operator.operands if operator.node.op_type in KEEPING_SCALE else ():
                smaller, larger = sorted((tied[name], tied[operator.output]), key=len)
                if smaller is not larger:
                    larger += smaller
                    tied |= dict.fromkeys(smaller, larger)
        parameters: dict[str, QuantizationParameters] = {}
        for names in {id(names): names for names in tied.values()}.values():
            lows, highs = zip(*(ranges[name] for name in names))
            parameters |= dict.fromkeys(names, QuantizationParameters.spanning(min(lows), max(highs)))
        return parameters

    def _least_scales(self, operator: Operator) -> Array:
        """A nearly dead channel's own scale would be so small that its bias overflows the kernel's int32."""
        x, y = self.parameters(operator.operands[0]), self.parameters(_values_of(operator)[1])
        least = np.full(operator.stored.shape[operator.output_axis], 2.0**-30 * y.scale / x.scale)
        if operator.bias is None:
            return least
        return np.maximum(least, np.abs(operator.bias.array()).reshape(-1) / x.scale * 2.0**-28)


def _values_of(operator: Operator) -> list[str]:
    """Those that get a fixed scale."""
    before_bias = [operator.node.output[0]] if operator.bias_node else []
    return [] if operator.kind in (Kind.TABLE, Kind.NESTED) else [*operator.operands, *before_bias, operator.output]
