"""The builder that users hold."""

from collections.abc import Mapping

from numpy.typing import ArrayLike

from .context import MLContext
from .errors import InvalidStateError
from .graph import MLGraph
from .ir import dims
from .ir.data_types import ALL, DataTypeLike
from .ir.external_data import ExternalData
from .ir.graph import Graph, Value
from .ir.weights import Weight
from .ops import Builder, MLOperand
from .ops.call import Call
from .passes.optimize.dead_code import prune
from .tensor import MLTensor, contents


class MLGraphBuilder(Builder):
    """Makes one graph for a context. Its methods are WebNN's operators, in snake case.

    Each operator takes a `label`, which shows in errors and in the graph's placement. An invalid call raises
    `TypeError` at once, and leaves the builder usable.
    """

    def __init__(self, context: MLContext) -> None:
        if not isinstance(context, MLContext):
            raise TypeError(f"MLGraphBuilder takes an MLContext, from create_context(); got {type(context).__name__}")
        context._check_alive()
        super().__init__()
        self._context = context
        self._built = False
        self._constant_tensors: dict[Value, MLTensor] = {}

    def constant(
        self, value: ArrayLike | ExternalData | MLTensor, data_type: DataTypeLike | None = None, *, copy: bool = True
    ) -> MLOperand:
        """Add fixed data: an array, a number, an `ExternalData`, or a tensor from `create_constant_tensor`.

        Without `data_type`, floats and float64 are float32, Python integers int32, and bool uint8. An array is
        copied. With `copy=False` it is borrowed instead, if it is contiguous and already of the type: graphs then keep
        it alive, and it must not change while they live.
        """
        if not isinstance(value, MLTensor):
            return super().constant(value, data_type, copy=copy)
        call = self._call("constant", "")
        weight = contents(value, self._context, "constant: the tensor")
        if not isinstance(weight, Weight):
            call.fail("the tensor must come from create_constant_tensor")
        if data_type is not None:
            call.check_data_type(data_type, (weight.data_type,))
        constant = Value.of(weight)
        self._constant_tensors[constant] = value
        self._files.update(value._files)
        return self._operand(constant)

    def build(self, outputs: Mapping[str, MLOperand]) -> MLGraph:
        """Compile everything that `outputs` depend on, under those names. A builder builds once."""
        return self._compile(self._finish(outputs))

    async def build_async(self, outputs: Mapping[str, MLOperand]) -> MLGraph:
        """`build`, on a worker thread."""
        import asyncio

        return await asyncio.to_thread(self.build, outputs)

    def _call(self, op: str, label: str) -> Call:
        if self._built:
            raise InvalidStateError(f"{op}: this builder has already built its graph; make a new one")
        self._context._check_alive()
        return super()._call(op, label)

    def _finish(self, outputs: Mapping[str, MLOperand]) -> Graph:
        call = self._call("build", "")
        if not isinstance(outputs, Mapping) or not outputs:
            call.fail(f"outputs must be a dict with at least one name and operand; got {outputs!r}")
        values = {}
        for name, operand in outputs.items():
            if not isinstance(name, str) or not name:
                call.fail(f"an output's name must be a string that is not empty; got {name!r}")
            values[name] = value = call.operand(f"output {name!r}", operand, ALL)
            if value.weight is not None or value in self._inputs.values():
                call.fail(f"output {name!r} is an input or a constant; pass it through identity()")
        graph = prune(Graph(self._inputs, self._nodes, values))
        sources = dims.name_sources({name: value.shape for name, value in graph.inputs.items()})
        if unknown := graph.dimension_names().union(*(node.dimension_names() for node in graph.nodes)) - sources.keys():
            call.fail(f"no input has the dimensions {sorted(unknown)}, so nothing would tell their size")
        for value in self._constant_tensors.keys() & {value for node in graph.nodes for value in node.inputs}:
            contents(self._constant_tensors[value], self._context, "build: a constant tensor")
        return graph

    def _compile(self, graph: Graph) -> MLGraph:
        source = self._source_graph(graph)
        # Operands keep their builder alive, and it must not keep the weights alive in turn.
        self._built, self._nodes, self._constant_tensors = True, [], {}
        return MLGraph(self._context, source)
