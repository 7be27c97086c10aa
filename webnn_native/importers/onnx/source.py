"""An ONNX file as a source."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from ...ir import data_types, dims
from ...ir.graph import Value
from ...ops.ir_builder import IRBuilder
from ..source import Source, inner_type
from .file import read_file
from .node import as_operand, empty_tensor
from .tensors import Tensor
from .translate import translate

# An input larger than this is data. A shape that follows from it would cost a build at every run.
MAX_DECIDING_ELEMENTS = 64


class OnnxSource(Source):
    def __init__(self, model: Path | bytes, outputs: Sequence[str] | None, name: str = "model.onnx") -> None:
        """`name` stands for a model from bytes in messages."""
        path, content = (model, None) if isinstance(model, Path) else (Path(name), model)
        self.file = file = read_file(path, outputs, content)
        super().__init__(
            path,
            file.files,
            file.inputs,
            file.outputs,
            metadata=file.metadata,
            cut_inputs=file.cut_inputs,
            chosen_outputs=file.chosen_outputs,
            content=content,
        )

    def add_operators(self, b: IRBuilder, inputs: Mapping[str, Value]) -> dict[str, tuple[Value, str]]:
        tensors = {name: _tensor(b, name, self.inputs[name].type, value) for name, value in inputs.items()}
        return {
            name: (Value(t.shape, inner_type(t.type)) if t.is_empty else as_operand(b, t)._value, t.type)
            for name, t in translate(self.file, b, tensors).items()
        }


def _tensor(b: IRBuilder, name: str, type: str, value: Value) -> Tensor:
    if inner_type(type) not in data_types.ALL:
        return Tensor(type, value.shape, decided_by=None)
    if 0 in value.shape:
        return empty_tensor(type, value.shape)
    if value.weight is not None:
        return Tensor(type, value.shape, weight=value.weight)
    count = dims.product(value.shape)
    may_decide = count <= MAX_DECIDING_ELEMENTS if isinstance(count, int) else value.rank == 1
    return Tensor(type, value.shape, operand=b.operand(value), decided_by=frozenset([name]) if may_decide else None)
