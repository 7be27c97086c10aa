"""The ways of translating an ONNX file: for all shapes, for one, or into a user's graph."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ...errors import NotSupportedError, OperationError
from ...ir import arrays, data_types, dims
from ...ir.data_types import Array
from ...ir.dims import Shape
from ...ir.graph import Graph, Value
from ...ops import Builder, MLOperand
from ...ops.call import Call
from ...passes.optimize.dead_code import prune
from .file import Declared, OnnxFile, read_file
from .node import NeedsValues, as_operand, empty_tensor
from .tensors import Tensor, inner_type
from .translate import translate

# An input larger than this is data. A shape that follows from it would cost a build at every run.
MAX_DECIDING_ELEMENTS = 64


class Translation(NamedTuple):
    builder: Builder
    graph: Graph
    outputs: Mapping[str, Tensor]


class Source:
    def __init__(self, file: OnnxFile, fixed: Mapping[str, int]) -> None:
        self.path, self.files = file.path, file.files
        self.cut_inputs = file.cut_inputs
        self.chosen_outputs = file.chosen_outputs
        self._file = file
        self.fixed = fixed
        self._deciding: frozenset[str] = frozenset()
        self.inputs = {name: self._with_fixed(declared) for name, declared in file.inputs.items()}
        self._shapes = {
            name: tuple(
                size if isinstance(size, int) else dims.named(size or f"{name}[{axis}]")
                for axis, size in enumerate(declared.shape or ())
            )
            for name, declared in self.inputs.items()
        }
        self._has_names = any(dims.names_in(size) for shape in self._shapes.values() for size in shape)

    @classmethod
    def read(cls, path: Path, outputs: Sequence[str] | None) -> Source:
        return cls(read_file(path, outputs), {})

    def with_dims(self, sizes: Mapping[str, int] | None) -> Source:
        if sizes is None:
            return self
        call = Call(None, "dims", "")
        if not isinstance(sizes, Mapping):
            call.fail(f"expected a dict from names to sizes; got {sizes!r}")
        names = {
            size for declared in self._file.inputs.values() for size in declared.shape or () if isinstance(size, str)
        }
        if unknown := [name for name in sizes if name not in names]:
            call.fail(f"{self.path.name} has the named dimensions {sorted(names)}; got {unknown}")
        return Source(
            self._file, {**self.fixed, **{name: call.check_integer(name, size) for name, size in sizes.items()}}
        )

    def try_in_general(self, builder: Builder) -> tuple[Translation | None, str]:
        """A translation for every size of the named dimensions, or else why there is none."""
        if unranked := [
            name
            for name, declared in self.inputs.items()
            if declared.shape is None and inner_type(declared.type) in data_types.ALL
        ]:
            return None, f"the inputs {unranked} have no declared rank"
        try:
            return self._translate(builder, self._shapes, {}), ""
        except NeedsValues as needed:
            self._deciding |= needed.inputs
            return None, f"the values of the inputs {sorted(needed.inputs)} decide shapes"
        except TypeError as error:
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

    def translate_for(self, builder: Builder, inputs: Mapping[str, Array], keep_names: bool = False) -> Translation:
        """A translation for the values of the inputs that decide shapes and, unless `keep_names`, for these shapes."""
        while True:
            values = {name: inputs[name] for name in self._deciding}
            shapes = {
                name: self._shapes[name] if keep_names and name not in values else array.shape
                for name, array in inputs.items()
            }
            try:
                return self._translate(builder, shapes, values)
            except NeedsValues as needed:
                self._deciding |= needed.inputs
                builder._reset()

    def apply(self, builder: Builder, inputs: Mapping[str, MLOperand]) -> dict[str, MLOperand]:
        tensors = {}
        for name, (type, shape) in self.inputs.items():
            call = builder._call("apply", self.path.name)
            value = call.operand(
                f"input {name!r}", inputs[name], (inner_type(type),), rank=None if shape is None else len(shape)
            )
            if any(isinstance(a, int) and call.differ(a, b) for a, b in zip(shape or (), value.shape)):
                call.fail(f"input {name!r} must have the shape {list(shape or ())}; got {list(value.shape)}")
            call.record_conditions()
            tensors[name] = Tensor(
                type, value.shape, weight=value.weight, operand=inputs[name], decided_by=_deciding(name, value)
            )
        try:
            outputs = translate(self._file, builder, tensors)
        except NeedsValues as needed:
            raise TypeError(
                f"apply: the inputs {sorted(needed.inputs)} decide shapes, so they must be constants"
            ) from None
        if empty := [name for name, tensor in outputs.items() if tensor.is_empty]:
            raise NotSupportedError(f"apply: the outputs {empty} are empty, which an operand cannot be")
        # Through identity, because an input or a constant cannot be an output of the user's graph.
        return {name: _computed(builder, as_operand(builder, tensor)) for name, tensor in outputs.items()}

    def describe_outputs(self, translation: Translation | None) -> dict[str, tuple[tuple[int | str | None, ...], str]]:
        described = {}
        for name, declared in self._file.outputs.items():
            type, shape = self._with_fixed(declared or Declared("untyped", None))
            if translation is not None:
                found = translation.outputs[name]
                type, inferred = found.type, [size if isinstance(size, int) else str(size) for size in found.shape]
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

    def _translate(self, builder: Builder, shapes: Mapping[str, Shape], values: Mapping[str, Array]) -> Translation:
        tensors = {}
        for name, shape in shapes.items():
            type = self.inputs[name].type
            if inner_type(type) not in data_types.ALL:
                tensors[name] = Tensor(type, shape, decided_by=None)
            elif 0 in shape:
                builder._inputs[name], tensors[name] = Value(shape, inner_type(type)), empty_tensor(type, shape)
            elif name in values:
                builder._inputs[name] = Value(shape, inner_type(type))
                tensors[name] = Tensor.known(values[name].astype(bool if type == "bool" else values[name].dtype), type)
            else:
                builder._inputs[name] = value = Value(shape, inner_type(type))
                tensors[name] = Tensor(type, shape, operand=builder._operand(value), decided_by=_deciding(name, value))
        outputs = translate(self._file, builder, tensors)
        results = {
            name: Value(tensor.shape, inner_type(tensor.type))
            if tensor.is_empty
            else _computed(builder, as_operand(builder, tensor))._value
            for name, tensor in outputs.items()
        }
        live = prune(Graph(builder._inputs, builder._nodes, results))
        return Translation(builder, Graph(builder._inputs, live.nodes, results), outputs)


def _deciding(name: str, value: Value) -> frozenset[str] | None:
    if value.weight is not None:
        return frozenset()
    count = dims.product(value.shape)
    small = count <= MAX_DECIDING_ELEMENTS if isinstance(count, int) else value.rank == 1
    return frozenset([name]) if small else None


def _computed(builder: Builder, operand: MLOperand) -> MLOperand:
    value = operand._value
    if value.weight is None and value not in builder._inputs.values():
        return operand
    return (
        builder.cast(operand, value.data_type) if value.data_type in data_types.NIBBLES else builder.identity(operand)
    )
