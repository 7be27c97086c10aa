"""What a session says about its model, in ONNX Runtime's terms."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ..importers.onnx.header import Header, declared_shape
from ..signature import MLOperandDescriptor

if TYPE_CHECKING:
    import onnx

_NO_VERSION = 2**63 - 1  # What ONNX Runtime reports for a model that has none.


@dataclass(frozen=True, repr=False)
class NodeArg:
    """An input or an output. Its `type` is a string such as `"tensor(float)"`."""

    name: str
    type: str
    _shape: tuple[int | str | None, ...]

    @property
    def shape(self) -> list[int | str | None]:
        """A new list, since clients write their own sizes into it."""
        return list(self._shape)

    def __repr__(self) -> str:
        return f"NodeArg(name={self.name!r}, type={self.type!r}, shape={self.shape})"


@dataclass
class ModelMetadata:
    custom_metadata_map: dict[str, str]
    description: str
    domain: str
    graph_description: str
    graph_name: str
    producer_name: str
    version: int


def node_args(
    descriptors: Iterable[tuple[str, MLOperandDescriptor]], header: Header, names: Collection[object]
) -> list[NodeArg]:
    """`names` has the dimensions of the model's inputs. Any other name is one that the file gives, or is left out."""

    def shape_of(name: str, found: MLOperandDescriptor) -> list[int | str | None]:
        ours = [size if isinstance(size, int) or size in names else None for size in found.shape]
        written = declared_shape(header.types.get(name, b""))
        if written is None or (ours and len(ours) != len(written)):
            return ours
        # Clients take a written name, even "?", for a dynamic dimension, and size their buffers by a written number.
        return [a if isinstance(a, int) or b is None else b for a, b in zip(ours or [None] * len(written), written)]

    def type_of(name: str, data_type: str) -> str:
        if data_type not in ("sequence", "map", "optional", "sparse_tensor"):
            return tensor_type(data_type)
        import onnx

        return _type_string(onnx.TypeProto.FromString(header.types[name]))

    return [NodeArg(name, type_of(name, found.data_type), (*shape_of(name, found),)) for name, found in descriptors]


def fills_in_names(args: Iterable[NodeArg], header: Header) -> bool:
    """Whether any has a number for a dimension that the file gives a name."""
    pairs = (pair for arg in args for pair in zip(arg.shape, declared_shape(header.types.get(arg.name, b"")) or ()))
    return any(isinstance(ours, int) and isinstance(written, str) for ours, written in pairs)


def model_metadata(metadata: dict[str, str], header: Header) -> ModelMetadata:
    return ModelMetadata(
        metadata,
        header.description,
        header.domain,
        header.graph_description,
        header.graph_name,
        header.producer_name,
        _NO_VERSION if header.version is None else header.version,
    )


def tensor_type(data_type: str) -> str:
    """For NumPy's name of a type."""
    name = {"float32": "float", "float64": "double"}.get(data_type, data_type.replace("_", ""))
    return f"tensor({name})"


def _type_string(found: onnx.TypeProto) -> str:
    import onnx

    def element(number: int) -> str:
        return onnx.TensorProto.DataType.Name(number).lower()

    match found.WhichOneof("value"):
        case "sequence_type":
            return f"seq({_type_string(found.sequence_type.elem_type)})"
        case "map_type":
            return f"map({element(found.map_type.key_type)},{_type_string(found.map_type.value_type)})"
        case "optional_type":
            return f"optional({_type_string(found.optional_type.elem_type)})"
        case "sparse_tensor_type":
            return f"sparse_tensor({element(found.sparse_tensor_type.elem_type)})"
    return f"tensor({element(found.tensor_type.elem_type)})"
