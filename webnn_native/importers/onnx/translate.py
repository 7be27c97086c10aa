"""Walks an ONNX model, and adds its nodes to a builder."""

from collections import ChainMap
from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import onnx
from onnx import helper, numpy_helper

from ...errors import NotSupportedError, OperationError
from ...ir import data_types, dims
from ...ir.graph import Value
from ...ops import MLOperand
from ...ops.call import Inexpressible
from ...ops.ir_builder import IRBuilder
from ...passes.optimize.folding import Folder
from ..source import NeedsValues, inner_type
from . import host, operators, structure
from .file import OnnxFile
from .node import Invalid, OnnxNode, Result, Unsupported, empty_tensor
from .tensors import Tensor, element_type, read_tensor, type_name

MAX_MADE_CONSTANT_BYTES = 2 << 30

# These take an empty input as it is. Any other node has to have an empty result for one.
_TAKE_EMPTY_INPUTS = frozenset({"CastLike", "Concat", "Identity", "Pad", "Shape", "Size", "Split", "ScatterND"})


class _Scope(NamedTuple):
    tensors: MutableMapping[str, Tensor | None]  # None for what follows from a node that is in the way.
    needed: set[str]
    opsets: Mapping[str, int]
    attributes: Mapping[str, onnx.AttributeProto]
    label: str  # That of the node being inlined, if any.
    depth: int


