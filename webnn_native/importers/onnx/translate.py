"""Walks an ONNX model. Each node goes to the builder if WebNN can express it, and else to the host."""

from collections import ChainMap
from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import onnx

from ...errors import NotSupportedError, OperationError, ValidationError
from ...ir import dims
from ...ir.graph import Origin
from ...ops.call import Inexpressible
from ..plan import Host
from ..source import NeedsValues
from . import operators, structure
from .control_flow import ControlFlow
from .file import OnnxFile
from .host_nodes import COUNTING, HostNode, LoneNode
from .lowering import Lowerer, check_constant_size
from .node import Invalid, OnnxNode, TooLarge, Unsupported, read_stored
from .partition import with_inner
from .recorder import Recorder
from .rotary_choice import chooses_rotary_tables, chosen_table
from .tensors import Tensor, type_proto

# A loop's body is translated again until its shapes settle, so each level may double the work. Deeper ones run whole
# on the host.
MAX_COMPILED_NESTING = 8

_CONTROL_FLOW = ("If", "Loop", "Scan")
_TAKE_OPAQUE_INPUTS = ("Identity", "If", "Loop", "Scan", *operators.sequences.OPERATORS)
# Too much of a model's work to give to the host, when a build for each shape can keep it.
_HEAVY = ("Attention", "AveragePool", "Conv", "ConvTranspose", "GRU", "LSTM", "MaxPool", "RNN")

Obstacles = dict[str, list[str]]  # From what is in the way to the labels of its nodes.
_Results = Sequence[Tensor | None]


class _Scope(NamedTuple):
    tensors: MutableMapping[str, Tensor | None]  # None for what waits for values, or follows from an obstacle.
    needed: set[str]
    opsets: Mapping[str, int]
    attributes: Mapping[str, onnx.AttributeProto]
    label: str = ""  # That of the node being inlined, if any.
    depth: int = 0
    compiled_depth: int = 0  # The branches and loops on data that it lies in.


class _Consequence(Unsupported):
    """WebNN has the operator, but another one on the host has left it too little to go by."""


