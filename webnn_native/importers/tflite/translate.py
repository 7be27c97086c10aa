"""Walks a TFLite model, and adds its operators to a builder."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from ...errors import NotSupportedError, OperationError, ValidationError
from ...ir import data_types, dims
from ...ir.graph import Origin, Value
from ...ops import MLOperand
from ...ops.call import Inexpressible
from ..builder import ImportBuilder
from ..plan import names_of
from ..source import NeedsValues
from . import operators
from .control_flow import CALLS, SubgraphCall
from .evaluation import DependsOnData, Evaluator
from .file import Operator, Subgraph, TfliteFile
from .flatbuffer import Damaged
from .node import ON_HOST, Result, TfliteNode
from .operators.elementwise import activate
from .quantization import quantize
from .tensors import StoredTensor, Unsupported, held_type
from .variables import Key, key_of_handle

if TYPE_CHECKING:
    from .steps import Steps

VARIABLE_OPERATORS = ("ASSIGN_VARIABLE", "READ_VARIABLE", "VAR_HANDLE")
_LOOKUPS = ("EMBEDDING_LOOKUP", "GATHER", "GATHER_ND")  # LiteRT fails on an index that is out of range.
_KNOWN = frozenset({*operators.LOWERINGS, *ON_HOST, *CALLS, *VARIABLE_OPERATORS})


class Translator:
    """A value is None if it waits for the values of inputs, or follows from an operator that is in the way."""

    def __init__(
        self,
        file: TfliteFile,
        b: ImportBuilder,
        inputs: Mapping[str, Value],
        has_host: bool = False,
        distrusted: Collection[Hashable] = (),
    ) -> None:
        self.file, self.has_host = file, has_host
        self.evaluator = Evaluator(b, inputs)
        self.obstacles: dict[str, list[str]] = {}
        self.deciding_inputs: set[str] = set()
        self.flags: set[Value] = set()  # The inputs that are bool.
        self.data_inputs: set[str] = set()  # Those that change at every run, however small they are.
        self.variables: dict[Key, Value] = {}  # What each holds at this point of the model.
        self.assignable: Collection[Key] | None = None  # None for all.
        self.lost_a_variable = False
        self.handles: dict[Value, Key] = {}
        self.unrolled = 0
        self.recorded: Steps | None = None
        self._b, self._distrusted = b, distrusted
        self._constants: dict[int, Value] = {}
        self._wants_host = False

    def steps(self) -> Steps:
        if self.recorded is None:
            from .steps import Steps  # It imports onnx.

            self.recorded = Steps(self._b, self.evaluator, self._distrusted)
        return self.recorded

    @property
    def sizes_from_data(self) -> Collection[str]:
        return () if self.recorded is None else self.recorded.names

    @contextlib.contextmanager
    def reporting(self) -> Iterator[None]:
        """Raises as `Source.add_operators` says, for whatever goes wrong inside."""
        path = self.file.path
        try:
            yield
        except Damaged as error:
            raise OperationError(f"{path} is not a valid model: {error}") from None
        except Unsupported as obstacle:
            raise NotSupportedError(f"{path} has an output or a variable {obstacle}") from None
        finally:
            self._b.label = ""
        if self.obstacles:
            listed = (f"{what} ({len(names)}, such as {names[0]!r})" for what, names in self.obstacles.items())
            advice = ". Model.run does that on the host, unless the context has fallback=False" * self._wants_host
            raise NotSupportedError(f"{path} uses what WebNN cannot express: {'; '.join(listed)}{advice}")
        if self.deciding_inputs:
            raise NeedsValues(frozenset(self.deciding_inputs))

    def run(
        self, subgraph: Subgraph, given: Mapping[int, Value], outputs: Sequence[int], depth: int
    ) -> list[Value | None]:
        values: dict[int, Value | None] = dict(given)
        for operator in subgraph.run_for(outputs, is_called=depth > 0):
            self._b.label = label = subgraph.label_of(operator)
            results: Sequence[Value] | None = None
            try:
                results = self._operator(operator, subgraph, values, depth)
            except NeedsValues as needed:
                self.deciding_inputs |= needed.inputs
            except (Unsupported, Inexpressible) as obstacle:
                detail = f"where {obstacle.problem}" if isinstance(obstacle, Inexpressible) else obstacle
                self.obstacles.setdefault(f"{operator.code} {detail}".strip(), []).append(label)
                may_be_hosted = operator.code in ON_HOST or operator.code in CALLS
                self._wants_host |= isinstance(obstacle, DependsOnData) and may_be_hosted and not self.has_host
            except dims.NeedsNumber as error:
                raise (error if depth else dims.NeedsNumber(f"{operator.code} [{label}]: {error}")) from None
            except Damaged as error:
                raise (error if depth else Damaged(f"{operator.code} [{label}]: {error}")) from None
            self.lost_a_variable |= results is None and operator.assigns
            values.update(zip(operator.outputs, itertools.repeat(None) if results is None else results))
        return self._read(outputs, subgraph, values)

    def _read(
        self, indices: Iterable[int], subgraph: Subgraph, values: Mapping[int, Value | None]
    ) -> list[Value | None]:
        return [
            None if index < 0 else values[index] if index in values else self._constant(subgraph.tensors[index])
            for index in indices
        ]

    def _constant(self, tensor: StoredTensor) -> Value:
        if not tensor.is_constant:
            raise Damaged(f"nothing computes the tensor {tensor.name!r}")
        return self._constants.setdefault(id(tensor), Value.of(tensor.weight))

    def _operator(
        self, operator: Operator, subgraph: Subgraph, values: Mapping[int, Value | None], depth: int
    ) -> Sequence[Value] | None:
        if operator.code not in _KNOWN:
            raise Unsupported
        if any(index in values and values[index] is None for index in operator.inputs):
            return None
        inputs = self._read(operator.inputs, subgraph, values)
        if any(v and v.data_type not in data_types.ALL and v not in self.handles for v in inputs):  # It is reported.
            return None
        n = TfliteNode(self._b, operator, inputs, subgraph.tensors, self.evaluator, self.variables)
        if operator.code in CALLS:
            results = SubgraphCall(self, n, depth).add()
        elif operator.code in VARIABLE_OPERATORS:
            results = self._variable(n, operator)
        elif not self.handles.keys().isdisjoint(inputs):
            raise Unsupported("on resource")
        else:
            results = self._computed(n, names_of(filter(None, inputs)))
        if results is not None and len(results) != len(n.outputs):
            raise Damaged(f"it has {len(n.outputs)} outputs, not {len(results)}")
        for result, tensor in zip(results or (), n.outputs):
            if result not in self.handles and result.data_type != held_type(tensor.type):
                raise Damaged(f"its result is {result.data_type}, and is declared as {tensor.type}")
        return results

    def _variable(self, n: TfliteNode, operator: Operator) -> list[Value] | None:
        if n.code == "VAR_HANDLE":
            self.handles[handle := Value((), "resource")] = key_of_handle(operator)
            return [handle]
        if (key := self.handles.get(n.value(0))) is None:
            raise Unsupported("on a handle that no VAR_HANDLE makes")
        if n.code == "READ_VARIABLE":
            if key not in self.variables and not self.lost_a_variable:
                raise Unsupported(f"of {key.name!r}, which nothing has assigned by then")
            return None if self.lost_a_variable else [self.variables[key]]
        if n.value(1) in self.handles or (self.assignable is not None and key not in self.assignable):
            raise Unsupported("on a handle that cannot be followed")
        self.variables[key] = n.value(1)
        return []

    def _computed(self, n: TfliteNode, sizes: set[str]) -> list[Value]:
        """`sizes` has the names in the shapes of its inputs."""
        b, start, conditions = self._b, len(self._b.nodes), len(self._b.conditions)
        try:
            if n.code not in operators.LOWERINGS:
                raise DependsOnData("")
            made = operators.LOWERINGS[n.code](n)
            for unmet in (found for found in b.conditions if found in self._distrusted) if self._distrusted else ():
                # A run has found it false. A translation for numbers needs no guess, if there can be one.
                kind = ValidationError if unmet.names().intersection(self.sizes_from_data) else dims.NeedsNumber
                raise kind(f"{b.conditions[unmet]} needs {unmet}")
        except (DependsOnData, NeedsValues, ValidationError) as error:
            is_guess = isinstance(error, dims.NeedsNumber) or len(b.conditions) > conditions
            from_data = isinstance(error, DependsOnData) or (
                not error.inputs.isdisjoint(self.data_inputs)
                if isinstance(error, NeedsValues)
                else is_guess and bool(self.sizes_from_data)
            )
            if not (from_data and self.has_host and n.code in ON_HOST):
                if isinstance(error, dims.NeedsNumber) and sizes.intersection(self.sizes_from_data):
                    raise Unsupported("on a tensor whose size depends on data") from None
                raise
            b.take_conditions(conditions)
            why = "with a shape or a position that depends on data" * (n.code in operators.LOWERINGS)
            made = self.steps().program(Origin(n.code, b.label), ON_HOST[n.code](n), why)
            made = [b.operand(value) if 0 not in value.shape else value for value in made]
        if n.code in _LOOKUPS:
            b.check_indices(start)
        listed = made if isinstance(made, Sequence) else [made]
        return [self._stored(n, result, tensor) for result, tensor in zip(listed, n.outputs)]

    def _stored(self, n: TfliteNode, result: Result, tensor: StoredTensor) -> Value:
        if tensor.type in ("float64", "bfloat16") or (tensor.type in ("int16", "uint16") and not tensor.is_quantized):
            raise Unsupported(f"on {tensor.type}")
        if not isinstance(result, MLOperand):
            return result
        if not n.code.endswith("LSTM"):  # Its activation is that of its gates.
            result = activate(n, result)
        if tensor.is_quantized and result.data_type == "float32":
            result = quantize(self._b, result, tensor, held_type(tensor.type))
        return result._value
