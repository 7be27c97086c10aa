"""A `.tflite` file: its subgraphs, and the signature that is to be run."""

import contextlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ... import _native
from ...errors import OperationError
from ...ir.data_types import FLOATS, Array
from ..formats import why_unreadable
from . import schema
from .flatbuffer import Bytes, Damaged, Table
from .tensors import StoredTensor, read_tensor

_DEFAULT_SIGNATURE = "serving_default"
_SCHEMA_VERSION = 3
_MAX_METADATA_BYTES = 16 << 20
_HYBRID = ("CONV", "CONV_2D", "EMBEDDING_LOOKUP", "FULLY_CONNECTED", "LSTM")  # How their codes end.
_CALLED = {"IF": ("then", "else"), "STABLEHLO_COMPOSITE": ("decomposition",), "WHILE": ("cond", "body")}


def custom_code(name: str) -> str:
    return f"the custom operator {name!r}"


class Operator(NamedTuple):
    code: str
    inputs: tuple[int, ...]  # Tensors of its subgraph. One that is left out is -1.
    outputs: tuple[int, ...]
    options: Mapping[str, Any]  # Those that the file has. The schema's default is 0 for nearly all.
    assigns: bool = False  # Whether it, or a subgraph that it calls, assigns a variable.
    reads: bool = False  # The same for reading one.

    def called(self) -> list[int]:
        """The subgraphs that it runs each time."""
        return [self.options.get(f"{role}_subgraph_index", 0) for role in _CALLED.get(self.code, ())]


class Subgraph(NamedTuple):
    tensors: Sequence[StoredTensor]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    operators: Sequence[Operator]

    def needed_for(self, outputs: Iterable[int], with_assignments: bool = False) -> tuple[list[Operator], set[int]]:
        """The operators and the tensors that `outputs` depend on."""
        needed, live = set(outputs), []
        for operator in reversed(self.operators):
            if not needed.isdisjoint(operator.outputs) or (with_assignments and operator.assigns):
                live.append(operator)
                needed.update(operator.inputs)
        return live[::-1], needed

    def run_for(self, outputs: Collection[int], is_called: bool) -> list[Operator]:
        """The operators that have to run. Assignments do, unless no variable bears on a model's outputs."""
        live = self.needed_for(outputs, is_called)[0]
        return self.needed_for(outputs, True)[0] if any(operator.reads for operator in live) else live

    def label_of(self, operator: Operator) -> str:
        return next((self.tensors[index].name for index in (*operator.outputs, *operator.inputs[::-1])), "")


class Signature(NamedTuple):
    """A way into the model: a subgraph, and names for its tensors."""

    key: str
    subgraph: int
    inputs: Mapping[str, int]
    outputs: Mapping[str, int]


class TfliteFile(NamedTuple):
    path: Path
    subgraphs: Sequence[Subgraph]
    signatures: Sequence[Signature]  # The default one first.
    metadata: Mapping[str, str]

    def signature_for(self, chosen: Sequence[str] | None) -> Signature:
        """`chosen` has names of outputs or of any other tensors, or else it is one signature's key."""
        if chosen is None:
            return self.signatures[0]
        unknown = []
        for signature in self.signatures:
            names = {t.name: index for index, t in enumerate(self.subgraphs[signature.subgraph].tensors) if t.name}
            names.update(signature.outputs)
            unknown.append([name for name in chosen if name not in names])
            if not unknown[-1]:
                return signature._replace(outputs={name: names[name] for name in chosen})
        for signature in self.signatures:
            if signature.key and list(chosen) == [signature.key]:
                return signature
        keys = f"; its signatures are {[found.key for found in self.signatures]}" if len(self.signatures) > 1 else ""
        raise TypeError(f"outputs: {self.path} has no values named {min(unknown, key=len)}{keys}")


def read_file(path: Path, content: bytes | None) -> TfliteFile:
    """With `content`, there is no file, and `path` only names the model in messages."""
    try:
        view = memoryview(_native.map_file(path, 0, path.stat().st_size) if content is None else content)
    except (OSError, ValueError) as error:
        raise OperationError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error
    if (head := bytes(view[:64]))[4:8] != b"TFL3":
        wanted = "a TFLite model"
        raise OperationError(f"cannot read {path}: {why_unreadable(head, wanted) or f'it is not {wanted}'}")
    try:
        return _read(path, Bytes(np.frombuffer(view, np.uint8)))
    except Damaged as error:
        raise OperationError(f"cannot read {path}: it is damaged ({error})") from None


def _read(path: Path, data: Bytes) -> TfliteFile:
    model = data.root()
    if (version := model.number(0, "I")) != _SCHEMA_VERSION:
        raise Damaged(f"its schema version is {version}, not {_SCHEMA_VERSION}")
    # An offset of 1 is a converter's placeholder. Any other points past the flatbuffer, which is limited to 2 GiB.
    buffers = [
        data.span(found.number(1, "Q"), found.number(2, "Q")) if found.number(1, "Q") > 1 else found.view(0)
        for found in model.tables(4)
    ]
    codes = [_code(found) for found in model.tables(1)]
    subgraphs = _with_effects([_subgraph(found, codes, buffers) for found in model.tables(2)])
    if not subgraphs:
        raise Damaged("it has no graph")
    signatures = [_signature(found, subgraphs) for found in model.tables(7)] or [_unsigned(subgraphs[0])]
    signatures.sort(key=lambda signature: signature.key != _DEFAULT_SIGNATURE)
    if not signatures[0].outputs:
        raise Damaged("it has no outputs")
    metadata = {}
    for entry in model.tables(6):
        stored = buffers[_within([entry.number(1, "I")], buffers, "buffer")[0]]
        if stored.size <= _MAX_METADATA_BYTES:
            data.spend(stored.size)
            with contextlib.suppress(UnicodeDecodeError):  # Much of it is other flatbuffers, not text.
                if "\0" not in (text := stored.tobytes().rstrip(b"\0").decode()):
                    metadata[entry.text(0)] = text
    return TfliteFile(path, subgraphs, signatures, metadata)


