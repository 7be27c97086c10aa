"""The reference's answer for one set of inputs, and what may excuse a difference from it."""

import functools

import numpy as np

from ...autotune.tolerances import errors
from ...context import create_context
from ...ir.data_types import Array
from ...ir.graph import Graph, Node, Value
from ...passes.optimize.dead_code import prune
from ..differences import root_mean_square, typical_size
from ..recording import Recording, record
from ..targets import Target
from ..tolerances import Tolerances
from .replay import run_nodes
from .ties import near_tie

# An error is put down to rounding if it is at most this many times what disturbing the reference causes.
_SPREADS = 10
_VACUOUS_SHARE = 0.1  # Of an output's size. If rounding may explain that much, agreement says nothing.


class Baseline:
    def __init__(
        self,
        target: Target,
        feeds: dict[str, Array],
        rtol: float | None,
        atol: float | None,
        skip_padding: bool = False,
    ) -> None:
        self.target, self.feeds, self.rtol, self.atol = target, feeds, rtol, atol
        self.recording = record(target, feeds, skip_padding)
        self.outputs = self.recording.outputs

    def tolerances(self, precision: str, half: bool = False) -> Tolerances:
        return self.recording.tolerances(precision, self.rtol, self.atol, half)

    def tie_in(self, output: str, actual: Array, tolerances: Tolerances) -> str | None:
        """A note, if the output is labels or truths that differ only where the scores are too close to call."""
        whole, value = self.recording.whole, self.recording.value_of(output)
        if whole is None or value is None or actual.shape != self.outputs[output].shape:
            return None
        given = {found: whole.feeds[name] for name, found in whole.graph.inputs.items()}

        def reference(wanted: Value) -> Array:
            if wanted.weight is not None or wanted in given:
                return given[wanted] if wanted.weight is None else wanted.weight.array()
            with create_context(backend="reference") as context:
                return run_nodes(context, whole.graph.nodes, given, [wanted])[0][wanted]

        node = near_tie(whole.graph, value, actual, tolerances, reference)
        return None if node is None else f"output {output!r} differs only at a near tie in {node.origin}"

    def may_follow(self, output: str, node: Node) -> bool:
        """Whether the output depends on the node, as far as that can be told past host steps."""
        whole, value = self.recording.whole, self.recording.value_of(output)
        return whole is None or value is None or node in prune(Graph({}, whole.graph.nodes, {output: value})).nodes

    def rounding_explains(self, output: str, actual: Array) -> bool:
        """Whether the reference itself moves about as far when its sums are rounded differently, or it is run again."""
        if (self.rtol, self.atol) != (None, None) or output not in self.outputs:
            return False
        spread, expected = self._spread(output), self.outputs[output]
        if spread == np.inf or actual.shape != expected.shape or not spread:
            return spread == np.inf
        return root_mean_square(errors(self.recording.hide({output: actual})[output], expected)) <= _SPREADS * spread

    def is_unstable(self, output: str) -> bool:
        """Whether it is random, or so sensitive that no two runtimes have to agree on it."""
        spread = self._spread(output)
        return spread == np.inf or (
            spread > 0 and _SPREADS * spread > _VACUOUS_SHARE * typical_size(self.outputs[output])
        )

    def _spread(self, output: str) -> float:
        first, second = self.outputs[output], self._disturbed.outputs.get(output)
        if second is None or first.shape != second.shape:
            return np.inf
        if first.dtype.kind == "f":
            return root_mean_square(errors(second, first))
        return 0 if np.array_equal(first, second) else np.inf

    @functools.cached_property
    def _disturbed(self) -> Recording:
        return record(self.target, self.feeds, self.recording.padding is not None, disturbed=True)
