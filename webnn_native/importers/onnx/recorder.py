"""Keeps, beside the builder's nodes, the steps that WebNN cannot express."""

from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

from ...ir import data_types, dims
from ...ir.dims import Dim
from ...ir.graph import Origin, Value
from ...signature import OPAQUE
from ..builder import ImportBuilder
from ..plan import Branch, Filled, Loop
from ..source import inner_type
from .host_nodes import COUNTING, HostNode, Inferred, LoneNode
from .node import as_operand
from .partition import Inside, Recorded, Section
from .tensors import Tensor, array_of, held_tensor, kind_of, without_sizes

# A host step's model holds its constants, and protobuf ends at 2 GiB. Past this many bytes they are fed instead.
MAX_EMBEDDED_BYTES = 1 << 30


class Mark(NamedTuple):
    nodes: int
    steps: int
    conditions: int
    names: int


class Recorder:
    def __init__(self, b: ImportBuilder, distrusted: Collection[Hashable]) -> None:
        self.b = b
        self.distrusted = distrusted
        self.steps: list[Recorded] = []
        self.names: dict[str, bool] = {}  # Of the sizes that depend on data, with whether each is a count.
        self._embedded_bytes = 0

    def mark(self) -> Mark:
        return Mark(len(self.b.nodes), len(self.steps), len(self.b.conditions), len(self.names))

    def take(self, mark: Mark) -> Section:
        """Remove all that was added since the mark, and return it. Its names stay taken."""
        steps = [step._replace(position=step.position - mark.nodes) for step in self.steps[mark.steps :]]
        section = Section(self.b.nodes[mark.nodes :], steps, self.b.take_conditions(mark.conditions))
        self.b.discard_from(mark.nodes)
        del self.steps[mark.steps :]
        return section

    def undo(self, mark: Mark) -> None:
        self.take(mark)
        while len(self.names) > mark.names:
            self.names.popitem()

    def names_since(self, mark: Mark) -> list[str]:
        return [name for name, _ in zip(reversed(self.names), range(len(self.names) - mark.names))][::-1]

    def names_in(self, tensors: Iterable[Tensor | None]) -> Iterator[str]:
        """The sizes that depend on data, among these tensors' shapes and values."""
        for tensor in filter(None, tensors if self.names else ()):
            held = tensor.array.flat if tensor.array is not None and tensor.array.dtype == object else ()
            for dim in (*tensor.shape, *held):
                yield from dims.names_in(dim) & self.names.keys() if isinstance(dim, dims.Expression) else ()

    def new_tensor(self, name: str, found: Inferred, is_count: bool = False) -> Tensor:
        """A value that a step or a caller supplies. Each of its unknown sizes gets a name."""
        type = kind_of(found.type)
        if found.shape is None or inner_type(type) == OPAQUE:
            return held_tensor(self.b, type, Value((), OPAQUE), without_sizes(found.type))
        shape = [self._new_name(f"{name}[{axis}]", is_count) if d is None else d for axis, d in enumerate(found.shape)]
        return held_tensor(self.b, type, Value(tuple(shape), inner_type(type)))

    def _new_name(self, name: str, is_count: bool) -> Dim:
        # Branches and functions may reuse the names of values.
        is_taken = name in self.names or name.rpartition("[")[0] in self.b.inputs
        unique = f"{name}#{len(self.names)}" if is_taken else name
        self.names[unique] = is_count
        return dims.named(unique)

    def results(self, op: str, names: Sequence[str], found: Sequence[Inferred]) -> list[Tensor]:
        """The results of a step, less whatever a run has shown to be inferred wrongly for this operator."""
        if (op, "rank") in self.distrusted:
            found = [result._replace(shape=None) for result in found]
        elif (op, "sizes") in self.distrusted:
            found = [result._replace(shape=result.shape and (None,) * len(result.shape)) for result in found]
        return [self.new_tensor(name, result, op in COUNTING) for name, result in zip(names, found)]

    def hold(self, tensor: Tensor) -> Value:
        """The value that a step reads the tensor from."""
        if tensor.held is not None:
            return tensor.held
        if tensor.weight is not None:
            return Value.of(tensor.weight)
        if inner_type(tensor.type) in data_types.ALL and not tensor.is_empty:
            return as_operand(self.b, tensor)._value
        value = Value(tensor.shape, inner_type(tensor.type))
        self.add(Filled(value, array_of(tensor) if tensor.is_constant else None), [value])
        return value

    def add(
        self,
        step: HostNode | Filled | Branch | Loop,
        outputs: Sequence[Value],
        defines: Sequence[str] = (),
        origin: Origin | None = None,
        why: str | None = None,
        inside: Inside | None = None,
    ) -> None:
        assumed = {name for condition in self.b.conditions for name in condition.names()}
        position = len(self.b.nodes)
        self.steps.append(Recorded(step, position, outputs, defines, origin, why, inside or Inside(), assumed))

    def add_node(self, node: LoneNode, found: Sequence[Inferred], origin: Origin, why: str | None) -> list[Tensor]:
        values = {name: self.hold(tensor) for name, tensor in node.reads.items() if not self._embeds(tensor)}
        mark = self.mark()
        results = dict(zip(node.outputs, self.results(origin.op, node.outputs, found)))
        outputs = {name: self.hold(tensor) for name, tensor in results.items()}
        step = HostNode(node.proto, node.opsets, node.file, {**node.reads, **results}, values, outputs)
        self.add(step, list(outputs.values()), self.names_since(mark), origin, why)
        return list(results.values())

    def _embeds(self, tensor: Tensor) -> bool:
        if not tensor.is_constant:
            return False
        size = tensor.weight.nbytes if tensor.weight is not None else array_of(tensor).nbytes
        fits = self._embedded_bytes + size <= MAX_EMBEDDED_BYTES
        self._embedded_bytes += size if fits else 0
        return fits