class Translator:
    """Without a `host`, nodes are still recorded for one, so that all that is in the way can be listed."""

    def __init__(self, file: OnnxFile, recorder: Recorder, host: Host | None, has_names: bool) -> None:
        self.unrunnable: Obstacles = {}
        self.deciding_inputs: set[str] = set()
        self.hosted: set[str] = set()  # The outputs of the model's own nodes that needed the host.
        self._file, self._recorder, self._host = file, recorder, host
        self._b = recorder.b
        self._lowerer = Lowerer(has_names)
        self._has_host_steps = host is not None and not all(self._knows(node, file.opsets) for node in file.nodes)

    def run(self, inputs: Mapping[str, Tensor]) -> Mapping[str, Tensor | None]:
        """Every value of the model. Raises a `ValidationError` if the dynamic dimensions cannot be followed."""
        scope = _Scope({**self._file.initializers, **inputs}, self._file.needed, self._file.opsets, {})
        self._run(self._file.nodes, scope)
        return scope.tensors

    def _run(self, nodes: Iterable[onnx.NodeProto], scope: _Scope) -> None:
        path = self._file.path
        if scope.depth > 2 * structure.MAX_NESTING:
            raise OperationError(f"cannot read {path}: its functions and branches nest too deep")
        for proto in nodes:
            proto = structure.with_attributes(proto, scope.attributes)
            own_label = proto.name or next(iter(proto.output), "")
            label = f"{scope.label}/{own_label}" if scope.label and proto.name else scope.label or own_label
            results: _Results = ()
            steps = len(self._recorder.steps)
            try:
                results = self._node(proto, scope, label)
            except NeedsValues as needed:
                self.deciding_inputs |= needed.inputs
            except (TooLarge, NotSupportedError) as obstacle:
                self.unrunnable.setdefault(f"{structure.qualified(proto)} {obstacle}".strip(), []).append(label)
            except dims.NeedsNumber as error:
                raise (error if scope.depth else dims.NeedsNumber(f"{proto.op_type} [{label}]: {error}")) from None
            except MemoryError:
                raise OperationError(
                    f"{path}: the {proto.op_type} node {label!r} needs more memory than there is"
                ) from None
            except (Invalid, onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
                cause = str(error).partition("\n")[0]
                raise OperationError(f"{path}: the {proto.op_type} node {label!r} is invalid: {cause}") from error
            if not scope.depth and len(self._recorder.steps) > steps:
                self.hosted.update(proto.output)
            for index, name in enumerate(proto.output):
                scope.tensors[name] = results[index] if index < len(results) else None

    def _knows(self, proto: onnx.NodeProto, opsets: Mapping[str, int]) -> bool:
        """Whether the operator can ever do without the host."""
        if (op := structure.qualified(proto)) in operators.LOWERINGS or op == "If" or self._function(proto):
            return True
        schema = structure.schema_of(proto, opsets.get(structure.domain_of(proto.domain), 1))
        return schema is not None and (schema.has_function or schema.has_context_dependent_function)

    def _function(self, proto: onnx.NodeProto) -> onnx.FunctionProto | None:
        return self._file.functions.get(structure.function_key(proto))

    def _node(self, proto: onnx.NodeProto, scope: _Scope, label: str) -> _Results:
        if missing := [name for name in proto.input if name and name not in scope.tensors]:
            raise Invalid(f"nothing computes its inputs {missing}")
        inputs = [scope.tensors[name] if name else None for name in proto.input]
        if any(name and tensor is None for name, tensor in zip(proto.input, inputs)):
            domains = () if self._host is None else self._host.domains
            if not self._knows(proto, scope.opsets) and structure.domain_of(proto.domain) not in domains:
                raise NotSupportedError
            return ()
        if (function := self._function(proto)) is not None:
            return self._inline(function, proto, inputs, scope, label)
        opset = scope.opsets.get(structure.domain_of(proto.domain), 1)
        structure.check_against_schema(proto, opset)
        self._b.label = label
        n, mark = OnnxNode(self._b, proto, inputs, opset, self._file.node_tensors), self._recorder.mark()
        why: str | None
        try:
            results = self._compiled(n, proto, scope)
        except TooLarge:
            raise
        except _Consequence:
            why = None
        except (Unsupported, Inexpressible) as obstacle:
            if self._lowerer.may_fold_given_numbers(n) and not self._takes_from_names(n):
                raise dims.NeedsNumber("it works on shapes in a way that cannot be followed") from None
            why = f"where {obstacle.problem}" if isinstance(obstacle, Inexpressible) else str(obstacle)
        except dims.NeedsNumber:
            if not self._takes_from_names(n) or any(structure.subgraphs(proto)):
                raise
            why = None
        except ValidationError:
            # With sizes from data, there is no translating again for numbers.
            if not any(self._recorder.names_in(inputs)):
                raise
            why = None
        except (ArithmeticError, LookupError, ValueError, AttributeError, TypeError) as error:
            # Lowerings take a node to be valid. This one may not be, or the lowering has a bug, which has to show.
            if (node := self._alone(proto, scope)) and (fault := node.fault(self._host)):
                raise Invalid(fault) from error
            raise
        else:
            stand_in = results[0] if results else None
            if stand_in is None or stand_in.stands_for is None or stand_in.held is not None:
                return results
            # The step is dropped again if all its readers can make do with what it stands for.
            hosted = self._on_host(proto, scope, label, f"on {stand_in.type}" if proto.op_type == "Cast" else "")
            return [tensor and replace(tensor, stands_for=stand_in.stands_for) for tensor in hosted]
        self._recorder.undo(mark)
        results = self._on_host(proto, scope, label, why)
        self._has_host_steps |= len(self._recorder.steps) > mark.steps
        return results

    def _takes_from_names(self, n: OnnxNode) -> bool:
        """Whether a node that needs numbers goes to the host. If not, the model is translated for each shape."""
        is_light = not n.op.endswith(_HEAVY)
        return any(self._recorder.names_in(n.inputs)) or (self._has_host_steps and is_light)

    def _compiled(self, n: OnnxNode, proto: onnx.NodeProto, scope: _Scope) -> _Results:
        op, recorder = structure.qualified(proto), self._recorder
        if op not in _CONTROL_FLOW and not self._knows(proto, scope.opsets):
            raise Unsupported
        if op not in _TAKE_OPAQUE_INPUTS and any(tensor.is_opaque for tensor in filter(None, n.inputs)):
            raise Unsupported if op in COUNTING else _Consequence
        if op in _CONTROL_FLOW:
            return self._control_flow(n, scope)
        if op not in operators.LOWERINGS:
            return self._inline_standard(n, proto, scope)
        # As in `x[mask]`. Often nothing is picked, and an empty operand would cost a build for each shape.
        if op in ("GatherND", "ScatterND") and any(recorder.names[name] for name in recorder.names_in(n.inputs[1:2])):
            raise _Consequence
        count = len(self._b.conditions)
        results = self._lowerer.lower(n, proto, scope.needed)
        if recorder.distrusted and any(found in recorder.distrusted for found in list(self._b.conditions)[count:]):
            raise _Consequence
        return results

    def _alone(self, proto: onnx.NodeProto, scope: _Scope) -> LoneNode | None:
        """None if something that its subgraphs read is not known yet."""
        names = sorted(structure.names_read(proto))
        if missing := [name for name in names if name not in scope.tensors]:
            raise Invalid(f"nothing computes its inputs {missing}")
        reads = {name: tensor for name in names if (tensor := scope.tensors[name]) is not None}
        return LoneNode(proto, scope.opsets, self._file, reads) if len(reads) == len(names) else None

    def _on_host(self, proto: onnx.NodeProto, scope: _Scope, label: str, why: str | None) -> _Results:
        if (node := self._alone(proto, scope)) is None:
            return ()
        found = node.infer(self._host)
        if all(tensor.is_constant for tensor in node.reads.values()):
            for result in found:
                check_constant_size(result.shape or (), 4, node.reads.values())
        self._b.label = label
        origin = Origin(structure.qualified(proto), label, imported=True)
        results = dict(zip(node.outputs, node.folded(found) or self._recorder.add_node(node, found, origin, why)))
        return [results.get(name) for name in proto.output]

    def _control_flow(self, n: OnnxNode, scope: _Scope) -> _Results:
        known = n.tensor(0) if n.op == "If" and n.tensor(0).decided_by is not None else None
        if known is not None and not (known.is_constant or known.decided_by) and (tables := self._tables(n, scope)):
            return tables
        if known is not None and (known.is_constant or known.decided_by or not self._takes_from_names(n)):
            if (flag := n.numbers(0)).size != 1:
                raise Invalid(f"its condition has {flag.size} elements")
            return self._subgraph(n.attribute("then_branch" if flag.item() else "else_branch"), [], scope)
        whole = Unsupported("with a condition that depends on data" if n.op == "If" else "")
        if self._host is None or scope.compiled_depth >= MAX_COMPILED_NESTING:
            raise whole
        self._has_host_steps = True
        inner = scope._replace(compiled_depth=scope.compiled_depth + 1)

        def translate(graph: onnx.GraphProto, inputs: Sequence[Tensor]) -> list[Tensor] | None:
            results = self._subgraph(graph, inputs, inner)
            return None if None in results else list(filter(None, results))

        try:
            return ControlFlow(n, self._recorder, translate).add()
        except dims.NeedsNumber:
            raise
        except ValidationError:  # A body need not work at these shapes, if it never runs at them.
            raise whole from None

    def _tables(self, n: OnnxNode, scope: _Scope) -> _Results:
        """The results of an `If` that chooses rotary tables by a length, and none for any other.

        With a host the branch stays, since it reads only one of the tables.
        """
        is_inner = not scope.depth and self._file.outputs.keys().isdisjoint(n.outputs)
        if self._host is not None or not is_inner or not chooses_rotary_tables(n, self._file.nodes):
            return ()
        sides = [self._subgraph(n.attribute(name), [], scope) for name in ("then_branch", "else_branch")]
        tables = [chosen_table(n, pair) for pair in zip(*sides)]
        return tables if len(tables) == len(n.outputs) and None not in tables else ()

    def _subgraph(self, graph: onnx.GraphProto, inputs: Sequence[Tensor], scope: _Scope) -> _Results:
        stored, names = self._file.node_tensors, [info.name for info in graph.output]
        own: dict[str, Tensor | None] = {proto.name: read_stored(proto, stored) for proto in graph.initializer}
        own.update((proto.values.name, read_stored(proto, stored)) for proto in graph.sparse_initializer)
        own.update(zip((info.name for info in graph.input), inputs))
        inner = scope._replace(tensors=ChainMap(own, scope.tensors), depth=scope.depth + 1)
        return self._outputs_of(graph.node, names, inner)

    def _outputs_of(self, nodes: Sequence[onnx.NodeProto], names: Sequence[str], scope: _Scope) -> _Results:
        try:
            live, needed = structure.live_nodes(nodes, names)
        except ValueError as error:
            raise Invalid(str(error)) from None
        self._run(live, scope._replace(needed=needed))
        if missing := [name for name in names if name not in scope.tensors]:
            raise Invalid(f"nothing computes the outputs {missing} of its body")
        return [scope.tensors[name] for name in names]

    def _inline_standard(self, n: OnnxNode, proto: onnx.NodeProto, scope: _Scope) -> _Results:
        """An operator that ONNX defines by others. If one of those needs the host, the host gets it whole."""
        body = structure.standard_body(proto, n.opset, [type_proto(tensor) for tensor in n.inputs])
        if body is None:
            raise Unsupported("with these types and attributes")
        start = len(self._recorder.steps)
        inputs = operators.attention.with_lowest_as_hidden(n) if n.op == "Attention" else n.inputs
        results = self._inline(body, proto, inputs, scope, n.b.label)
        if steps := [step for step in with_inner(self._recorder.steps[start:]) if isinstance(step.step, HostNode)]:
            raise Unsupported(next((f"for its {s.origin.op} {s.why}".strip() for s in steps if s.origin and s.why), ""))
        return results

    def _inline(
        self, body: onnx.FunctionProto, call: onnx.NodeProto, inputs: _Results, scope: _Scope, label: str
    ) -> _Results:
        given = {name: tensor for name, tensor in zip(body.input, inputs) if tensor is not None}
        omitted = set(body.input) - set(given)
        wanted = [formal for formal, actual in zip(body.output, call.output) if actual]
        inner = scope._replace(
            tensors={**given},
            opsets={
                **scope.opsets,
                **structure.opsets_of(body),
            },
            attributes={attribute.name: attribute for attribute in (*body.attribute_proto, *call.attribute)},
            label=label,
            depth=scope.depth + 1,
        )
        nodes = [structure.without_inputs(node, omitted) for node in body.node]
        results = dict(zip(wanted, self._outputs_of(nodes, wanted, inner)))
        return [results.get(name) for name in body.output]
