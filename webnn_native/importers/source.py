"""A model in any format, and the ways of translating it: for all shapes, for one, or into a user's graph."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple, Self, TypeVar

from ..errors import NotSupportedError, OperationError, ValidationError
from ..file_changes import stamps_of
from ..ir import arrays, data_types, dims
from ..ir.data_types import Array
from ..ir.dims import Shape
from ..ir.graph import Graph, Value
from ..ir.weights import Weight
from ..ops import Builder, MLOperand
from ..ops.call import Call
from ..ops.ir_builder import IRBuilder
from ..passes.optimize.dead_code import prune
from ..signature import OPAQUE, Signature, WrongShape, as_input
from .builder import ImportBuilder
from .index_checks import find_index_checks
from .plan import Host, Translation

_Derived = TypeVar("_Derived")
# An input larger than this is data. A shape that follows from it would cost a translation at every run.
MAX_DECIDING_ELEMENTS = 64

_NOT_TENSORS = ("map", "opaque", "optional", "sequence", "sparse_tensor", "untyped")


class Declared(NamedTuple):
    """An input or output as the file describes it. The shape is None if even its rank is unknown."""

    type: str
    shape: tuple[int | str | None, ...] | None


class Resizable(Declared):
    """An input that may be given at other sizes than its own, as any of a TFLite model's may."""


class StateInput(Resizable):
    """The input of one of `Source.variables`."""


class Variable(NamedTuple):
    """What a model keeps between runs. Its graphs take it as an input, and give what it becomes as an output."""

    output: str
    initial: Weight
    is_transient: bool  # Whether it starts again when the shape of an input changes.


class NeedsValues(Exception):
    """A shape follows from the values of the model's `inputs`."""

    def __init__(self, inputs: frozenset[str]) -> None:
        self.inputs = inputs


def inner_type(type: str) -> str:
    return "uint8" if type == "bool" else OPAQUE if type in _NOT_TENSORS else type


