"""Keeps ONNX Runtime from dividing the least integer by -1, which kills the process."""

from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from .structure import all_graphs, domain_of, subgraphs

_TRAPPING = (TensorProto.INT32, TensorProto.INT64)
# The results of these are floats even where inference has lost track, as it does after another domain's operator.
_GIVE_FLOATS = frozenset({"Exp", "Log", "Sigmoid", "Softmax", "Softplus", "Sqrt", "Tanh"})

# What is known of a value: its type, or 0, and whether it may hold -1.
_Facts = Mapping[str, tuple[int, bool]]
_UNKNOWN = 0, True


def guard_divisions(model: onnx.ModelProto) -> None:
    """Wherever a divisor is -1, both operands change their signs first."""
    nodes = [*model.graph.node, *(node for function in model.functions for node in function.node)]
    nodes += [inner for node in nodes for body in subgraphs(node) for graph in all_graphs(body) for inner in graph.node]
    if not any(map(_is_division, nodes)):
        return
    _guard(model.graph, _facts(typed := onnx.shape_inference.infer_shapes(model).graph), typed.node)
    for function in model.functions:
        _guard(function, _facts(onnx.GraphProto(node=function.node)), list(function.node))


def _is_division(node: onnx.NodeProto) -> bool:
    return node.op_type in ("Div", "Mod") and not domain_of(node.domain)


def _facts(graph: onnx.GraphProto) -> _Facts:
    """Of its own values alone, since a graph beside it may have the same names."""
    types = {info.name: info.type.tensor_type.elem_type for info in (*graph.value_info, *graph.output)}
    facts = {tensor.name: _of_constant(tensor) for tensor in graph.initializer}
    facts |= {info.name: (info.type.tensor_type.elem_type, True) for info in graph.input}
    for node in graph.node:
        facts |= {name: (types.get(name, 0), node.op_type not in _GIVE_FLOATS) for name in node.output}
        if node.op_type == "Constant" and node.attribute and node.attribute[0].t.data_type:
            facts[node.output[0]] = _of_constant(node.attribute[0].t)
    return facts


def _of_constant(tensor: TensorProto) -> tuple[int, bool]:
    is_read = tensor.data_type in _TRAPPING and tensor.data_location != TensorProto.EXTERNAL
    return tensor.data_type, not is_read or bool((numpy_helper.to_array(tensor) == -1).any())


def _guard(body: onnx.GraphProto | onnx.FunctionProto, facts: _Facts, typed: Sequence[onnx.NodeProto]) -> None:
    """`typed` are the same nodes, with the types that were inferred in their subgraphs."""
    for index, (node, twin) in reversed(list(enumerate(zip(body.node, typed)))):
        for graph, typed_graph in zip(subgraphs(node), subgraphs(twin)):
            _guard(graph, ChainMap(_facts(typed_graph), facts), list(typed_graph.node))  # type: ignore[arg-type]
        if _is_division(node):
            (dividend_type, _), (divisor_type, may_trap) = (facts.get(name, _UNKNOWN) for name in node.input)
            if may_trap and (type := dividend_type or divisor_type) in (0, *_TRAPPING):
                for step in reversed(list(_with_safe_signs(node, type) if type else _for_any_type(node))):
                    body.node.insert(index, step)


def _with_safe_signs(node: onnx.NodeProto, type: int) -> Iterator[onnx.NodeProto]:
    """The nodes to go before a division, which is changed to read them."""
    minus_one, is_minus_one, one_there, two_there, sign, dividend, divisor, one = _names(node, 8)
    for name, number in ((minus_one, -1), (one, 1)):
        value = numpy_helper.from_array(np.array(number, helper.tensor_dtype_to_np_dtype(type)))
        yield helper.make_node("Constant", [], [name], value=value)
    yield helper.make_node("Equal", [node.input[1], minus_one], [is_minus_one])
    yield helper.make_node("Cast", [is_minus_one], [one_there], to=type)
    yield helper.make_node("Add", [one_there, one_there], [two_there])
    yield helper.make_node("Sub", [one, two_there], [sign])
    yield helper.make_node("Mul", [node.input[0], sign], [dividend])
    yield helper.make_node("Mul", [node.input[1], sign], [divisor])
    node.input[:] = dividend, divisor


def _for_any_type(node: onnx.NodeProto) -> Iterator[onnx.NodeProto]:
    """The same, more slowly, with no constant of the operands' type."""
    one, widened, gap, is_safe, *names = _names(node, 8)
    yield helper.make_node("Constant", [], [one], value=numpy_helper.from_array(np.array(1.0)))
    yield helper.make_node("Cast", [node.input[1]], [widened], to=TensorProto.DOUBLE)
    yield helper.make_node("Add", [widened, one], [gap])
    yield helper.make_node("Cast", [gap], [is_safe], to=TensorProto.BOOL)
    for operand, product, safe in zip(node.input, names[:2], names[2:]):
        yield helper.make_node("Mul", [operand, node.input[1]], [product])
        yield helper.make_node("Where", [is_safe, operand, product], [safe])
    node.input[:] = names[2:]


def _names(node: onnx.NodeProto, count: int) -> list[str]:
    return [f"{node.output[0]}/guard {number}" for number in range(count)]
