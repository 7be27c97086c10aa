"""IF, WHILE and composites. One whose condition is known at import is inlined; any other becomes a step of a plan."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ...errors import ValidationError
from ...ir import dims
from ...ir.graph import Origin, Value
from ..source import NeedsValues
from .evaluation import DependsOnData
from .flatbuffer import Damaged
from .node import TfliteNode
from .tensors import Unsupported
from .variables import Key, called_subgraph

if TYPE_CHECKING:
    from .translate import Translator

CALLS = ("IF", "STABLEHLO_COMPOSITE", "WHILE")
MAX_UNROLLED_OPERATORS = 100_000  # In all the loops and calls of one model.


class _TooLong(Unsupported):
    pass


class _Assigns(Exception):
    """A body changed variables that were not among its results."""

    def __init__(self, keys: Sequence[Key]) -> None:
        self.keys = keys


class SubgraphCall:
    """Adds one operator. A method gives None if a result waits for values, or follows from an obstacle."""

    def __init__(self, translator: Translator, n: TfliteNode, depth: int) -> None:
        self._translator, self._n, self._depth = translator, n, depth
        self._origin = Origin(n.code, n.b.label)

    def add(self) -> Sequence[Value] | None:
        n = self._n
        arguments = [n.value(index) for index in range(n.count)]
        if n.code == "STABLEHLO_COMPOSITE":
            return self._inline("decomposition", arguments)
        if n.code == "WHILE":
            return self._while(arguments)
        if (holds := self._known(n.value(0))) is None:
            return self._on_data(n.value(0), arguments[1:])
        return self._inline("then" if holds else "else", arguments[1:])

    def _while(self, carried: Sequence[Value]) -> Sequence[Value] | None:
        translator = self._translator
        if (condition := self._condition(carried)) is None:
            return None
        first, variables, unrolled = (condition, carried), dict(translator.variables), translator.unrolled
        try:
            while holds := self._known(condition):
                results = self._inline("body", carried)
                if results is None or (condition := self._condition(results)) is None:
                    return None
                carried = results
        except _TooLong:
            if not translator.has_host:
                raise
            # What has been unrolled is left unread, and so is pruned.
            translator.variables, translator.unrolled = variables, unrolled
            return self._on_data(*first)
        return carried if holds is not None else self._on_data(condition, carried)

    def _condition(self, carried: Sequence[Value]) -> Value | None:
        if (results := self._inline("cond", carried)) == []:
            raise Damaged("its condition has no output")
        return results[0] if results else None

    def _known(self, condition: Value) -> bool | None:
        """None if it is left to each run. Flags have few values, so a translation for each is better than a step."""
        translator = self._translator
        if condition.data_type != "uint8" or dims.differ(dims.product(condition.shape), 1):
            raise Damaged("its condition is not one boolean")
        if translator.has_host and not translator.evaluator.leaves(condition) <= translator.flags:
            return None
        try:
            return bool(translator.evaluator.values(condition).any())
        except (DependsOnData, dims.NeedsNumber) as error:
            if translator.has_host and (isinstance(error, DependsOnData) or translator.sizes_from_data):
                return None
            raise

    def _on_data(self, condition: Value, arguments: Sequence[Value]) -> Sequence[Value] | None:
        translator, steps = self._translator, self._translator.steps()
        start, before, keys = steps.mark(), dict(translator.variables), list[Key]()
        obstacles = {what: list(labels) for what, labels in translator.obstacles.items()}
        add = self._branch if self._n.code == "IF" else self._loop
        while True:
            try:
                if (results := add(condition, arguments, before, keys)) is None:
                    if translator.obstacles != obstacles and self._is_decided_by_inputs(condition):
                        translator.obstacles = obstacles
                    return None
            except _Assigns as more:
                keys += more.keys
                steps.undo(start)
            except (Unsupported, ValidationError) as error:
                if isinstance(error, dims.NeedsNumber) or not self._is_decided_by_inputs(condition):
                    raise
                return None
            else:
                count = len(results) - len(keys)
                translator.variables = before | dict(zip(keys, results[count:]))
                return results[:count]

    def _is_decided_by_inputs(self, condition: Value) -> bool:
        """What cannot be a step may still be inlined, for each value of the few numbers that its condition reads."""
        try:
            self._translator.evaluator.values(condition)
        except NeedsValues as needed:
            self._translator.deciding_inputs |= needed.inputs
            return True
        except DependsOnData:
            pass
        return False

    def _assigned(self, before: dict[Key, Value], keys: Sequence[Key]) -> list[Value]:
        """The variables `keys`, at the end of a body."""
        after = self._translator.variables
        if more := [key for key in before if after[key] is not before[key] and key not in keys]:
            raise _Assigns(more)
        return [after[key] for key in keys]

    def _branch(
        self, condition: Value, arguments: Sequence[Value], before: dict[Key, Value], keys: Sequence[Key]
    ) -> list[Value] | None:
        def side(name: str) -> list[Value] | None:
            self._translator.variables = dict(before)
            if (results := self._inline(name, arguments)) is None:
                return None
            if len(results) != len(self._n.outputs):
                raise Damaged(f"it has {len(self._n.outputs)} outputs, not {len(results)}")
            if not self._translator.handles.keys().isdisjoint(results):
                raise Unsupported("that chooses a variable by data")
            return [*results, *self._assigned(before, keys)]

        return self._translator.steps().branch(
            self._origin, condition, [lambda _: side("then"), lambda _: side("else")]
        )

    def _loop(
        self, condition: Value, arguments: Sequence[Value], before: dict[Key, Value], keys: Sequence[Key]
    ) -> list[Value] | None:
        # Converters carry weights, sizes and handles round a loop unchanged. Those stay what they are.
        body = called_subgraph(self._translator.file, self._n.option("body_subgraph_index"), self._depth)
        if not len(arguments) == len(body.inputs) == len(body.outputs):
            raise Damaged(f"it carries {len(arguments)} values, and its body does not")
        changing = [place for place in range(len(arguments)) if body.inputs[place] != body.outputs[place]]
        if any(arguments[place] in self._translator.handles for place in changing):
            raise Unsupported("that chooses a variable by data")

        def among_arguments(values: Sequence[Value]) -> list[Value]:
            changed = dict(zip(changing, values))
            return [changed.get(place, value) for place, value in enumerate(arguments)]

        def iterate(values: Sequence[Value]) -> list[Value] | None:
            self._translator.variables = before | dict(zip(keys, values[len(changing) :]))
            results = self._inline("body", among_arguments(values))
            if results is None or (goes_on := self._condition(results)) is None:
                return None
            return [goes_on, *(results[place] for place in changing), *self._assigned(before, keys)]

        carried = [*(arguments[place] for place in changing), *(before[key] for key in keys)]
        results = self._translator.steps().loop(self._origin, condition, carried, iterate)
        return None if results is None else [*among_arguments(results), *results[len(changing) :]]

    def _inline(self, role: str, arguments: Sequence[Value]) -> list[Value] | None:
        translator, index = self._translator, self._n.option(f"{role}_subgraph_index")
        subgraph = called_subgraph(translator.file, index, self._depth)
        if len(arguments) != len(subgraph.inputs):
            raise Damaged(f"the subgraph {index} takes {len(subgraph.inputs)} inputs, and is given {len(arguments)}")
        translator.unrolled += 1 + len(subgraph.operators)
        if translator.unrolled > MAX_UNROLLED_OPERATORS:
            raise _TooLong(f"that unrolls to over {MAX_UNROLLED_OPERATORS:,} operators")
        results = translator.run(subgraph, dict(zip(subgraph.inputs, arguments)), subgraph.outputs, self._depth + 1)
        return None if None in results or translator.lost_a_variable else list(filter(None, results))