def translate(file: OnnxFile, b: IRBuilder, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The model's outputs.

    Raises `NeedsValues` if inputs that decide shapes have to be given as known tensors, and `NeedsNumber` or another
    `ValidationError` if the named dimensions cannot be followed.
    """
    translator = _Translator(file, b, any(dims.names_in(size) for t in inputs.values() for size in t.shape))
    scope = _Scope({**file.initializers, **inputs}, file.needed, file.opsets, {}, "", 0)
    try:
        translator.run(file.nodes, scope)
    finally:
        b.label = ""
    outputs = {name: tensor for name in file.outputs if (tensor := scope.tensors[name]) is not None}
    for kind, tensors in (("input", inputs), ("output", outputs)):
        for name, tensor in tensors.items():
            if inner_type(tensor.type) not in data_types.ALL:
                translator.obstacles.setdefault(f"an {kind} of {tensor.type}", []).append(name)
    if translator.obstacles:
        listed = (f"{what} ({len(names)}, such as {names[0]!r})" for what, names in translator.obstacles.items())
        raise NotSupportedError(f"{file.path} uses what WebNN cannot express: {'; '.join(listed)}")
    if translator.deciding_inputs:
        raise NeedsValues(frozenset(translator.deciding_inputs))
    return outputs


class _Translator:
    def __init__(self, file: OnnxFile, b: IRBuilder, has_names: bool) -> None:
        self.obstacles: dict[str, list[str]] = {}
        self.deciding_inputs: set[str] = set()
        self._file = file
        self._b = b
        self._has_names = has_names
        self._folder = Folder()
        self._constants: dict[Value, Value] = {}

    def run(self, nodes: Iterable[onnx.NodeProto], scope: _Scope) -> None:
        if scope.depth > 2 * structure.MAX_NESTING:
            raise OperationError(f"cannot read {self._file.path}: its functions and branches nest too deep")
        for proto in nodes:
            proto = structure.with_attributes(proto, scope.attributes)
            own_label = proto.name or next(iter(proto.output), "")
            label = f"{scope.label}/{own_label}" if scope.label and proto.name else scope.label or own_label
            results: Sequence[Tensor | None] = ()
            try:
                results = self._node(proto, scope, label)
            except NeedsValues as needed:
                self.deciding_inputs |= needed.inputs
            except (Unsupported, Inexpressible) as obstacle:
                detail = f"where {obstacle.problem}" if isinstance(obstacle, Inexpressible) else obstacle
                self.obstacles.setdefault(f"{_qualified(proto)} {detail}".strip(), []).append(label)
            except dims.NeedsNumber as error:
                raise (error if scope.depth else dims.NeedsNumber(f"{proto.op_type} [{label}]: {error}")) from None
            except MemoryError:
                raise OperationError(
                    f"{self._file.path}: the {proto.op_type} node {label!r} needs more memory than there is"
                ) from None
            except (Invalid, onnx.checker.ValidationError, ArithmeticError, LookupError, ValueError) as error:
                cause = str(error).partition("\n")[0]
                raise OperationError(
                    f"{self._file.path}: the {proto.op_type} node {label!r} is invalid: {cause}"
                ) from error
            for index, name in enumerate(proto.output):
                scope.tensors[name] = results[index] if index < len(results) else None

    def _node(self, proto: onnx.NodeProto, scope: _Scope, label: str) -> Sequence[Tensor | None]:
        op, opset = _qualified(proto), scope.opsets.get(structure.domain_of(proto.domain), 1)
        function = self._file.functions.get(structure.function_key(proto))
        schema = None if function else structure.schema_of(proto, opset)
        inlines = schema is not None and (schema.has_function or schema.has_context_dependent_function)
        if not (function or inlines or op in operators.LOWERINGS or op == "If"):
            raise Unsupported
        if missing := [name for name in proto.input if name and name not in scope.tensors]:
            raise Invalid(f"nothing computes its inputs {missing}")
        inputs = [scope.tensors[name] if name else None for name in proto.input]
        if any(name and tensor is None for name, tensor in zip(proto.input, inputs)):
            return ()
        if function is not None:
            return self._inline(function, proto, inputs, scope, label)
        if schema is not None and op != "If":
            _check_against_schema(proto, opset)
        self._b.label = label
        n = OnnxNode(self._b, proto, inputs, opset, self._file.path)
        if op == "If":
            return self._branch(n, scope)
        if op not in operators.LOWERINGS:
            body = structure.standard_body(proto, opset, [_type_proto(tensor) for tensor in inputs])
            if body is None:
                raise Unsupported("with these types and attributes")
            return self._inline(body, proto, inputs, scope, label)
        if not proto.domain and (known := host.evaluate(n)) is not None:
            return [known]
        if inputs and inputs[0] is not None and op not in _TAKE_EMPTY_INPUTS:
            empty = _empty_results(n, proto, schema)
            if empty is not None:
                return empty
        try:
            results = self._lower(n, op)
        except (Unsupported, Inexpressible):
            if self._may_fold_given_numbers(n):
                raise dims.NeedsNumber("it works on shapes in a way that cannot be followed") from None
            raise
        for index, name in enumerate(proto.output):
            # Exporters name optional outputs that nothing reads, so only one that is read is in the way.
            if name in scope.needed and not any(results[index : index + 1]):
                raise Unsupported(f"with its output {index}")
        return results

    def _may_fold_given_numbers(self, n: OnnxNode) -> bool:
        """Shape arithmetic that the graph cannot do, such as in float64, is done at import for each shape."""
        tensors = [tensor for tensor in n.inputs if tensor is not None]
        return (
            self._has_names
            and n.op in host.EVALUATORS
            and all(tensor.decided_by == frozenset() for tensor in tensors)
            and any((values := tensor.values()) is None or values.dtype == object for tensor in tensors)
        )

    def _lower(self, n: OnnxNode, op: str) -> list[Tensor | None]:
        start = len(self._b.nodes)
        made = operators.LOWERINGS[op](n)
        # What the new nodes make of constants is worked out too, in case a shape depends on it.
        for node in self._b.nodes[start:]:
            folded = self._folder.fold(node.with_inputs(tuple(self._constants.get(v, v) for v in node.inputs)))
            self._constants.update(zip(node.outputs, folded or ()))
        results = [made] if isinstance(made, MLOperand | Tensor) else made
        return [None if result is None else self._tensor(n, result) for result in results]

    def _tensor(self, n: OnnxNode, result: Result) -> Tensor:
        if isinstance(result, MLOperand):
            data = n.inputs[1 if n.op == "Where" else 0] if n.inputs else None
            is_bool = result.data_type == "uint8" and (
                n.op in host.PREDICATES or (data is not None and data.type == "bool")
            )
            result = Tensor("bool" if is_bool else result.data_type, result.shape, operand=result)
        if result.operand is None:
            return result
        sources = [tensor.decided_by for tensor in n.inputs if tensor is not None]
        follows = None not in sources and (n.op in host.EVALUATORS or n.op in ("Clip", "Split") or not any(sources))
        value = self._constants.get(result.operand._value, result.operand._value)
        if follows and not any(sources):
            _check_constant_size(n, value)
        return replace(
            result, weight=value.weight, decided_by=frozenset().union(*filter(None, sources)) if follows else None
        )

    def _branch(self, n: OnnxNode, scope: _Scope) -> list[Tensor | None]:
        if n.tensor(0).decided_by is None:
            raise Unsupported("with a condition that depends on data")
        graph = n.attribute("then_branch" if n.numbers(0).item() else "else_branch")
        own: dict[str, Tensor | None] = {proto.name: read_tensor(proto, self._file.path) for proto in graph.initializer}
        names = [info.name for info in graph.output]
        nodes, needed = structure.live_nodes(graph.node, names)
        inner = scope._replace(tensors=ChainMap(own, scope.tensors), needed=needed, depth=scope.depth + 1)
        self.run(nodes, inner)
        return [inner.tensors[name] for name in names]

    def _inline(
        self, body: onnx.FunctionProto, call: onnx.NodeProto, inputs: Sequence[Tensor | None], scope: _Scope, label: str
    ) -> list[Tensor | None]:
        given = {name: tensor for name, tensor in zip(body.input, inputs) if tensor is not None}
        omitted = set(body.input) - set(given)
        wanted = [formal for formal, actual in zip(body.output, call.output) if actual]
        nodes, needed = structure.live_nodes(body.node, wanted)
        inner = _Scope(
            {**given},
            needed,
            {**scope.opsets, **{structure.domain_of(entry.domain): entry.version for entry in body.opset_import}},
            {attribute.name: attribute for attribute in (*body.attribute_proto, *call.attribute)},
            label,
            scope.depth + 1,
        )
        self.run((structure.without_inputs(node, omitted) for node in nodes), inner)
        return [inner.tensors[name] if name in wanted else None for name in body.output]


def _qualified(proto: onnx.NodeProto) -> str:
    return f"{proto.domain}.{proto.op_type}" if structure.domain_of(proto.domain) else proto.op_type


def _check_against_schema(proto: onnx.NodeProto, opset: int) -> None:
    """Check the number of inputs and the types of the attributes, so that no lowering has to."""
    # The checker would look for a tensor's data file in the working directory, and refuses the deprecated Upsample.
    if proto.domain or proto.op_type in ("Constant", "ConstantOfShape", "Scatter", "Upsample"):
        return
    context = onnx.checker.C.CheckerContext()
    context.ir_version, context.opset_imports = onnx.IR_VERSION, {"": opset}
    onnx.checker.check_node(proto, context)


def _check_constant_size(n: OnnxNode, result: Value) -> None:
    """A few bytes of a file can ask for any amount of memory. What only converts a weight is as large as it is."""
    count = dims.product(result.shape)
    if isinstance(count, int) and result.nbytes > MAX_MADE_CONSTANT_BYTES:
        read = sum(dims.product(tensor.shape) for tensor in n.inputs if tensor is not None)
        if dims.exceeds(count, read):
            raise Unsupported(f"that makes a constant of over {MAX_MADE_CONSTANT_BYTES >> 30} GiB")


def _type_proto(tensor: Tensor | None) -> onnx.TypeProto:
    if tensor is None:
        return onnx.TypeProto()
    shape = [size if isinstance(size, int) else str(size) for size in tensor.shape]
    return helper.make_tensor_type_proto(element_type(tensor.type), shape)


def _empty_results(n: OnnxNode, proto: onnx.NodeProto, schema: Any) -> list[Tensor] | None:
    """The results of a node that reads an empty tensor, if ONNX's own shape inference finds them all empty."""
    given = {name: tensor for name, tensor in zip(proto.input, n.inputs) if tensor is not None}
    if schema is None or not any(tensor.is_empty for tensor in given.values()):
        return None
    known = {name: tensor.values() for name, tensor in given.items() if len(tensor.shape) <= 1}
    data = {
        name: numpy_helper.from_array(a)
        for name, a in known.items()
        if a is not None and a.dtype != object and a.size <= 64
    }
    try:
        inferred = onnx.shape_inference.infer_node_outputs(
            schema, proto, {name: _type_proto(t) for name, t in given.items()}, data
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
