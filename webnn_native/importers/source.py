"""A model in any format, and the ways of translating it: for all shapes, for one, or into a user's graph."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

from ..errors import NotSupportedError, OperationError, ValidationError
from ..ir import arrays, data_types, dims
from ..ir.data_types import Array
from ..ir.dims import Shape
from ..ir.graph import Graph, SourceGraph, Value
from ..ir.weights import Weight
from ..ops import Builder, MLOperand
from ..ops.call import Call
from ..ops.ir_builder import IRBuilder
from ..passes.optimize.dead_code import prune


class Declared(NamedTuple):
    """An input or output as the file describes it. The shape is None if even its rank is unknown."""

    type: str
    shape: tuple[int | str | None, ...] | None


class NeedsValues(Exception):
    """A shape follows from the values of the model's `inputs`."""

    def __init__(self, inputs: frozenset[str]) -> None:
        self.inputs = inputs


class Translation(NamedTuple):
    source: SourceGraph
    output_types: Mapping[str, str]  # The model's own, so they may be bool.


def inner_type(type: str) -> str:
    return "uint8" if type == "bool" else type


class Source(ABC):
    """A subclass reads one format. It says what the model declares, and adds its operators to a builder."""

    def __init__(
        self,
        path: Path,
        files: frozenset[Path],
        inputs: Mapping[str, Declared],
        outputs: Mapping[str, Declared | None],
        *,
        metadata: Mapping[str, str],
        cut_inputs: frozenset[str] = frozenset(),
        chosen_outputs: Sequence[str] | None = None,
        content: bytes | None = None,
    ) -> None:
        self.path = path  # Only a name for messages, if there is `content`.
        self.content = content  # The bytes of a model that has no file of its own.
        self.files = files  # All that it was read from.
        self.metadata = metadata
        self.cut_inputs = cut_inputs  # Inputs that the chosen outputs do not need.
        self.chosen_outputs = chosen_outputs  # None for the model's own.
        self._declared_inputs, self._declared_outputs = inputs, outputs
        self._fix({})

    @abstractmethod
    def add_operators(self, b: IRBuilder, inputs: Mapping[str, Value]) -> dict[str, tuple[Value, str]]:
        """Each output, with the type that the model gives it. An input whose values are known has a weight.

        Raises `NeedsValues`, `NotSupportedError`, or a `ValidationError` if the model does not work at these shapes.
        """

    def _fix(self, fixed: Mapping[str, int]) -> None:
        self.fixed = fixed
        self._deciding: frozenset[str] = frozenset()
        self.inputs = {name: self._with_fixed(declared) for name, declared in self._declared_inputs.items()}
        self._shapes = {
            name: tuple(
                size if isinstance(size, int) else dims.named(size or f"{name}[{axis}]")
                for axis, size in enumerate(declared.shape or ())
            )
            for name, declared in self.inputs.items()
        }
        self._has_names = any(dims.names_in(size) for shape in self._shapes.values() for size in shape)

    def with_dims(self, sizes: Mapping[str, int] | None) -> Self:
        if sizes is None:
            return self
        call = Call(None, "dims", "")
        if not isinstance(sizes, Mapping):
            call.fail(f"expected a dict from names to sizes; got {sizes!r}")
        names = {
            size
            for declared in self._declared_inputs.values()
            for size in declared.shape or ()
            if isinstance(size, str)
        }
        if unknown := [name for name in sizes if name not in names]:
            call.fail(f"{self.path.name} has the named dimensions {sorted(names)}; got {unknown}")
        narrowed = copy.copy(self)
        narrowed._fix({**self.fixed, **{name: call.check_integer(name, size) for name, size in sizes.items()}})
        return narrowed

    def try_in_general(self) -> tuple[Translation | None, str]:
        """A translation for every size of the named dimensions, or else why there is none."""
        if unranked := [
            name
            for name, declared in self.inputs.items()
            if declared.shape is None and inner_type(declared.type) in data_types.ALL
        ]:
            return None, f"the inputs {unranked} have no declared rank"
        try:
            return self.translate(self._shapes, {}), ""
        except NeedsValues as needed:
            self._deciding |= needed.inputs
            return None, f"the values of the inputs {sorted(needed.inputs)} decide shapes"
        except ValidationError as error:
            if self._has_names:
                return None, str(error)
            if self.fixed:  # The user's numbers may be what does not fit.
                raise
            raise OperationError(f"{self.path} is not a valid model: {error}") from error

    @property
    def may_keep_names(self) -> bool:
        """Whether one translation may serve all shapes, once the inputs that decide shapes are known."""
        return bool(self._deciding) and self._has_names

    def read_inputs(self, inputs: Mapping[str, Any]) -> dict[str, Array]:
        """The user's inputs as arrays, checked against the shapes that the model declares."""
        given = {}
        first_seen: dict[str, tuple[str, int]] = {}
        for name, (type, shape) in self.inputs.items():
            array = arrays.as_array(inputs[name], f"input {name!r}")
            expected = f"input {name!r} must have the shape {list(shape or ())}"
            if shape is not None and (
                len(shape) != array.ndim or any(isinstance(a, int) and a != b for a, b in zip(shape, array.shape))
            ):
                raise TypeError(f"{expected}; got {list(array.shape)}")
            for dim, size in zip(shape or (), array.shape):
                other, known = first_seen.setdefault(dim, (name, size)) if isinstance(dim, str) else (name, size)
                if known != size:
                    raise TypeError(f"{expected}, where {dim} is {known} in input {other!r}; got {list(array.shape)}")
            given[name] = arrays.convert(array, inner_type(type), f"input {name!r}")
        return given

    def key(self, inputs: Mapping[str, Array], keep_names: bool) -> Hashable:
        """Equal for inputs that one `translate_for` serves."""
        return keep_names, *(
            (array.shape, array.tobytes()) if name in self._deciding else None if keep_names else array.shape
            for name, array in inputs.items()
        )

    def translate_for(self, inputs: Mapping[str, Array], keep_names: bool = False) -> Translation:
        """A translation for the values of the inputs that decide shapes and, unless `keep_names`, for these shapes."""
        while True:
            values = {name: inputs[name] for name in self._deciding}
            shapes = {
                name: self._shapes[name] if keep_names and name not in values else array.shape
                for name, array in inputs.items()
            }
            try:
                return self.translate(shapes, values)
            except NeedsValues as needed:
                self._deciding |= needed.inputs

    def apply(self, builder: Builder, inputs: Mapping[str, MLOperand]) -> dict[str, MLOperand]:
        values = {}
        for name, (type, shape) in self.inputs.items():
            call = builder._call("apply", self.path.name)
            value = call.operand(
                f"input {name!r}", inputs[name], (inner_type(type),), rank=None if shape is None else len(shape)
            )
            if any(isinstance(a, int) and call.differ(a, b) for a, b in zip(shape or (), value.shape)):
                call.fail(f"input {name!r} must have the shape {list(shape or ())}; got {list(value.shape)}")
            call.record_conditions()
            values[name] = value
        b = IRBuilder()
        try:
            outputs = {name: value for name, (value, _) in self.add_operators(b, values).items()}
        except NeedsValues as needed:
            raise TypeError(
                f"apply: the inputs {sorted(needed.inputs)} decide shapes, so they must be constants"
            ) from None
        if empty := [name for name, value in outputs.items() if 0 in value.shape]:
            raise NotSupportedError(f"apply: the outputs {empty} are empty, which an operand cannot be")
        results = _computed(b, outputs)
        b.reads(self.files)
        builder._include(b)
        return {name: MLOperand(builder, value) for name, value in results.items()}

    def describe_outputs(self, translation: Translation | None) -> dict[str, tuple[tuple[int | str | None, ...], str]]:
        described = {}
        for name, declared in self._declared_outputs.items():
            type, shape = self._with_fixed(declared or Declared("untyped", None))
            if translation is not None:
                type, found = translation.output_types[name], translation.source.graph.outputs[name]
                inferred = [size if isinstance(size, int) else str(size) for size in found.shape]
                # A number that the translation found is certain. Otherwise the model's own name is kept.
                own = shape if shape is not None and len(shape) == len(inferred) else inferred
                shape = tuple(
                    ours if isinstance(ours, int) or isinstance(theirs, int) else theirs
                    for ours, theirs in zip(inferred, own)
                )
            described[name] = shape or (), type
        return described

    def _with_fixed(self, declared: Declared) -> Declared:
        shape = declared.shape and tuple(
            self.fixed.get(size, size) if isinstance(size, str) else size for size in declared.shape
        )
        return declared._replace(shape=shape)

    def translate(self, shapes: Mapping[str, Shape], known: Mapping[str, Array]) -> Translation:
        """A translation for inputs of these shapes, of which those in `known` have those values."""
        b, inputs = IRBuilder(), {}
        for name, shape in shapes.items():
            inputs[name] = value = Value(shape, inner_type(self.inputs[name].type))
            b.declare(name, value)
            if name in known and 0 not in shape:
                inputs[name] = Value.of(Weight.copying(known[name], value.data_type))
        outputs = self.add_operators(b, inputs)
        results = _computed(b, {name: value for name, (value, _) in outputs.items()})
        b.reads(self.files)
        graph = Graph(b.inputs, prune(b.finish(results)).nodes, results)
        return Translation(b.as_source(graph), {name: type for name, (_, type) in outputs.items()})


def _computed(b: IRBuilder, outputs: Mapping[str, Value]) -> dict[str, Value]:
    """An input or a constant cannot be an output in WebNN, so it goes through an operator that changes nothing."""
    made = {value for node in b.nodes for value in node.outputs}

    def computed(value: Value) -> Value:
        if value in made or 0 in value.shape:
            return value
        x = b.operand(value)
        return (b.cast(x, value.data_type) if value.data_type in data_types.NIBBLES else b.identity(x))._value

    return {name: computed(value) for name, value in outputs.items()}
