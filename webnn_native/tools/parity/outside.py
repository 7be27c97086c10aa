"""Checks the reference itself, against outputs from elsewhere or against the baseline runtime."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ...context import create_context
from ...errors import NotSupportedError, OperationError, ValidationError, WebNNError
from ...ir import arrays
from ...ir.data_types import Array
from ...loading import load
from ..baseline_runtime import BaselineRuntime, FileNode
from ..differences import Tolerance
from ..targets import as_arrays
from ..tolerances import Tolerances
from .baseline import Baseline
from .report import Comparison, Mismatch

_VALUES_AT_ONCE = 64
_MAX_NOTE = 200


def check_expected(baseline: Baseline, expected: Mapping[str, Any], precision: str) -> Comparison:
    names = list(baseline.target.outputs)
    if not expected or any(name not in names for name in expected):
        raise TypeError(f"expected must hold some of the outputs {names}; got {list(expected)}")
    given = {name: _as_output(value, name, baseline.outputs.get(name)) for name, value in expected.items()}
    found, wrong = _judged(
        Comparison("expected", None, "ok"), baseline, as_arrays(given), baseline.tolerances(precision)
    )
    if left := [name for name in names if name not in expected]:
        found = found.noting(f"nothing was given for {left}")
    if not wrong:
        return found
    name = next(iter(wrong))
    details = [f"output {name!r}: {wrong[name]}"]
    whole, value = baseline.recording.whole, baseline.recording.value_of(name)
    origin = next((node.origin for node in (whole.graph.nodes if whole else ()) if value in node.outputs), None)
    if origin is None:
        return found.faulted(Mismatch("expected", None, None, "outside", details))
    details.append("Only outputs were given, so this is the operator that makes it.")
    return found.faulted(Mismatch("expected", origin.op.lstrip("_"), origin.label, "outside", details))


def _as_output(value: Any, name: str, like: Array | None) -> Any:
    if like is None:  # A sequence or a map.
        return value
    if not like.size and not np.size(value):  # JSON does not keep the shape of an empty array.
        return like
    return arrays.as_array(value, f"expected {name!r}") if like.dtype.kind in "biuf" else np.asarray(value)


def check_baseline_runtime(baseline: Baseline, own_runtime: BaselineRuntime, threads: int | None) -> Comparison:
    so_far = Comparison(own_runtime.name, "cpu", "ok")
    try:
        given = as_arrays(own_runtime.start(baseline.feeds, list(baseline.target.outputs), threads, optimized=False)())
    except NotSupportedError as obstacle:
        return Comparison(own_runtime.name, None, "skipped", None, str(obstacle).partition("\n")[0][:_MAX_NOTE])
    except OperationError as error:
        return so_far.faulted(Mismatch(own_runtime.name, None, None, "outside", [str(error)]), "failed")
    found, wrong = judge_baseline_runtime(baseline, own_runtime, given)
    tolerances = baseline.tolerances(own_runtime.precision)
    if not wrong:
        return found
    name = next(iter(wrong))
    details = [f"output {name!r}: {wrong[name]}"]
    culprit = _first_differing_node(
        baseline, own_runtime, threads, tolerances.with_steps(baseline.recording.value_of(name))
    )
    if culprit is None:
        return found.faulted(Mismatch(own_runtime.name, None, None, "outside", details))
    node, problem = culprit
    return found.faulted(Mismatch(own_runtime.name, node.op, node.label, "outside", [problem, *details]))


def judge_baseline_runtime(
    baseline: Baseline, own_runtime: BaselineRuntime, given: Mapping[str, Array]
) -> tuple[Comparison, dict[str, str]]:
    so_far = Comparison(own_runtime.name, "cpu", "ok")
    found, wrong = _judged(so_far, baseline, given, baseline.tolerances(own_runtime.precision))
    unstable = [name for name in wrong if name in baseline.outputs and baseline.is_unstable(name)]
    if unstable and (baseline.rtol, baseline.atol) == (None, None):
        found = found.noting(f"{unstable} could not be compared: they are random, or follow from the last bits")
        found = found._replace(status="skipped")
        wrong = {name: problem for name, problem in wrong.items() if name not in unstable}
    return found, wrong


def _judged(
    found: Comparison, baseline: Baseline, given: Mapping[str, Array], tolerances: Tolerances
) -> tuple[Comparison, dict[str, str]]:
    """With the outputs that are wrong, and what is wrong about each."""
    differences, wrong = baseline.recording.differences(given, tolerances.with_steps), {}
    for name, fault in baseline.faults(given, tolerances).items():
        if tie := baseline.tie_in(name, given[name], tolerances):
            found = found.noting(tie)
        elif baseline.rounding_explains(name, given[name]) and not baseline.is_unstable(name):
            found = found.noting(f"output {name!r} differs by no more than rounding moves it")
        else:
            wrong[name] = fault
    largest = max(difference.error for difference in differences.values())
    return found._replace(largest_error=largest, accuracy=baseline.accuracy(given).error), wrong


def _first_differing_node(
    baseline: Baseline, own_runtime: BaselineRuntime, threads: int | None, tolerance: Tolerance
) -> tuple[FileNode, str] | None:
    """The first node of the file whose result differs between the reference and the baseline runtime, and how."""
    makers = {name: node for node in own_runtime.nodes() for name in node.outputs}
    listed = list(makers)
    for names in (listed[start : start + _VALUES_AT_ONCE] for start in range(0, len(listed), _VALUES_AT_ONCE)):
        try:
            with create_context(backend="reference") as context:
                cut = load(own_runtime.model, context, outputs=names)
                ours = cut.run({name: baseline.feeds[name] for name in cut.inputs})
            theirs = own_runtime.start(baseline.feeds, names, threads, optimized=False)()
        except (WebNNError, ValidationError):  # An inner value may be of a kind that cannot be an output.
            continue
        for name in (name for name in names if isinstance(ours[name], np.ndarray)):
            if (difference := tolerance.compare(np.asarray(theirs[name]), ours[name])).wrong:
                return makers[name], str(difference)
    return None
