"""Turns a choice of a precision for each operator into a recipe."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ..ir.weights import Derived, Weight
from ..passes.optimize.precision.halving import halved
from ..passes.optimize.precision.integers import IntegerWeights
from ..passes.optimize.precision.weighted import Kind
from .analysis import Analysis, whole_image_axes
from .operators import Operator, bounds
from .recipe import STATIC, Key, QuantizationParameters, Recipe, Treatment, family
from .smoothing import SharedInput, Smoothing


class Choice(NamedTuple):
    precisions: Mapping[Operator, str]  # An operator that is not here stays exact.
    least_gain: float = math.inf  # What smoothing has to bring for each operator that it adds.


def exact_recipe(operators: Iterable[Operator]) -> Recipe:
    """Exact ones are recorded too, so that they stay so on a context that allows less."""
    treatments: dict[Key, Treatment] = {}
    precisions = {}
    for operator in operators:
        if operator.has_new_weights:
            treatments |= _with_weights(
                operator, Treatment(operator.rows, None if operator.bias_node else operator.bias)
            )
        if operator.kind is not Kind.BETWEEN:
            precisions[operator.label] = "exact"
    return Recipe(treatments, precisions)


def make_recipe(analysis: Analysis, choice: Choice, unsigned: bool) -> Recipe:
    """`unsigned` static weights do not overflow where int8 ones would, so the saved file is right there too."""
    exact = exact_recipe(analysis.operators)
    if not choice.precisions:
        return Recipe({}, exact.precisions)
    maker, treatments = _Maker(analysis, choice, unsigned), dict(exact.treatments)
    treatments |= maker.fold_smoothing()
    for operator, precision in choice.precisions.items():
        treatments |= maker.treatments(operator, precision)
    return Recipe(treatments, _recorded(exact, choice))


def gated_recipe(analysis: Analysis, choice: Choice, operators: Sequence[Operator]) -> Recipe:
    """An exact model with a gate for each of `operators`. So one build measures what each of them does alone."""
    exact, maker = exact_recipe(analysis.operators), _Maker(analysis, choice, unsigned=False)
    gated = {}
    for operator in operators:
        t = maker.treatments(operator, choice.precisions[operator])[Key.of(operator.node)]
        if operator.bias_node is not None and isinstance(t.bias, np.ndarray):  # The addition stays.
            t = t._replace(bias=t.bias - operator.bias)
        gated[Key.of(operator.node)] = t
    return exact._replace(gated=gated, gated_precisions=_recorded(exact, choice))


def _recorded(exact: Recipe, choice: Choice) -> dict[str, str]:
    names = {o.label: family(own) for o, own in choice.precisions.items() if o.kind is not Kind.TABLE}
    merged = {**exact.precisions, **{label: name for label, name in names.items() if name != STATIC}}
    # float16 follows the context, since a backend has it for a whole graph.
    return {label: name for label, name in merged.items() if name != "float16"}


def _with_weights(operator: Operator, t: Treatment) -> dict[Key, Treatment]:
    """And without the nodes whose work is now in them."""
    node = operator.node
    found = {Key.of(norm): Treatment(passes_on=0) for norm in operator.nodes[1:]}
    if (add := operator.bias_node) is not None and t.bias is not None:
        found[Key.of(add)] = Treatment(passes_on=1 - operator.bias_position)
    return found | {Key.of(node): t._replace(is_one_row_high=operator.is_one_row_high, data_type=node.data_type)}


class _Maker:
    def __init__(self, analysis: Analysis, choice: Choice, unsigned: bool) -> None:
        self._analysis, self._choice, self._unsigned = analysis, choice, unsigned
        self._folded: set[SharedInput | None] = set()
        tables = {operator.rows for operator in choice.precisions if operator.kind is Kind.TABLE}
        in_int8 = [o for o, own in choice.precisions.items() if o.kind is Kind.MATMUL and family(own) == "int8"]
        self._heads = {operator.rows: operator for operator in in_int8 if operator.rows in tables}

    def fold_smoothing(self) -> dict[Key, Treatment]:
        """Into the normalisation that makes an input, wherever every reader of it is smoothed."""
        found: dict[Key, Treatment] = {}
        precisions = self._choice.precisions
        for shared in dict.fromkeys(filter(None, map(self._analysis.shared_input, precisions))):
            smoothing = shared.smoothing(self._choice.least_gain)
            if smoothing is None or shared.scale_slot is None or (smoothing.shift is not None and not shared.bias_slot):
                continue
            if all(family(precisions.get(matmul, "exact")) in ("int8", "int4") for matmul in shared.matmuls):
                for slot, shift in ((shared.scale_slot, None), (shared.bias_slot, smoothing.shift)):
                    if slot is not None:
                        folded = (slot.values if shift is None else slot.values - shift) / smoothing.scales
                        known = found.get(Key.of(slot.node), Treatment()).constants
                        found[Key.of(slot.node)] = Treatment(constants={**known, slot.position: folded})
                self._folded.add(shared)
        return found

    def treatments(self, operator: Operator, precision: str) -> dict[Key, Treatment]:
        if operator.kind is Kind.TABLE:
            return _with_weights(operator, self._table(operator))
        if family(precision) == STATIC:
            return self._with_fixed_scales(operator, precision)
        if operator.weighted is None:
            return {}
        if family(precision) not in ("int8", "int4"):
            # The weights are stored as float16, which every opset has, and which is finer than bfloat16.
            half = halved(operator.rows)
            return (
                _with_weights(operator, Treatment(half, None if operator.bias_node else operator.bias)) if half else {}
            )
        smoothing = self._smoothing(operator)
        weights, bias = self._analysis.rounded(operator, precision, smoothing)
        t = Treatment(weights, bias, is_tied=self._heads.get(operator.rows) is operator)
        if smoothing is not None and self._analysis.shared_input(operator) not in self._folded:
            t = t._replace(shift=smoothing.shift, factors=smoothing.factors)
        return _with_weights(operator, t)

    def _smoothing(self, operator: Operator) -> Smoothing | None:
        shared = self._analysis.shared_input(operator)
        return None if shared is None else shared.smoothing(self._choice.least_gain)

    def _table(self, table: Operator) -> Treatment:
        """One that is a head too is stored once, as the head needs it."""
        if (head := self._heads.get(table.rows)) is None:
            return Treatment(self._analysis.rounded(table, "int8").weights)
        smoothing = self._smoothing(head)
        weights = self._analysis.rounded(head, self._choice.precisions[head], smoothing).weights
        return Treatment(weights, factors=None if smoothing is None else smoothing.factors)

    def _with_fixed_scales(self, operator: Operator, precision: str) -> dict[Key, Treatment]:
        node, parameters = operator.node, self._analysis.parameters
        result = parameters(operator.output)
        t = Treatment(operands=dict(enumerate(map(parameters, operator.operands))), result=result)
        if node.op == "hard_sigmoid" and result == QuantizationParameters.spanning(0, 1):
            t = t._replace(linear=(node.options["alpha"], node.options["beta"]))
        found = {Key.of(node): t._replace(mean_over=whole_image_axes(node))}
        if operator.weighted is not None:
            weights, bias = self._analysis.rounded(operator, precision)
            t = t._replace(weights=_as_unsigned(weights) if self._unsigned and precision == STATIC else weights)
            if bias is not None:
                # Kernels add it to the sum of products, so they want it as int32 in the units of those.
                units = np.float32(t.operands[0].scale) * weights.scales.array().reshape(-1)
                steps = Weight.copying(np.rint(bias / units).astype(np.int32), "int32")
                t = t._replace(bias=IntegerWeights(steps, Weight.copying(units, "float32")))
            found = _with_weights(operator, t)
        if (activation := operator.activation) is not None:
            # Saturating does the activation's work, unless the scale is shared with values beyond its bounds.
            saturates = result.zero_point == 0 and 254.5 * result.scale <= bounds(activation)[1]
            found[Key.of(activation)] = Treatment(passes_on=0) if saturates else Treatment(result=result)
        return found


def _as_unsigned(weights: IntegerWeights) -> IntegerWeights:
    own = weights.integers
    return weights._replace(integers=Derived(lambda a: a.view(np.uint8) ^ 0x80, "unsigned", [own], own.shape, "uint8"))
