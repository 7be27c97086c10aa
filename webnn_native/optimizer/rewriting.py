"""Writes a model in which each operator has the precision that a recipe gives it. ONNX Runtime runs it too."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper

from ..importers.onnx.editable import EditableModel
from ..importers.onnx.structure import domain_of
from ..importers.onnx.tensors import element_type
from ..importers.optimization_record import recorded_precisions, write_record
from ..ir.data_types import Array
from ..ir.weights import Derived, Weight
from ..passes.optimize.precision.halving import halved
from ..passes.optimize.precision.integers import INT4_BLOCK
from .analysis import STATIC, Analysis, QuantizationParameters, family
from .kernels import overflows_in_onnx_runtime
from .operators import Kind, Operator, attribute
from .smoothing import SharedInput, Smoothing

_MICROSOFT = "com.microsoft"
_AXES_AS_INPUT_OPSET = 18
_PER_AXIS_OPSET = 13  # Before it, only ONNX Runtime's own DequantizeLinear has a scale for each channel.


class Recipe(NamedTuple):
    precisions: Mapping[Operator, str]  # An operator that is not here stays exact.
    least_gain: float = math.inf  # What smoothing has to bring for each operator that it adds.


def apply_recipe(analysis: Analysis, recipe: Recipe, backend: str | None) -> EditableModel:
    w = _Writer(analysis, recipe.least_gain)
    w.fold_smoothing(recipe.precisions)
    for operator in w.walk(recipe.precisions):
        w.lower(operator, recipe.precisions[operator], operator.output)
    return w.finish(backend)


def with_gates(analysis: Analysis, safe: Recipe, bold: Recipe, gated: Sequence[Operator]) -> tuple[EditableModel, str]:
    """A model that computes each of `gated` in both ways, and the name of its new input, which has a number for each.

    At 0 the operator gives its safe result, and at 1 its bold one. So one build measures what each of them does.
    """
    w, places = _Writer(analysis, bold.least_gain), {operator: index for index, operator in enumerate(gated)}
    gates = w.new_name()
    for operator in w.walk(bold.precisions):
        if operator not in places:
            w.lower(operator, bold.precisions[operator], operator.output)
            continue
        first, second = (w.lower(operator, recipe.precisions.get(operator), w.new_name()) for recipe in (safe, bold))
        gate = w.op("Gather", gates, w.constant(np.array(places[operator], np.int64)))
        if operator.weight is not None and operator.weight.data_type != "float32":
            gate = w.op("Cast", gate, to=element_type(operator.weight.data_type))
        w.op("Add", first, w.op("Mul", w.op("Sub", second, first), gate), output=operator.output)
    described = helper.make_tensor_value_info(gates, onnx.TensorProto.FLOAT, [len(gated)])
    return w.finish(None).with_header(lambda header: header.graph.input.append(described)), gates


class _Writer:
    def __init__(self, analysis: Analysis, least_gain: float) -> None:
        self._analysis, self._structure, self._least_gain = analysis, analysis.structure, least_gain
        self._model = model = analysis.structure.model
        self._nodes: list[onnx.NodeProto] = []
        self._weights = dict(model.weights)
        # Exact ones are recorded too, so that they stay so on a context that allows less.
        self._precisions = {o.label: "exact" for o in self._structure.operators if o.kind is not Kind.BETWEEN}
        self._precisions |= recorded_precisions(model.metadata)
        self._taken = {*self._structure.makers, *model.weights, *(node.name for node in model.nodes)}
        self._taken.update(info.name for info in model.header.graph.input)
        self._count = 0
        self._opset = next((entry.version for entry in model.header.opset_import if not domain_of(entry.domain)), 0)
        self._new_inputs: dict[str, dict[int, str]] = {}  # By the node's name.
        self._smoothed: dict[SharedInput, str] = {}
        self._rounded: dict[str, str] = {}

    def walk(self, lowered: Mapping[Operator, str]) -> Iterator[Operator]:
        """Copies the other nodes, and gives each lowered operator where its last node was."""
        owners: dict[str, Operator] = {}
        for operator, precision in lowered.items():
            if operator.kind is Kind.NESTED:
                self._record(operator.label, precision)
            else:
                owners |= {node.name: operator for node in operator.nodes}
        for node in self._model.nodes:
            if (owner := owners.get(node.name)) is None:
                self._nodes.append(_with_inputs(node, self._new_inputs.get(node.name, {})))
            elif node is owner.nodes[-1]:
                yield owner

    def finish(self, backend: str | None) -> EditableModel:
        metadata = {**self._model.metadata, **write_record(self._precisions, backend)}
        model = replace(self._model, nodes=self._nodes, weights=self._weights, metadata=metadata)
        declared = {entry.domain for entry in model.header.opset_import}
        if _MICROSOFT in declared or not any(node.domain == _MICROSOFT for node in self._nodes):
            return model
        return model.with_header(lambda header: header.opset_import.add(domain=_MICROSOFT, version=1))

    def new_name(self) -> str:
        self._count += 1
        return self.new_name() if (name := f"optimized/{self._count}") in self._taken else name

    def constant(self, values: Array | Weight) -> str:
        name = self.new_name()
        self._weights[name] = values if isinstance(values, Weight) else Weight.copying(values, values.dtype.name)
        return name

    def op(self, op_type: str, *inputs: str, output: str = "", name: str = "", **attributes: Any) -> str:
        output = output or self.new_name()
        self._nodes.append(helper.make_node(op_type, inputs, [output], name or self.new_name(), **attributes))
        return output

    def fold_smoothing(self, precisions: Mapping[Operator, str]) -> None:
        """Into the normalisation that makes an input, wherever every reader of it is smoothed."""
        for shared in dict.fromkeys(filter(None, map(self._analysis.shared_input, precisions))):
            smoothing = shared.smoothing(self._least_gain)
            if smoothing is None or shared.scale_slot is None or (smoothing.shift is not None and not shared.bias_slot):
                continue
            if all(family(precisions.get(matmul, "exact")) in ("int8", "int4") for matmul in shared.matmuls):
                for slot, shift in ((shared.scale_slot, None), (shared.bias_slot, smoothing.shift)):
                    if slot is not None:
                        values = self._structure.constants[slot.node.input[slot.position]].array()
                        folded = self.constant((values if shift is None else values - shift) / smoothing.scales)
                        self._new_inputs.setdefault(slot.node.name, {})[slot.position] = folded
                self._smoothed[shared] = shared.matmuls[0].operands[0]

    def lower(self, operator: Operator, precision: str | None, output: str) -> str:
        """Writes the operator with `output` for its result. In its own place, its nodes keep their names."""
        names = {node.name: node.name if output == operator.output else self.new_name() for node in operator.nodes}
        step, kind = _Named(operator, names), family(precision or "exact")
        if precision is None:
            y = self._follow(step, self._again(step, operator.node, {}))
        elif operator.kind is Kind.TABLE:
            y = self._from_table(step)
        elif kind == STATIC:
            y = self._with_fixed_scales(step, precision)
            self._rounded[output] = output
        elif kind in ("int8", "int4"):
            y = self._with_integer_weights(step, precision)
        else:
            y = self._in_narrow_floats(step)
        if precision is not None and operator.kind is not Kind.TABLE:
            self._record(names[operator.label], precision)
        assert self._nodes[-1].output[0] == y
        self._nodes[-1].output[0] = output
        return output

    def _record(self, label: str, precision: str) -> None:
        if precision == "float16":  # It follows the context, since a backend has it for a whole graph.
            self._precisions.pop(label, None)
        elif family(precision) != STATIC:
            self._precisions[label] = family(precision)

    def _again(self, step: "_Named", node: onnx.NodeProto, inputs: Mapping[int, str]) -> str:
        """A copy of one of the operator's nodes, with other inputs at some positions."""
        copy = onnx.NodeProto()
        copy.CopyFrom(_with_inputs(node, inputs))
        copy.name, copy.output[0] = step.names[node.name], self.new_name()
        self._nodes.append(copy)
        return str(copy.output[0])

    def _follow(self, step: "_Named", y: str, bias: str | None = None) -> str:
        """The nodes after the first. `bias` takes the place of the Add's, or is added if there is no Add."""
        operator = step.operator
        if (add := operator.bias_node) is not None:
            own = next(name for name in add.input if name != operator.node.output[0])
            y = self._again(step, add, {0: y, 1: bias or own})
        elif bias is not None:
            y = self.op("Add", y, bias)
        return y if operator.activation is None else self._again(step, operator.activation, {0: y})

    def _from_table(self, step: "_Named") -> str:
        """Only the rows that are looked up are dequantised."""
        operator = step.operator
        integers, scales, _ = self._analysis.rounded(operator, "int8")
        rows = self._again(step, operator.node, {0: self.constant(integers)})
        factors = self.op("Gather", self.constant(scales.reshaped((*scales.shape, 1))), operator.node.input[1])
        return self._as_type_of(operator, self.op("Mul", self.op("Cast", rows, to=onnx.TensorProto.FLOAT), factors))

    def _in_narrow_floats(self, step: "_Named") -> str:
        """The weights are stored as float16, which every opset has, and which is finer than bfloat16."""
        operator, half = step.operator, step.operator.weight and halved(step.operator.weight)
        weights = {1: self.op("Cast", self.constant(half), to=onnx.TensorProto.FLOAT)} if half else {}
        return self._follow(step, self._again(step, operator.node, weights))

    def _with_integer_weights(self, step: "_Named", precision: str) -> str:
        operator, shared = step.operator, self._analysis.shared_input(step.operator)
        smoothing = shared.smoothing(self._least_gain) if shared else None
        x = self._smooth(shared, smoothing) if shared and smoothing else operator.operands[0]
        integers, scales, values = self._analysis.rounded(operator, precision, smoothing)
        bias = None if values is None else self.constant(values.astype(operator.stored.data_type))
        if precision == "int4":
            columns, blocks = scales.shape
            sizes: dict[str, Any] = {
                "K": blocks * INT4_BLOCK,
                "N": columns,
                "bits": 4,
                "block_size": INT4_BLOCK,
                "accuracy_level": 4,
            }
            factors = x, self.constant(integers), self.constant(scales)
            y = self.op("MatMulNBits", *factors, name=step.names[operator.label], domain=_MICROSOFT, **sizes)
            return self._follow(step, y, bias)
        inputs = {0: x, 1: self._as_type_of(operator, self._dequantized(integers, scales, operator.output_axis))}
        if bias is None or operator.node.op_type == "MatMul":
            return self._follow(step, self._again(step, operator.node, inputs), bias)
        return self._follow(step, self._again(step, operator.node, inputs | {2: bias}))

    def _smooth(self, shared: SharedInput, smoothing: Smoothing) -> str:
        if shared not in self._smoothed:
            x = shared.matmuls[0].operands[0]
            x = x if smoothing.shift is None else self.op("Sub", x, self.constant(smoothing.shift))
            self._smoothed[shared] = self.op("Mul", x, self.constant(1 / smoothing.scales))
        return self._smoothed[shared]

    def _with_fixed_scales(self, step: "_Named", precision: str) -> str:
        operator, parameters = step.operator, self._analysis.parameters(step.operator.output)
        inputs = {index: self._rounded_operand(name) for index, name in enumerate(operator.operands)}
        bias = None
        if operator.weight is not None:
            integers, scales, bias = self._analysis.rounded(operator, precision)
            # Unsigned weights do not overflow, so the saved file is right in this machine's ONNX Runtime too.
            is_unsigned = precision == STATIC and overflows_in_onnx_runtime()
            inputs[1] = self._dequantized(
                _unsigned(integers) if is_unsigned else integers, scales, operator.output_axis
            )
            if bias is not None and operator.bias_node is None:
                # Kernels add it to the sum of products, so they want it as int32 in the units of those.
                units = np.float32(self._analysis.parameters(operator.operands[0]).scale) * scales.array()
                steps = Weight.copying(np.rint(bias / units).astype(np.int32), "int32")
                inputs[2] = self._dequantized(steps, Weight.copying(units, "float32"), 0)
        if operator.node.op_type == "HardSigmoid" and parameters == QuantizationParameters.spanning(0, 1):
            y = self._scaled_and_shifted(step, inputs[0])
        elif operator.node.op_type == "GlobalAveragePool":  # An integer pool keeps its scale, and a mean has its own.
            y = self._mean_of_each_channel(step, inputs[0])
        else:
            y = self._again(step, operator.node, inputs)
        if bias is not None and operator.bias_node is not None:
            y = self._rounded_to(self._analysis.parameters(operator.node.output[0]), y)
            y = self._again(step, operator.bias_node, {0: y, 1: self._constant_in_8_bits(bias)})
        y = self._rounded_to(parameters, y)
        if operator.activation is None:
            return y
        # Saturating does the activation's work, unless the scale is shared with values beyond its bounds.
        if (
            parameters.zero_point == 0
            and 254.5 * parameters.scale <= self._structure.clip_bounds(operator.activation)[1]
        ):
            return y
        return self._rounded_to(parameters, self._again(step, operator.activation, {0: y}))

    def _mean_of_each_channel(self, step: "_Named", x: str) -> str:
        axes, name = np.arange(2, self._analysis.rank(step.operator.output)), step.names[step.operator.label]
        if self._opset < _AXES_AS_INPUT_OPSET:
            return self.op("ReduceMean", x, name=name, axes=axes.tolist())
        return self.op("ReduceMean", x, self.constant(axes), name=name)

    def _scaled_and_shifted(self, step: "_Named", x: str) -> str:
        """A hard sigmoid but for its clipping, in operators that have integer kernels."""
        node = step.operator.node
        alpha, beta = attribute(node, "alpha", 0.2), attribute(node, "beta", 0.5)
        y = self.op("Mul", x, self._constant_in_8_bits(np.array(alpha)))
        y = self._rounded_to(QuantizationParameters.spanning(min(-beta, 0), max(1 - beta, 0)), y)
        return self.op("Add", y, self._constant_in_8_bits(np.array(beta)), name=step.names[node.name])

    def _rounded_operand(self, name: str) -> str:
        if name not in self._rounded:
            parameters, weight = self._analysis.parameters(name), self._structure.constants.get(name)
            self._rounded[name] = (
                self._constant_on(parameters, weight.array()) if weight else self._rounded_to(parameters, name)
            )
        return self._rounded[name]

    def _rounded_to(self, parameters: QuantizationParameters, x: str) -> str:
        names = self._parameters(parameters)
        return self._quantization("DequantizeLinear", self._quantization("QuantizeLinear", x, *names), *names)

    def _constant_on(self, parameters: QuantizationParameters, values: Array) -> str:
        steps = np.asarray((np.rint(values / parameters.scale) + parameters.zero_point).clip(0, 255), np.uint8)
        return self._quantization("DequantizeLinear", self.constant(steps), *self._parameters(parameters))

    def _constant_in_8_bits(self, values: Array) -> str:
        return self._constant_on(
            QuantizationParameters.spanning(float(values.min(initial=0)), float(values.max(initial=0))), values
        )

    def _parameters(self, parameters: QuantizationParameters) -> tuple[str, str]:
        return self.constant(np.array(parameters.scale, np.float32)), self.constant(
            np.array(parameters.zero_point, np.uint8)
        )

    def _dequantized(self, integers: Weight, scales: Weight, axis: int) -> str:
        zeros = self.constant(np.full(scales.shape, 128 * (integers.data_type == "uint8"), integers.data_type))
        return self._quantization("DequantizeLinear", self.constant(integers), self.constant(scales), zeros, axis=axis)

    def _quantization(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        is_standard = self._opset >= (_PER_AXIS_OPSET if attributes else 10)
        return self.op(op_type, *inputs, domain="" if is_standard else _MICROSOFT, **attributes)

    def _as_type_of(self, operator: Operator, x: str) -> str:
        data_type = operator.stored.data_type
        return x if data_type == "float32" else self.op("Cast", x, to=element_type(data_type))


class _Named(NamedTuple):
    operator: Operator
    names: Mapping[str, str]  # From those of its nodes to those of their copies.


def _unsigned(integers: Weight) -> Weight:
    return Derived(lambda array: array.view(np.uint8) ^ 0x80, "unsigned", [integers], integers.shape, "uint8")


def _with_inputs(node: onnx.NodeProto, inputs: Mapping[int, str]) -> onnx.NodeProto:
    if not inputs:
        return node
    copy = onnx.NodeProto()
    copy.CopyFrom(node)
    copy.input[:] = (dict(enumerate(node.input)) | dict(inputs)).values()
    return copy
