"""Lowers one node to the builder, and works out what is known of its results."""

from collections.abc import Container, Iterable, Sequence
from dataclasses import replace

import onnx
from onnx import numpy_helper

from ...ir import data_types, dims
from ...ir.dims import Dim
from ...ir.graph import Value
from ...ops import MLOperand
from ...passes.optimize.folding import Folder
from . import operators, shape_arithmetic, structure
from .node import OnnxNode, Result, TooLarge, Unsupported, empty_tensor
from .tensors import MAX_MADE_CONSTANT_BYTES, Tensor, type_name, type_proto

# These take an empty input as it is. Any other node has to have an empty result for one, or a rule of its own.
_TAKE_EMPTY_INPUTS = frozenset(
    {"CastLike", "Concat", "Identity", "Pad", "Shape", "Size", "Split", "ScatterND", *operators.sequences.OPERATORS}
)
_INDEXING = ("Gather", "Scatter", "EmbedLayerNormalization")
# Of a contributed operator, these may go unread without changing its result.
_IDLE_ATTRIBUTES = {"activation_gamma", "kernel_shape", "mask_index_type", "num_heads", "opset"}


class Lowerer:
    def __init__(self, has_names: bool) -> None:
        self._has_names = has_names
        self._folder = Folder()
        self._constants: dict[Value, Value] = {}

    def lower(self, n: OnnxNode, proto: onnx.NodeProto, needed: Container[str]) -> Sequence[Tensor | None]:
        """Raises `Unsupported` or `Inexpressible` for what WebNN lacks."""
        op = structure.qualified(proto)
        if not proto.domain and (known := shape_arithmetic.evaluate(n)) is not None:
            return [known]
        if n.has(0) and op not in _TAKE_EMPTY_INPUTS and (empty := _empty_results(n, proto)) is not None:
            return empty
        start = len(n.b.nodes)
        made = operators.LOWERINGS[op](n)
        # These operators gain attributes with no change of version. Attention has its own checks, and more cases.
        if "." in op and "Attention" not in op and (ignored := n.unread - _IDLE_ATTRIBUTES):
            raise Unsupported(f"with {', '.join(sorted(ignored))}")
        if n.op.startswith(_INDEXING):
            n.b.check_indices(start)
        # What the new nodes make of constants is worked out too, in case a shape depends on it.
        for node in n.b.nodes[start:]:
            folded = self._folder.fold(node.with_inputs(tuple(self._constants.get(v, v) for v in node.inputs)))
            self._constants.update(zip(node.outputs, folded or ()))
        listed = [made] if isinstance(made, MLOperand | Tensor) else made
        results = [None if result is None else self._tensor(n, result) for result in listed]
        for index, name in enumerate(proto.output):
            # Exporters name optional outputs that nothing reads, so only one that is read is in the way.
            if name in needed and not any(results[index : index + 1]):
                raise Unsupported(f"with its output {index}")
        return results

    def may_fold_given_numbers(self, n: OnnxNode) -> bool:
        """Shape arithmetic that the graph cannot do, such as in float64, is done at import for each shape."""
        tensors = [tensor for tensor in n.inputs if tensor is not None]
        return (
            self._has_names
            and n.op in shape_arithmetic.EVALUATORS
            and all(tensor.decided_by == frozenset() for tensor in tensors)
            and not all(tensor.is_constant for tensor in tensors)
        )

    def _tensor(self, n: OnnxNode, result: Result) -> Tensor:
        if isinstance(result, MLOperand):
            data = n.inputs[1 if n.op == "Where" else 0] if n.inputs else None
            is_bool = result.data_type == "uint8" and (
                n.op in shape_arithmetic.PREDICATES or (data is not None and data.type == "bool")
            )
            result = Tensor("bool" if is_bool else result.data_type, result.shape, operand=result)
        if result.operand is None:
            return result
        sources = [tensor.decided_by for tensor in n.inputs if tensor is not None]
        is_arithmetic = n.op in shape_arithmetic.EVALUATORS or n.op in ("Clip", "Split")
        follows = None not in sources and (is_arithmetic or not any(sources))
        value = self._constants.get(result.operand._value, result.operand._value)
        if follows and not any(sources):
            check_constant_size(value.shape, data_types.STORAGE[value.data_type].itemsize, filter(None, n.inputs))
        return replace(
            result, weight=value.weight, decided_by=frozenset().union(*filter(None, sources)) if follows else None
        )


def check_constant_size(shape: Sequence[Dim | None], item_size: int, read: Iterable[Tensor]) -> None:
    """A few bytes of a file can ask for any amount of memory. What only converts a weight is as large as it is."""
    count = dims.product(size or 0 for size in shape)
    is_large = isinstance(count, int) and count * item_size > MAX_MADE_CONSTANT_BYTES
    if is_large and dims.exceeds(count, dims.total(dims.product(tensor.shape) for tensor in read)):
        raise TooLarge(f"that makes a constant of over {MAX_MADE_CONSTANT_BYTES >> 30} GiB")


def _empty_results(n: OnnxNode, proto: onnx.NodeProto) -> list[Tensor] | None:
    """The results of a node that reads an empty tensor, if ONNX's own shape inference finds them all empty."""
    given = {name: tensor for name, tensor in zip(proto.input, n.inputs) if tensor is not None}
    if not any(tensor.is_empty for tensor in given.values()) or not (schema := structure.schema_of(proto, n.opset)):
        return None
    known = {name: tensor.numbers() for name, tensor in given.items() if len(tensor.shape) <= 1}
    data = {name: numpy_helper.from_array(a) for name, a in known.items() if a is not None and a.size <= 64}
    try:
        inferred = onnx.shape_inference.infer_node_outputs(
            schema, proto, {name: type_proto(t) for name, t in given.items()}, data
        )
    except onnx.shape_inference.InferenceError:
        return None
    sizes = {str(size): size for tensor in given.values() for size in tensor.shape}
    results = []
    for name in filter(None, proto.output):
        found = inferred.get(name, onnx.TypeProto()).tensor_type
        shape = [dim.dim_value if dim.HasField("dim_value") else sizes.get(dim.dim_param) for dim in found.shape.dim]
        if 0 not in shape or None in shape:
            return None
        results.append(empty_tensor(type_name(found.elem_type), tuple(size for size in shape if size is not None)))
    return results
