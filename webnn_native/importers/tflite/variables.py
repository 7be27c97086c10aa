"""Finds the variables that a signature uses, before it is translated, since each is an input and an output."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

from .file import Operator, Signature, Subgraph, TfliteFile
from .flatbuffer import Damaged
from .tensors import StoredTensor

MAX_NESTING = 16
LSTM_STATES = (18, 19)  # Among the operator's inputs.


class Key(NamedTuple):
    """Names a variable in every subgraph."""

    name: str
    container: str | int  # A number stands for one of the file's tensors, which an LSTM updates in place.


_Handles: TypeAlias = dict[int, Key]


def key_of_handle(operator: Operator) -> Key:
    return Key(operator.options.get("shared_name", ""), operator.options.get("container", ""))


def key_of_tensor(tensor: StoredTensor) -> Key:
    return Key(tensor.name, id(tensor))


def called_subgraph(file: TfliteFile, index: int, depth: int) -> Subgraph:
    if not 0 <= index < len(file.subgraphs) or depth >= MAX_NESTING:
        raise Damaged(f"the subgraph {index} is missing, or is nested over {MAX_NESTING} deep")
    return file.subgraphs[index]


class Usage:
    """Follows handles into the subgraphs that they are passed to. The translator refuses any that this loses."""

    def __init__(self, file: TfliteFile, signature: Signature) -> None:
        # Each with the tensor that it is first assigned from, or read into.
        self.assigned: dict[Key, StoredTensor] = {}
        self.read: dict[Key, StoredTensor] = {}
        self.read_first: set[Key] = set()
        self._file = file
        self._seen: set[tuple[int, tuple[tuple[int, Key], ...]]] = set()
        subgraph = file.subgraphs[signature.subgraph]
        self._visit(subgraph, subgraph.run_for(signature.outputs.values(), is_called=False), {}, 0)

    def _visit(self, subgraph: Subgraph, operators: Sequence[Operator], handles: _Handles, depth: int) -> None:
        for operator in operators:
            inputs, outputs = operator.inputs, operator.outputs
            key = handles.get(inputs[0]) if inputs else None
            if operator.code == "VAR_HANDLE":
                handles.update(dict.fromkeys(outputs, key_of_handle(operator)))
            elif operator.code == "ASSIGN_VARIABLE" and key:
                self.assigned.setdefault(key, subgraph.tensors[inputs[-1]])
            elif operator.code == "READ_VARIABLE" and key:
                self.read.setdefault(key, subgraph.tensors[outputs[0]])
                self.read_first.update({key} - self.assigned.keys())
            elif operator.code == "UNIDIRECTIONAL_SEQUENCE_LSTM":
                states = (subgraph.tensors[inputs[at]] for at in LSTM_STATES if at < len(inputs) and inputs[at] >= 0)
                self.assigned.update((key_of_tensor(state), state) for state in states if state.is_variable)
            arguments = inputs[operator.code == "IF" :]
            passed = {place: handles[index] for place, index in enumerate(arguments) if index in handles}
            for index in operator.called():
                self._call(index, passed, depth)
            if operator.code == "WHILE":
                handles.update((index, passed[place]) for place, index in enumerate(outputs) if place in passed)

    def _call(self, index: int, passed: Mapping[int, Key], depth: int) -> None:
        if (call := (index, tuple(passed.items()))) not in self._seen:
            self._seen.add(call)
            subgraph = called_subgraph(self._file, index, depth)
            handles = {tensor: passed[place] for place, tensor in enumerate(subgraph.inputs) if place in passed}
            self._visit(subgraph, subgraph.run_for(subgraph.outputs, is_called=True), handles, depth + 1)