def _with_effects(subgraphs: list[Subgraph]) -> list[Subgraph]:
    """Marks the operators that use variables, themselves or through any depth of calls."""
    callers = defaultdict[int | str, set[int]](set)  # Of each subgraph, and of each kind of operator.
    for index, subgraph in enumerate(subgraphs):
        for operator in subgraph.operators:
            callers[operator.code].add(index)
            for called in operator.called():
                callers[called].add(index)

    def reaching(code: str) -> set[int | str]:
        found: list[int | str] = [code]
        unvisited = dict(callers)
        for called in found:  # The list grows.
            found += unvisited.pop(called, ())
        return set(found)

    def marked(operator: Operator) -> Operator:
        uses = {operator.code, *operator.called()}
        return operator._replace(assigns=bool(uses & assigning), reads=bool(uses & reading))

    if "ASSIGN_VARIABLE" not in callers:
        return subgraphs
    assigning, reading = reaching("ASSIGN_VARIABLE"), reaching("READ_VARIABLE")
    return [subgraph._replace(operators=list(map(marked, subgraph.operators))) for subgraph in subgraphs]


def _within(indices: Iterable[int], items: Collection[object], what: str, lowest: int = 0) -> tuple[int, ...]:
    found = tuple(indices)
    if wrong := [index for index in found if not lowest <= index < len(items)]:
        raise Damaged(f"it refers to {what} {wrong[0]}, and has {len(items)}")
    return found


def _code(table: Table) -> str:
    number = max(table.number(0, "b"), table.number(3, "i"))  # Old files have only the first field, of one byte.
    name = schema.OPERATORS.get(number, f"operator {number}")
    return custom_code(table.text(1)) if name == "CUSTOM" else name


def _subgraph(table: Table, codes: Sequence[str], buffers: Sequence[Array]) -> Subgraph:
    tensors = [read_tensor(found, buffers) for found in table.tables(0)]
    for blocks in (tensor.blocks for tensor in tensors if tensor.blocks):
        _within([blocks.scales, max(blocks.zero_points, 0)], tensors, "tensor")
    operators = [
        Operator(
            codes[_within([found.number(0, "I")], codes, "operator code")[0]],
            _within(found.integers(1), tensors, "tensor", lowest=-1),
            _within(found.integers(2), tensors, "tensor"),
            _options(found),
        )
        for found in table.tables(3)
    ]
    operators = [_with_signed_weights(operator, tensors) for operator in operators]
    inputs, outputs = (_within(table.integers(slot), tensors, "tensor") for slot in (1, 2))
    return Subgraph(tensors, inputs, outputs, operators)


def _with_signed_weights(operator: Operator, tensors: list[StoredTensor]) -> Operator:
    """Between float activations, LiteRT's kernels read bytes as signed, with no zero point.

    TensorFlow 1 marked such weights as uint8. Each gets a twin in `tensors`, since other operators take it as marked.
    """
    if not (operator.code.endswith(_HYBRID) and operator.outputs and tensors[operator.outputs[0]].type in FLOATS):
        return operator
    inputs = list(operator.inputs)
    for place, index in enumerate(inputs):
        if not place or index < 0 or not (found := tensors[index]).data.size:
            continue
        if found.type == "uint8" or (found.type == "int8" and found.zero_points.any()):
            inputs[place] = len(tensors)
            tensors.append(replace(found, name="", type="int8", zero_points=np.zeros_like(found.zero_points)))
    return operator._replace(inputs=tuple(inputs))


def _options(operator: Table) -> dict[str, Any]:
    if operator.number(11, "B") == schema.COMPOSITE_OPTIONS and (table := operator.table(12)):
        return {"decomposition_subgraph_index": table.number(1, "i")}
    if (table := operator.table(4)) is None:
        return {"custom": operator.vector(5, "B").tobytes()} if operator.has(5) else {}
    fields = (field.partition(":") for field in schema.OPTIONS.get(operator.number(3, "B"), "").split())
    return {
        name: table.integers(slot) if form == "[" else table.text(slot) if form == "s" else table.number(slot, form)
        for slot, (name, _, form) in enumerate(fields)
        if form and table.has(slot)
    }


def _signature(table: Table, subgraphs: Sequence[Subgraph]) -> Signature:
    (index,) = _within([table.number(4, "I")], subgraphs, "subgraph")
    subgraph = subgraphs[index]

    def side(slot: int, order: Sequence[int]) -> dict[str, int]:
        named = {entry.text(0): entry.number(1, "I") for entry in table.tables(slot)}
        _within(named.values(), subgraph.tensors, "tensor")
        # A signature is sorted by name. The subgraph has the order that the model's author gave.
        places = {tensor: place for place, tensor in enumerate(order)}
        return dict(sorted(named.items(), key=lambda item: places.get(item[1], len(places))))

    return Signature(table.text(2), index, side(0, subgraph.inputs), side(1, subgraph.outputs))


def _unsigned(subgraph: Subgraph) -> Signature:
    def side(indices: Sequence[int], kind: str) -> dict[str, int]:
        named: dict[str, int] = {}
        for place, index in enumerate(indices):
            name = subgraph.tensors[index].name
            named[name if name and name not in named else f"{name or kind}_{place}"] = index
        return named

    return Signature("", 0, side(subgraph.inputs, "input"), side(subgraph.outputs, "output"))
