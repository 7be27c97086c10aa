"""The reference's answer for one set of inputs, and what may excuse a difference from it."""

import functools
from collections.abc import Mapping, Sequence

import numpy as np

from ...autotune.tolerances import errors
from ...context import create_context
from ...ir.data_types import Array
from ...ir.graph import Graph, Node, Value
from ...passes.optimize.dead_code import prune
from ...quantize.accuracy import Verdict
from ..accuracy import Example, accuracy
from ..differences import root_mean_square, typical_size
from ..float_meaning import rounds_activations
from ..recording import record
from ..targets import Target
from ..tolerances import Tolerances
from .replay import run_nodes
from .ties import near_tie

# An error is put down to rounding if it is at most this many times what disturbing the reference causes.
_SPREADS = 10
_VACUOUS_SHARE = 0.1  # Of an output's size. If rounding may explain that much, agreement says nothing.
# A run of a quantised model may be so many times as far from the float meaning as the reference's run of it is.
_TIMES_ITS_OWN_ERROR = 2
_HARMLESS_ERROR = 0.05  # What `optimize` allows by default.
_MEANINGFUL_ERROR = 0.5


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

    @functools.cached_property
    def is_quantized(self) -> bool:
        """Whether the model itself rounds activations to few bits."""
        return any(rounds_activations(node) for piece in self.recording.pieces for node in piece.graph.nodes)

    @functools.cached_property
    def meaning(self) -> Mapping[str, Array]:
        """The outputs with no activation rounded. A quantised model's own rounding is only one of many right ones."""
        return self._again(unrounded=True) if self.is_quantized else self.outputs

    def accuracy(self, results: Mapping[str, Array], more: Sequence[Example] = ()) -> Verdict:
        """How far some outputs are from the float meaning, in `optimize`'s terms. `more` are of other inputs."""
        exact = {name: self.meaning[name] for name in results if name in self.meaning}
        tolerances = self.tolerances("exact")
        steps = [name for name in exact if tolerances.with_steps(self.recording.value_of(name)).steps]
        return accuracy([Example(self.feeds, exact, results), *more], self.target.outputs, steps)

    def faults(self, results: Mapping[str, Array], tolerances: Tolerances) -> dict[str, str]:
        """What is wrong with each output that is further off than the steps of its precision explain."""
        differences = self.recording.differences(results, tolerances.with_steps)
        faults = {name: str(found) for name, found in differences.items() if found.wrong}
        if not self.is_quantized or (self.rtol, self.atol) != (None, None):
            return faults
        as_written = self.tolerances("exact")
        rounded = {
            name: result
            for name, result in results.items()
            if not differences[name].problem
            and (found := as_written.with_steps(self.recording.value_of(name))).grade.on_average
            and (result.dtype.kind == "f" or found.steps)
        }
        own = self.accuracy({name: self.outputs[name] for name in rounded}).error
        if own > _MEANINGFUL_ERROR:  # Its rounding is a part of what it computes.
            return faults
        error = self.accuracy(rounded).error
        if error > max(_HARMLESS_ERROR, _TIMES_ITS_OWN_ERROR * own):  # The reference may have been lucky.
            otherwise = self._rounded_otherwise
            own = max(own, self.accuracy({name: otherwise.get(name, self.outputs[name]) for name in rounded}).error)
        if error <= max(_HARMLESS_ERROR, _TIMES_ITS_OWN_ERROR * min(own, _MEANINGFUL_ERROR)):
            return {name: fault for name, fault in faults.items() if name not in rounded}
        if tolerances.adds_rounding:  # The reference has not rounded as much, so it cannot set the limit.
            return faults
        problem = f"its error against the model's float meaning is {error:.3g}, where the reference's is {own:.3g}"
        return faults | {name: problem for name in rounded if differences[name].error}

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
        spread, expected = self._spread(output), self.meaning[output]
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
        first, second = self.meaning[output], self._disturbed.get(output)
        if second is None or first.shape != second.shape:
            return np.inf
        if first.dtype.kind == "f":
            return root_mean_square(errors(second, first))
        return 0 if np.array_equal(first, second) else np.inf

    @functools.cached_property
    def _disturbed(self) -> Mapping[str, Array]:
        """Of the float meaning: that a quantised value at a tie moves by a step does not make a model unstable."""
        return self._again(disturbed=True, unrounded=True)

    @functools.cached_property
    def _rounded_otherwise(self) -> Mapping[str, Array]:
        return self._again(disturbed=True)

    def _again(self, **how: bool) -> Mapping[str, Array]:
        return record(self.target, self.feeds, self.recording.padding is not None, **how).outputs
