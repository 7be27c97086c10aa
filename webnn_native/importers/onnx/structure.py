"""The shape of a model as a program: what is live, what is nested, and the bodies of functions."""

import graphlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import onnx

from ...errors import NotSupportedError, OperationError

MAX_NESTING = 64
MAX_INLINED_NODES = 200_000

# Keyed by domain, name and overload.
Functions: TypeAlias = Mapping[tuple[str, str, str], onnx.FunctionProto]


def domain_of(domain: str) -> str:
    return "" if domain == "ai.onnx" else domain


def opsets_of(proto: onnx.ModelProto | onnx.FunctionProto) -> dict[str, int]:
    return {domain_of(entry.domain): entry.version for entry in proto.opset_import}


def qualified(node: onnx.NodeProto) -> str:
    return f"{node.domain}.{node.op_type}" if domain_of(node.domain) else node.op_type


def function_key(node: onnx.NodeProto) -> tuple[str, str, str]:
    return domain_of(node.domain), node.op_type, node.overload


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    return (attribute.g for attribute in node.attribute if attribute.type == onnx.AttributeProto.GRAPH)


def all_graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """The graph, and those inside it at any depth."""
    yield graph
    for node in graph.node:
        for inner in subgraphs(node):
            yield from all_graphs(inner)


def names_read(node: onnx.NodeProto) -> set[str]:
    """A node's inputs, and what its subgraphs take from around it."""
    return set(node.input).union(*map(names_captured, subgraphs(node))) - {""}


def names_captured(graph: onnx.GraphProto) -> set[str]:
    """What a subgraph reads and does not define. Its own names hide those of the graphs around it."""
    return {info.name for info in graph.output}.union(*map(names_read, graph.node)) - _own_names(graph)


def _own_names(graph: onnx.GraphProto) -> set[str]:
    own = {info.name for info in graph.input} | {tensor.name for tensor in graph.initializer}
    return own.union(*(node.output for node in graph.node), (sparse.values.name for sparse in graph.sparse_initializer))


def rename(node: onnx.NodeProto, names: Mapping[str, str]) -> None:
    """Change the names of values in place, in the node and wherever its subgraphs capture them."""
    for field in (node.input, node.output):
        field[:] = [names.get(name, name) for name in field]
    for graph in subgraphs(node):
        captured = {name: names[name] for name in names.keys() - _own_names(graph)}
        for inner in graph.node:
            rename(inner, captured)
        for info in graph.output:
            info.name = captured.get(info.name, info.name)


def live_nodes(nodes: Sequence[onnx.NodeProto], outputs: Iterable[str]) -> tuple[list[onnx.NodeProto], set[str]]:
    """The nodes that `outputs` need, each after those that it reads from, and every name that they need.

    The format asks for nodes in that order, but editing tools break it, and ONNX Runtime does not mind.
    """
    nodes = list(nodes)
    producer = {name: index for index, node in enumerate(nodes) for name in node.output if name}
    needed = set(outputs)
    pending = list(needed)
    reads: dict[int, set[str]] = {}
    while pending:
        index = producer.get(pending.pop())
        if index is not None and index not in reads:
            reads[index] = names_read(nodes[index])
            pending.extend(reads[index] - needed)
            needed |= reads[index]
    sources = {index: {producer[name] for name in names if name in producer} for index, names in reads.items()}
    if all(source < index for index, before in sources.items() for source in before):
        return [nodes[index] for index in sorted(sources)], needed
    try:
        return [nodes[index] for index in graphlib.TopologicalSorter(sources).static_order()], needed
    except graphlib.CycleError:
        raise ValueError("its nodes form a cycle") from None


def check_inlined_size(nodes: Sequence[onnx.NodeProto], functions: Functions, path: Path) -> None:
    """Refuse, before any work, functions that nest without end or would be inlined into too many nodes."""
    sizes: dict[tuple[str, str, str], int] = {}

    def size(body: Iterable[onnx.NodeProto], depth: int) -> int:
        if depth > MAX_NESTING:
            raise OperationError(f"cannot read {path}: its functions call themselves, or nest over {MAX_NESTING} deep")
        total = 0
        for node in body:
            key = function_key(node)
            if key in functions and key not in sizes:
                sizes[key] = size(functions[key].node, depth + 1)
            total += 1 + sizes.get(key, 0) + sum(size(graph.node, depth + 1) for graph in subgraphs(node))
        return total

    if functions and size(nodes, 0) - len(nodes) > MAX_INLINED_NODES:
        raise NotSupportedError(f"the functions of {path} come to over {MAX_INLINED_NODES:,} nodes when inlined")


def standard_body(node: onnx.NodeProto, opset: int, input_types: Sequence[onnx.TypeProto]) -> onnx.FunctionProto | None:
    """The definition that the standard gives an operator in terms of others, with its attributes' defaults."""
    schema = schema_of(node, opset)
    if schema is None:
        return None

    def nearest(versions: Sequence[int]) -> int:
        return max((version for version in versions if version <= opset), default=min(versions))

    # A body may be written only in a later opset than the model's. It says which, and is read in that one.
    if versions := schema.context_dependent_function_opset_versions:
        types = [type.SerializeToString() for type in input_types]
        text = schema.get_context_dependent_function_with_opset_version(
            nearest(versions), node.SerializeToString(), types
        )
    elif versions := schema.function_opset_versions:
        text = schema.get_function_with_opset_version(nearest(versions))
    else:
        return None
    body = onnx.FunctionProto.FromString(text)
    body.attribute_proto.extend(a.default_value for a in schema.attributes.values() if a.default_value.type)
    return body if body.node else None


def schema_of(node: onnx.NodeProto, opset: int) -> Any:
    domain = domain_of(node.domain)
    return onnx.defs.get_schema(node.op_type, opset, domain) if onnx.defs.has(node.op_type, opset, domain) else None


def check_against_schema(node: onnx.NodeProto, opset: int) -> None:
    """Check the number of inputs and the types of the attributes, so that no lowering has to."""
    # The checker would look for a tensor's data file in the working directory, and refuses deprecated operators.
    schema = None if node.domain or node.op_type.startswith("Constant") else schema_of(node, opset)
    if schema is None or schema.deprecated or any(subgraphs(node)):
        return
    context = onnx.checker.C.CheckerContext()
    context.ir_version, context.opset_imports = onnx.IR_VERSION, {"": opset}
    onnx.checker.check_node(node, context)


def with_attributes(node: onnx.NodeProto, given: Mapping[str, onnx.AttributeProto]) -> onnx.NodeProto:
    """A node of a function's body, with the caller's attributes in place of its references to them."""
    if not any(attribute.ref_attr_name or (given and attribute.HasField("g")) for attribute in node.attribute):
        return node
    bound = onnx.NodeProto()
    bound.CopyFrom(node)
    del bound.attribute[:]
    for attribute in node.attribute:
        source = given.get(attribute.ref_attr_name) if attribute.ref_attr_name else attribute
        if source is not None:
            bound.attribute.append(source)
            bound.attribute[-1].name = attribute.name
            for inner in bound.attribute[-1].g.node if source is attribute else ():
                if (changed := with_attributes(inner, given)) is not inner:
                    inner.CopyFrom(changed)
    return bound


def without_inputs(node: onnx.NodeProto, omitted: set[str]) -> onnx.NodeProto:
    """A node of a function's body, less the optional inputs that the caller left out."""
    if omitted.isdisjoint(node.input):
        return node
    changed = onnx.NodeProto()
    changed.CopyFrom(node)
    changed.input[:] = ["" if name in omitted else name for name in node.input]
    return changed
