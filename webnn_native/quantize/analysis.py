"""What is known about each operator once the examples have run: which precisions it can take, and at what scales."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from typing import TypeAlias

import numpy as np

from ..autotune.tolerances import MASK
from ..ir.data_types import Array
from ..ir.graph import Node, Value
from ..passes.optimize.precision.weighted import Kind
from .calibration import Channels, Extent
from .equalization import equalized, find_streams
from .operators import KEEPING_SCALE, MOVING, Operator, Structure, bounds
from .recipe import PAIRED, STATIC, STATIC_7, Place, QuantizationParameters, family
from .rounding import Rounded, round_weights
from .smoothing import SharedInput, Smoothing

_WEIGHT_BITS = {"int4": 4, STATIC_7: 7}
# An operator that is left in float32 between two in int8 costs about this many multiplications for each element.
_CONVERSION_COST = 50
# Saturating does the first one's clipping. For the others, TFLite's integer kernels take no other range.
_FIXED_RANGES = {"hard_sigmoid": (0, 1), "sigmoid": (0, 255 / 256), "softmax": (0, 255 / 256), "tanh": (-1, 127 / 128)}

# Runs the examples through the model with the operators' own weights, and gives each value that it was asked for.
Watch: TypeAlias = Callable[[Iterable[Operator], Mapping[Value, Place]], Iterator[tuple[Value, Array]]]


class Analysis:
    def __init__(
        self,
        structure: Structure,
        learns: bool,
        with_fixed_scales: bool,
        unexercised: Set[Value],
        tick: Callable[[], None],
    ) -> None:
        """Unless it `learns`, no weight depends on the examples. `tick` may end long work by raising."""
        self._learns, self._with_fixed_scales, self._unexercised, self._tick = (
            learns,
            with_fixed_scales,
            unexercised,
            tick,
        )
        self.structure = structure
        self.operators = [o for o in structure.operators if with_fixed_scales or o.kind is not Kind.BETWEEN]
        self._extents: dict[Value, Extent] = {}
        self._channels: dict[tuple[Value, Kind], Channels] = {}
        self._rounded: dict[tuple[Operator, str], tuple[Smoothing | None, Rounded]] = {}

    def calibrate(self, watch: Watch, examples: int) -> None:
        """Comes before all else. `watch` runs up to so many `examples`."""
        places: dict[Value, Place] = {}
        for operator in (o for o in self.operators if o.kind in (Kind.MATMUL, Kind.CONVOLUTION, Kind.BETWEEN)):
            # A convolution's cost follows from the size of its result.
            has_result = self._with_fixed_scales or operator.kind is Kind.CONVOLUTION
            places |= {x: place for x, place in operator.places().items() if has_result or x in operator.operands}
        places = {value: place for value, place in places.items() if self.structure.constants.weight(value) is None}
        if self._learns:
            self._equalize(watch, places)
        self._extents = {value: Extent(self._with_fixed_scales) for value in places}
        self._channels = {
            (operator.operands[0], operator.kind): Channels(
                operator.channel_axis, examples, operator.kind is Kind.MATMUL
            )
            for operator in self.operators
            if operator.kind in (Kind.MATMUL, Kind.CONVOLUTION)
        }
        for value, array in watch(self.operators, places) if places else ():
            with np.errstate(all="ignore"):
                self._extents[value].add(array)
                for channels in filter(None, (self._channels.get((value, kind)) for kind in Kind)):
                    channels.add(array)

    def _equalize(self, watch: Watch, places: Mapping[Value, Place]) -> None:
        streams = [stream for stream in find_streams(self.structure) if self._unexercised.isdisjoint(stream.values)]
        axes = {value: stream.axis for stream in streams for value in stream.values if value in places}
        reaches: dict[Value, Array] = {}
        for value, array in watch(self.operators, {value: places[value] for value in axes}) if axes else ():
            others = tuple(axis for axis in range(array.ndim) if axis != axes[value] % array.ndim)
            reaches[value] = np.maximum(reaches.get(value, 0), np.abs(array).max(others, initial=0))
        self.operators = equalized(self.operators, streams, reaches)

    def takers(self, precision: str) -> list[Operator]:
        """The operators that can have this precision."""
        return [operator for operator in self._usable if self._takes(operator, family(precision))]

    def cost(self, operator: Operator) -> float:
        """Roughly what lowering it saves, in multiplications for each run. A table saves only its size."""
        if operator.kind is Kind.MATMUL:
            return self._extents[operator.operands[0]].size * operator.rows.shape[0]
        if operator.kind is Kind.CONVOLUTION:
            return self._extents[operator.output].size * math.prod(operator.rows.shape[1:])
        if operator.kind is Kind.BETWEEN:
            return self._extents[operator.output].size * _CONVERSION_COST
        if operator.kind is Kind.TABLE:
            return math.prod(operator.rows.shape)
        return 1  # The others are not watched.

    def shared_input(self, operator: Operator) -> SharedInput | None:
        return self._shared_inputs.get(operator) if self._learns else None

    def rounded(self, operator: Operator, precision: str, smoothing: Smoothing | None = None) -> Rounded:
        """Only the last for each precision is kept, so that trials hold few copies of the weights."""
        known = self._rounded.get((operator, precision))
        if known is None or known[0] is not smoothing:
            self._tick()
            inputs = self._channels[operator.operands[0], operator.kind] if operator.operands and self._learns else None
            is_static = family(precision) == STATIC
            least = self._least_scales(operator) if is_static else None
            # With fixed scales, the addition after a matmul is an operator of its own.
            bias = None if is_static and operator.bias_node else operator.bias
            bits = _WEIGHT_BITS.get(precision, 8)
            known = smoothing, round_weights(operator, bias, bits, inputs, smoothing, least, precision == PAIRED)
            self._rounded[operator, precision] = known
        return known[1]

    def parameters(self, value: Value) -> QuantizationParameters:
        return self._parameters[value]

    @functools.cached_property
    def _usable(self) -> list[Operator]:
        def is_usable(operator: Operator) -> bool:
            self._tick()
            watched = [self._extents[value] for value in _values_of(operator) if value in self._extents]
            weights = [operator.weighted and operator.rows, *map(self.structure.constants.weight, operator.operands)]
            constants = (weight.array() for weight in filter(None, weights))
            return (
                all(extent.is_finite_float and extent.size for extent in watched)
                and all(math.isfinite(float(values.max()) - float(values.min())) for values in constants)
                and (operator.bias is None or bool(np.isfinite(operator.bias).all()))
            )

        return list(filter(is_usable, self.operators))

    def _takes(self, operator: Operator, precision: str) -> bool:
        kind = operator.kind
        if kind is Kind.UNSEEN:
            return precision in ("bfloat16", "float16", "int8")
        if kind is Kind.TABLE or kind is Kind.OTHER_MATMUL:
            return kind is Kind.TABLE or precision in ("bfloat16", "float16")
        if precision == STATIC and not all(map(self._has_known_range, _values_of(operator))):
            return False
        is_float32 = operator.node.data_type == "float32"
        if operator.weighted is None or precision not in ("int8", "int4"):
            return is_float32 and (kind is not Kind.BETWEEN or precision == STATIC)
        is_dense = operator.groups == 1 and (is_float32 or precision == "int8")
        return is_dense and operator.weighted.integer_type(precision) == precision

    def _has_known_range(self, value: Value) -> bool:
        extent = self._extents.get(value)
        return value not in self._unexercised and (extent is None or 0.99 * MASK < extent.low < extent.high)

    @functools.cached_property
    def _shared_inputs(self) -> dict[Operator, SharedInput]:
        groups = defaultdict(list)
        for operator in self.takers("int8"):
            if operator.kind is Kind.MATMUL and operator.node.data_type == "float32":
                groups[operator.operands[0]].append(operator)
        found: dict[Operator, SharedInput] = {}
        for value, matmuls in groups.items():
            self._tick()
            with np.errstate(all="ignore"):
                shared = SharedInput(self.structure, matmuls, self._channels[value, Kind.MATMUL])
            found |= dict.fromkeys(matmuls, shared)
        return found

    @functools.cached_property
    def _parameters(self) -> dict[Value, QuantizationParameters]:
        operators = [operator for operator in self.takers(STATIC) if operator.kind is not Kind.TABLE]
        ranges: dict[Value, tuple[float, float]] = {}
        for value in (value for operator in operators for value in _values_of(operator)):
            if (weight := self.structure.constants.weight(value)) is None:
                ranges[value] = self._extents[value].best_range()
            else:
                ranges[value] = float(weight.array().min(initial=0)), float(weight.array().max(initial=0))
        # An integer kernel clamps by the ends of its range, so room past a bound would take an operator in floats.
        ceilings = {o.output: bounds(o.activation)[1] for o in operators if o.activation}
        ranges = {value: (low, min(high, ceilings.get(value, high))) for value, (low, high) in ranges.items()}
        ranges |= {o.output: _FIXED_RANGES[o.op] for o in operators if o.op in _FIXED_RANGES}
        keeping = [o.node for o in operators if o.op in KEEPING_SCALE and not whole_image_axes(o.node)]
        tied = {value: [value] for value in ranges}
        for node in (*keeping, *(node for node in self.structure.nodes if node.op in MOVING)):
            for value in node.inputs:
                smaller, larger = sorted((tied.setdefault(x, [x]) for x in (value, node.outputs[0])), key=len)
                if smaller is not larger:
                    larger += smaller
                    tied |= dict.fromkeys(smaller, larger)
        parameters: dict[Value, QuantizationParameters] = {}
        for values in {id(tied[value]): tied[value] for value in ranges}.values():
            lows, highs = zip(*(ranges[value] for value in values if value in ranges))
            parameters |= dict.fromkeys(values, QuantizationParameters.spanning(min(lows), max(highs)))
        return parameters

    def _least_scales(self, operator: Operator) -> Array:
        """A nearly dead channel's own scale would be so small that its bias overflows the kernel's int32."""
        x, y = self.parameters(operator.operands[0]), self.parameters(operator.output)
        least = np.full(operator.rows.shape[0], 2.0**-30 * y.scale / x.scale)
        return least if operator.bias is None else np.maximum(least, np.abs(operator.bias) / x.scale * 2.0**-28)


def whole_image_axes(node: Node) -> tuple[int, ...]:
    """Those of a pool that is a mean of each channel. An integer pool keeps its scale, and a mean has its own."""
    if node.op != "average_pool2d" or any(node.options["padding"]):
        return ()
    axes = (2, 3) if node.options["layout"] == "nchw" else (1, 2)
    image, window = tuple(node.inputs[0].shape[axis] for axis in axes), node.options["window_dimensions"]
    return axes if window is None or tuple(window) == image else ()


def _values_of(operator: Operator) -> list[Value]:
    """Those that get a fixed scale."""
    return [] if operator.kind in (Kind.TABLE, Kind.UNSEEN) else [*operator.operands, operator.output]
