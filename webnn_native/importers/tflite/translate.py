"""Walks a TFLite model, and adds its operators to a builder."""

from collections.abc import Iterable, Mapping, Sequence

from ...errors import NotSupportedError, OperationError
from ...ir import data_types, dims
from ...ir.graph import Value
from ...ops import MLOperand
from ...ops.call import Inexpressible
from ..builder import ImportBuilder
from ..source import NeedsValues, inner_type
from . import operators
from .evaluation import Evaluator
from .file import Operator, Signature, Subgraph, TfliteFile
from .flatbuffer import Damaged
from .node import Result, TfliteNode
from .operators.elementwise import activate
from .quantization import quantize
from .tensors import StoredTensor, Unsupported, held_type

MAX_NESTING = 16
MAX_UNROLLED_OPERATORS = 100_000  # In all the loops and calls of one model.

_CALLS = ("IF", "STABLEHLO_COMPOSITE", "WHILE")
_LOOKUPS = ("EMBEDDING_LOOKUP", "GATHER", "GATHER_ND")  # LiteRT fails on an index that is out of range.


def translate(
    file: TfliteFile, signature: Signature, b: ImportBuilder, inputs: Mapping[str, Value]
) -> dict[str, Value]:
    """The signature's outputs. Raises as `Source.add_operators` says."""
    subgraph, translator = file.subgraphs[signature.subgraph], _Translator(file, b, inputs)
    for kind, side in (("input", signature.inputs), ("output", signature.outputs)):
        for name, index in side.items():
            if inner_type(type := subgraph.tensors[index].type) not in data_types.ALL:
                translator.obstacles.setdefault(f"an {kind} of {type}", []).append(name)
    given = {signature.inputs[name]: value for name, value in inputs.items()}
    try:
        results = translator.run(subgraph, given, list(signature.outputs.values()), 0)
    except Damaged as error:
        raise OperationError(f"{file.path} is not a valid model: {error}") from None
    except Unsupported as obstacle:
        raise NotSupportedError(f"{file.path} has an output {obstacle}") from None
    finally:
        b.label = ""
    if translator.obstacles:
        listed = (f"{what} ({len(names)}, such as {names[0]!r})" for what, names in translator.obstacles.items())
        raise NotSupportedError(f"{file.path} uses what WebNN cannot express: {'; '.join(listed)}")
    if translator.deciding_inputs:
        raise NeedsValues(frozenset(translator.deciding_inputs))
    return {name: value for name, value in zip(signature.outputs, results) if value is not None}


class _Translator:
    """A value is None if it follows from an operator that is in the way."""

    def __init__(self, file: TfliteFile, b: ImportBuilder, inputs: Mapping[str, Value]) -> None:
        self.obstacles: dict[str, list[str]] = {}
        self.deciding_inputs: set[str] = set()
        self._file, self._b = file, b
        self._evaluator = Evaluator(b, inputs)
        self._constants: dict[int, Value] = {}
        self._unrolled = 0

    def run(
        self, subgraph: Subgraph, given: Mapping[int, Value], outputs: Sequence[int], depth: int
    ) -> list[Value | None]:
        values: dict[int, Value | None] = dict(given)
        for operator in subgraph.needed_for(outputs)[0]:
            self._b.label = label = subgraph.tensors[operator.outputs[0]].name
            results: Sequence[Value | None] = [None] * len(operator.outputs)
            try:
                results = self._operator(operator, subgraph, values, depth) or results
            except NeedsValues as needed:
                self.deciding_inputs |= needed.inputs
            except (Unsupported, Inexpressible) as obstacle:
                detail = f"where {obstacle.problem}" if isinstance(obstacle, Inexpressible) else obstacle
                self.obstacles.setdefault(f"{operator.code} {detail}".strip(), []).append(label)
            except dims.NeedsNumber as error:
                raise (error if depth else dims.NeedsNumber(f"{operator.code} [{label}]: {error}")) from None
            except Damaged as error:
                raise (error if depth else Damaged(f"{operator.code} [{label}]: {error}")) from None
            values.update(zip(operator.outputs, results))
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
    ) -> Sequence[Value | None]:
        if operator.code not in operators.LOWERINGS and operator.code not in _CALLS:
            raise Unsupported
        if any(index in values and values[index] is None for index in operator.inputs):
            return ()
        inputs = self._read(operator.inputs, subgraph, values)
        if any(found and found.data_type not in data_types.ALL for found in inputs):  # It has been reported.
            return ()
        n = TfliteNode(self._b, operator, inputs, subgraph.tensors, self._evaluator)
        if operator.code in _CALLS:
            results = self._call(n, depth)
        else:
            start, made = len(self._b.nodes), operators.LOWERINGS[operator.code](n)
            if operator.code in _LOOKUPS:
                self._b.check_indices(start)
            listed = made if isinstance(made, Sequence) else [made]
            results = [self._stored(n, result, tensor) for result, tensor in zip(listed, n.outputs)]
        if results and len(results) != len(n.outputs):
            raise Damaged(f"it has {len(n.outputs)} outputs, not {len(results)}")
        for result, tensor in zip(results, n.outputs):
            if result is not None and result.data_type != held_type(tensor.type):
                raise Damaged(f"its result is {result.data_type}, and is declared as {tensor.type}")
        return results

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

    def _call(self, n: TfliteNode, depth: int) -> list[Value | None]:
        """Branches and loops are followed at import, so their conditions must not depend on data."""
        state = [n.value(index) for index in range(n.count)]
        if n.code == "STABLEHLO_COMPOSITE":
            return self._inline(n.option("decomposition_subgraph_index"), state, depth)
        if n.code == "IF":
            branch = "then" if self._holds(n.value(0)) else "else"
            return self._inline(n.option(f"{branch}_subgraph_index"), state[1:], depth)
        while True:
            conditions = self._inline(n.option("cond_subgraph_index"), state, depth)
            if not conditions or conditions[0] is None:
                return []
            if not self._holds(conditions[0]):
                return [*state]
            results = self._inline(n.option("body_subgraph_index"), state, depth)
            if None in results:
                return []
            state = list(filter(None, results))

    def _holds(self, condition: Value) -> bool:
        return bool(self._evaluator.values(condition).any())

    def _inline(self, index: int, arguments: Sequence[Value], depth: int) -> list[Value | None]:
        if not 0 <= index < len(self._file.subgraphs) or depth >= MAX_NESTING:
            raise Damaged(f"the subgraph {index} is missing, or is nested over {MAX_NESTING} deep")
        subgraph = self._file.subgraphs[index]
        if len(arguments) != len(subgraph.inputs) or not subgraph.outputs:
            raise Damaged(f"the subgraph {index} takes {len(subgraph.inputs)} inputs, and is given {len(arguments)}")
        self._unrolled += 1 + len(subgraph.operators)
        if self._unrolled > MAX_UNROLLED_OPERATORS:
            raise Unsupported(f"that unrolls to over {MAX_UNROLLED_OPERATORS:,} operators")
        return self.run(subgraph, dict(zip(subgraph.inputs, arguments)), subgraph.outputs, depth + 1)