class Source(ABC):
    """A subclass reads one format. It says what the model declares, and adds its operators to a builder."""

    is_onnx = False
    variables: Mapping[str, Variable] = MappingProxyType({})  # By the names of their inputs.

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
        defaults: Mapping[str, Declared] | None = None,
    ) -> None:
        self.path = path  # Only a name for messages, if there is `content`.
        self.content = content  # The bytes of a model that has no file of its own.
        self.home = path if content is None else None  # Where the files that go with it lie, such as its tokenizer.
        self.files = files  # All that it was read from.
        self.stamps = stamps_of(files)  # To check before any of them is read again.
        self.metadata = metadata
        self.cut_inputs = cut_inputs  # Inputs that the chosen outputs do not need.
        self.chosen_outputs = chosen_outputs  # None for the model's own.
        self.defaults = defaults or {}  # Constants that a run may give other values. They are not among `inputs`.
        self._declared_inputs, self._declared_outputs = inputs, outputs
        self._fix({})

    @abstractmethod
    def add_operators(self, b: ImportBuilder, inputs: Mapping[str, Value]) -> dict[str, tuple[Value, str]]:
        """Each output, with the type that the model gives it. An input whose values are known has a weight.

        Raises `NeedsValues`, `NotSupportedError`, or a `ValidationError` if the model does not work at these shapes.
        """

    def derived(self, key: Hashable, derive: Callable[[Source], _Derived]) -> _Derived:
        """Plain data that follows from the model in its own format. A cache may have it already, under the `key`."""
        return derive(self)

    def _fix(self, fixed: Mapping[str, int]) -> None:
        self.fixed = fixed
        self._deciding: tuple[str, ...] = ()
        self.inputs = {name: self._with_fixed(declared, name) for name, declared in self._declared_inputs.items()}
        self._shapes = {
            name: tuple(
                size if isinstance(size, int) else dims.named(size or f"{name}[{axis}]")
                for axis, size in enumerate(declared.shape or ())
            )
            for name, declared in self.inputs.items()
        }
        self._unranked = [
            name for name, (type, shape) in self.inputs.items() if shape is None and inner_type(type) != OPAQUE
        ]
        self._has_names = any(dims.names_in(size) for shape in self._shapes.values() for size in shape)

    def with_dims(self, sizes: Mapping[str, int] | None) -> Self:
        """An axis that the model leaves unnamed goes by its input and its number, as in `x[0]`."""
        if sizes is None:
            return self
        call = Call(None, "dims", "")
        if not isinstance(sizes, Mapping):
            call.fail(f"expected a dict from names to sizes; got {sizes!r}")
        names = {
            size or f"{name}[{axis}]"
            for name, declared in self._declared_inputs.items()
            for axis, size in enumerate(declared.shape or ())
            if not isinstance(size, int)
        }
        if unknown := [name for name in sizes if name not in names]:
            call.fail(f"{self.path.name} has the dynamic dimensions {sorted(names)}; got {unknown}")
        narrowed = copy.copy(self)
        narrowed._fix({**self.fixed, **{name: call.check_integer(name, size) for name, size in sizes.items()}})
        return narrowed

    def with_defaults_fed(self, names: Collection[str]) -> Self:
        """The model with these of its `defaults` among its inputs."""
        widened = copy.copy(self)
        widened._declared_inputs = {**self._declared_inputs, **{name: self.defaults[name] for name in sorted(names)}}
        widened.defaults = {}
        widened._fix(self.fixed)
        return widened

    def try_in_general(self, host: Host | None = None) -> tuple[Translation | None, str]:
        """A translation for every size of the dynamic dimensions, or else why there is none."""
        if self._unranked:
            return None, f"the inputs {self._unranked} have no declared rank"
        try:
            return self.translate(self._shapes, {}, host), ""
        except NeedsValues as needed:
            self._decide(needed.inputs)
            return None, f"the values of the inputs {sorted(needed.inputs)} decide shapes"
        except ValidationError as error:
            if self._has_names:
                return None, str(error)
            if self.fixed:  # The user's numbers may be what does not fit.
                raise
            raise OperationError(f"{self.path} is not a valid model: {error}") from error

    def _decide(self, inputs: Collection[str]) -> None:
        self._deciding = tuple(sorted({*self._deciding, *inputs}))

    @property
    def may_keep_names(self) -> bool:
        """Whether one translation may serve all shapes, once the ranks and the inputs that decide shapes are known."""
        return bool(self._unranked) or (bool(self._deciding) and self._has_names)

    def read_inputs(self, inputs: Mapping[str, Any]) -> dict[str, Array]:
        """The user's inputs as arrays, checked against the shapes that the model declares."""
        types = {name: inner_type(declared.type) for name, declared in self.inputs.items()}
        given = {name: as_input(inputs[name], type, name) for name, type in types.items()}
        declared = {name: Value(shape, types[name]) for name, shape in self._shapes_with_names(given).items()}
        return Signature(declared, {}).read(given)[0]

    def _shapes_with_names(self, inputs: Mapping[str, Array]) -> dict[str, Shape]:
        """The declared shapes, loosened where these inputs differ in a way that the model's own runtime allows.

        ONNX Runtime takes any shape for a scalar, and does not compare the sizes of dimensions that share a name.
        """
        shapes, seen = dict(self._shapes), dict[dims.Dim, int]()
        for name, (type, declared) in self.inputs.items():
            if inner_type(type) == OPAQUE:
                continue
            sizes, shape = inputs[name].shape, shapes[name]
            if declared is None:
                shapes[name] = tuple(dims.named(f"{name}[{axis}]") for axis in range(len(sizes)))
            elif not declared:
                shapes[name] = sizes
            elif len(shape) == len(sizes):
                fits = [
                    size == dim or not self._may_resize(name, axis)
                    if isinstance(dim, int)
                    else seen.setdefault(dim, size) == size
                    for axis, (dim, size) in enumerate(zip(shape, sizes))
                ]
                shapes[name] = tuple(d if fits[axis] else dims.named(f"{name}[{axis}]") for axis, d in enumerate(shape))
        return shapes

    def _may_resize(self, name: str, axis: int) -> bool:
        """A size that the user has fixed stays fixed."""
        declared = self._declared_inputs[name]
        return isinstance(declared, Resizable) and isinstance((declared.shape or ())[axis], int)

    def _shapes_for(self, inputs: Mapping[str, Array], keep_names: bool) -> dict[str, Shape]:
        named = self._shapes_with_names(inputs) if keep_names else self._shapes
        return {
            name: named[name]
            if (keep_names and name not in self._deciding) or inner_type(declared.type) == OPAQUE
            else inputs[name].shape
            for name, declared in self.inputs.items()
        }

    def is_as_declared(self, inputs: Mapping[str, Array]) -> bool:
        """Whether the translation from `try_in_general` is for these inputs."""
        return self._shapes_with_names(inputs) == self._shapes

    def describe_shapes(self, inputs: Mapping[str, Array]) -> str:
        """For an error, when the model does not work at these shapes."""
        shapes = self._shapes_for(inputs, keep_names=False)
        ranked = {name: Value(self._shapes[name], "float32") for name, found in self.inputs.items() if found.shape}
        try:
            Signature(ranked, {}).sizes(inputs)
        except WrongShape as error:  # One name has two sizes, or an input is resized, which is the likely cause.
            return str(error)
        given = [f"{list(shapes[name])} for input {name!r}" for name in inputs if shapes[name] != self._shapes[name]]
        return f"{self.path.name} cannot take {', '.join([*given, *map(repr, self._deciding)]) or 'these inputs'}"

    def deciding_values(self, inputs: Mapping[str, Any]) -> Hashable:
        """Equal for inputs in which those that decide shapes are."""
        found = [arrays.as_array(inputs[name], f"input {name!r}") for name in self._deciding]
        return tuple([(array.shape, array.dtype, array.tobytes()) for array in found])

    def key(self, inputs: Mapping[str, Array], keep_names: bool) -> Hashable:
        """Equal for inputs that one `translate_for` serves."""
        return keep_names, self.deciding_values(inputs), *self._shapes_for(inputs, keep_names).values()

    def translate_for(
        self,
        inputs: Mapping[str, Array],
        keep_names: bool = False,
        host: Host | None = None,
        distrusted: Collection[Hashable] = (),
    ) -> Translation:
        """A translation for the values of the inputs that decide shapes and, unless `keep_names`, for these shapes."""
        while True:
            values = {name: inputs[name] for name in self._deciding}
            try:
                return self.translate(self._shapes_for(inputs, keep_names), values, host, distrusted)
            except NeedsValues as needed:
                self._decide(needed.inputs)

    def apply(self, builder: Builder, inputs: Mapping[str, MLOperand]) -> dict[str, MLOperand]:
        values = {}
        for name, (type, shape) in self.inputs.items():
            call = builder._call("apply", self.path.name)
            value = call.operand(
                f"input {name!r}", inputs[name], (inner_type(type),), rank=None if shape is None else len(shape)
            )
            pairs = (
                pair for axis, pair in enumerate(zip(shape or (), value.shape)) if not self._may_resize(name, axis)
            )
            if any(isinstance(a, int) and call.differ(a, b) for a, b in pairs):
                call.fail(f"input {name!r} must have the shape {list(shape or ())}; got {list(value.shape)}")
            call.record_conditions()
            values[name] = value
        b = ImportBuilder()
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
                type = type if translation.output_types[name] == "untyped" else translation.output_types[name]
            if translation is not None and (found := translation.source.graph.outputs[name]).data_type != OPAQUE:
                inferred = [size if isinstance(size, int) else str(size) for size in found.shape]
                # A number that the translation found is certain. Otherwise the model's own name is kept.
                own = shape if shape is not None and len(shape) == len(inferred) else inferred
                shape = tuple(
                    ours if isinstance(ours, int) or isinstance(theirs, int) else theirs
                    for ours, theirs in zip(inferred, own)
                )
            described[name] = shape or (), type
        return described

    def _with_fixed(self, declared: Declared, name: str = "") -> Declared:
        shape = declared.shape and tuple(
            size if isinstance(size, int) else self.fixed.get(size or f"{name}[{axis}]", size)
            for axis, size in enumerate(declared.shape)
        )
        return declared._replace(shape=shape)

    def translate(
        self,
        shapes: Mapping[str, Shape],
        known: Mapping[str, Array],
        host: Host | None = None,
        distrusted: Collection[Hashable] = (),
    ) -> Translation:
        """A translation for inputs of these shapes, of which those in `known` have those values.

        Without a `host` it is one graph, or a `NotSupportedError`. `distrusted` is of `WrongGuess`es.
        """
        b, inputs = ImportBuilder(), {}
        for name, shape in shapes.items():
            inputs[name] = value = Value(shape, inner_type(self.inputs[name].type))
            b.declare(name, value)
            if name in known and 0 not in shape:
                inputs[name] = Value.of(Weight.copying(known[name], value.data_type))
        translation = self._translate_into(b, inputs, host, distrusted)
        return translation._replace(source=replace(translation.source, fixed_inputs=tuple(known)))

    def _translate_into(
        self, b: ImportBuilder, inputs: Mapping[str, Value], host: Host | None, distrusted: Collection[Hashable]
    ) -> Translation:
        """A format that has steps for the host overrides this."""
        return self._as_graph(b, self.add_operators(b, inputs))

    def _as_graph(self, b: ImportBuilder, outputs: Mapping[str, tuple[Value, str]]) -> Translation:
        results = _computed(b, {name: value for name, (value, _) in outputs.items()})
        b.reads(self.files)
        graph = Graph(b.inputs, prune(b.finish(results)).nodes, results)
        checks = find_index_checks(graph, b.checked, {value: name for name, value in b.inputs.items()})
        return Translation(b.as_source(graph), {name: type for name, (_, type) in outputs.items()}, checks)


def _computed(b: IRBuilder, outputs: Mapping[str, Value]) -> dict[str, Value]:
    """An input or a constant cannot be an output in WebNN, so it goes through an operator that changes nothing."""
    made = {value for node in b.nodes for value in node.outputs}

    def computed(value: Value) -> Value:
        if value in made or 0 in value.shape:
            return value
        x = b.operand(value)
        return (b.cast(x, value.data_type) if value.data_type in data_types.NIBBLES else b.identity(x))._value

    return {name: computed(value) for name, value in outputs.items()}
