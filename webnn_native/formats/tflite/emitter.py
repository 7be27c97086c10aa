"""Collects TFLite operators and tensors as the lowerings ask for them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ...ir.data_types import NIBBLES, STORAGE
from ...ir.dims import Dim, Shape
from ...ir.graph import Origin, Value
from ...ir.weights import Derived, Weight
from ...passes.analysis.quantization import Quantization

SIGNATURE = "serving_default"


@dataclass(frozen=True, eq=False)
class Tensor:
    """`type` is one of WebNN's, or bool. A tensor with `quantization` is int8, or a bias."""

    shape: Shape
    type: str
    weight: Weight | None = None
    shapes_depend_on_it: bool = False
    quantization: Quantization | None = None
    row_scales: Weight | None = None  # For int8 weights of a kernel that quantises its input as it runs.
    block_scales: Tensor | None = None  # For int4 weights that are quantised in blocks along their rows.
    # For sizes that depend on dynamic dimensions: one for each element. The runner feeds them as one more input.
    formulas: Shape | None = None


class Operator(NamedTuple):
    code: str  # A member of the schema's BuiltinOperator.
    inputs: list[Tensor | None]
    outputs: list[Tensor]
    options: dict[str, Any]
    origin: Origin | None = None


# A tensor, integers that shape inference reads, or None for an input left out.
Operand: TypeAlias = Tensor | Sequence[Dim] | Dim | None


class Emitter:
    """A value may be held as bool or as quantised int8. Its plain form is made only if something asks for that."""

    def __init__(self) -> None:
        self.operators: list[Operator] = []
        self.never_negative: set[Tensor] = set()
        self.origin: Origin | None = None
        self._sizes: dict[tuple[Shape, Shape], Tensor] = {}
        self._plain: dict[Value, Tensor] = {}
        self._special: dict[Value, Tensor] = {}

    def bind(self, value: Value, tensor: Tensor) -> None:
        special = tensor.type == "bool" or tensor.quantization is not None
        (self._special if special else self._plain)[value] = tensor

    def plain(self, value: Value) -> Tensor:
        """A 4-bit value that is not a constant is held in a whole byte."""
        if value not in self._plain:
            if value.weight is not None:
                self._plain[value] = Tensor(value.sizes, value.data_type, value.weight)
            elif (held := self._special[value]).type == "bool":
                self._plain[value] = self.cast(held, "uint8")
            else:
                self._plain[value] = self.cast(
                    self._shifted(held, 128 if value.data_type == "uint8" else 0), value.data_type
                )
        return self._plain[value]

    def boolean(self, value: Value) -> Tensor:
        held = self._special.get(value)
        return held if held is not None and held.type == "bool" else self.cast(self.plain(value), "bool")

    def quantized(self, value: Value, parameters: Quantization) -> Tensor:
        """The integers of `value` with their parameters attached. Kernels take int8, so uint8 moves down by 128."""
        signed = as_signed(parameters, value.data_type)
        shift = -128 if value.data_type == "uint8" else 0
        if value.weight is not None:
            weight = value.weight
            stored = Derived(lambda array: array ^ 0x80, "signed", [weight], value.sizes, "int8") if shift else weight
            return Tensor(value.sizes, stored.data_type, stored, quantization=signed)
        held = self._special.get(value)
        if held is not None and held.quantization is not None and held.quantization.equals(signed):
            return held
        return self.op(
            "CAST", [self._shifted(self.plain(value), shift)], Tensor(value.shape, "int8", quantization=signed)
        )

    def constant(self, values: Any, data_type: str) -> Tensor:
        array = np.array(values, STORAGE[data_type])
        return Tensor(array.shape, data_type, Weight.borrowing(array, data_type))

    def cast(self, x: Tensor, type: str) -> Tensor:
        type = STORAGE[type].name if type in NIBBLES else type
        if x.type in NIBBLES and type != "float32":  # The only type that packed values unpack to.
            x = self.cast(x, "float32")
        if (x.type == "uint64") != (type == "uint64"):  # CAST has no uint64, but its bits can pass as int64.
            if x.type == "uint64":
                return self.cast(self.op("BITCAST", [x], Tensor(x.shape, "int64")), type)
            return self.op("BITCAST", [self.cast(x, "int64")], Tensor(x.shape, type))
        return x if x.type == type and x.quantization is None else self.op("CAST", [x], Tensor(x.shape, type))

    def reshape(self, x: Tensor, shape: Sequence[Dim], out: Tensor | None = None) -> Tensor:
        # XNNPACK takes only a constant shape, in which -1 stands for the size that is left.
        named = [size for size in shape if not isinstance(size, int)]
        given = [size if isinstance(size, int) else -1 for size in shape] if len(named) == 1 else shape
        return self.op("RESHAPE", [x, given], out or like(x, shape))

    def sizes(self, given: Sequence[Dim] | Dim) -> Tensor:
        """Integers that shape inference reads, in a list, a list of lists, or alone."""
        array = np.array(given, object)
        if all(isinstance(size, int | np.integer) for size in array.flat):
            return Tensor(array.shape, "int32", Weight.borrowing(array.astype(np.int32), "int32"), True)
        formulas = tuple(array.flat)
        return self._sizes.setdefault((array.shape, formulas), Tensor(array.shape, "int32", formulas=formulas))

    def op(self, code: str, inputs: Sequence[Operand], output: Tensor, **options: Any) -> Tensor:
        return self.op_with_outputs(code, inputs, [output], **options)[0]

    def op_with_outputs(
        self, code: str, inputs: Sequence[Operand], outputs: list[Tensor], **options: Any
    ) -> list[Tensor]:
        self.operators.append(
            Operator(
                code,
                [self.sizes(x) if x is not None and not isinstance(x, Tensor) else x for x in inputs],
                outputs,
                options,
                self.origin,
            )
        )
        return outputs

    def _shifted(self, x: Tensor, shift: int) -> Tensor:
        wide = self.cast(x, "int32")
        return self.op("ADD", [wide, self.constant(shift, "int32")], like(wide)) if shift else wide


def like(x: Tensor, shape: Sequence[Dim] | None = None) -> Tensor:
    """A new tensor of the type and quantisation of `x`."""
    return Tensor(x.shape if shape is None else tuple(shape), x.type, quantization=x.quantization)


def as_signed(parameters: Quantization, data_type: str) -> Quantization:
    return parameters._replace(zero_points=parameters.zero_points - 128) if data_type == "uint8" else parameters
