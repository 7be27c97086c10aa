"""`parity`: one model or graph on several backends, beside the reference."""

import math
import os
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ...backends.registry import tried_unasked
from ...context import create_context
from ...errors import FallbackWarning, NotSupportedError
from ...ops.call import Call
from ..baseline_runtime import baseline_runtime_for
from ..subjects import Subject
from ..targets import Target, files_of
from .backends import BackendCheck
from .baseline import Baseline
from .outside import check_baseline_runtime, check_expected
from .report import Comparison, Mismatch, ParityReport, unavailable


def parity(
    target: Target,
    inputs: Mapping[str, ArrayLike] | None = None,
    *,
    backends: Sequence[str] | None = None,
    expected: Mapping[str, ArrayLike] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    **context_options: Any,
) -> ParityReport:
    """Run a `Model` or an `MLGraph` on each backend, and compare it with the reference at exact precision.

    Args:
        target: What to run.
        inputs: The data to run it on. Without any, seeded inputs are made up.
        backends: Names as `create_context` takes them. One that is missing, or that leaves every operator to its
            fallback, is a failure. None is every backend that is available.
        expected: Outputs from elsewhere, by name, to check the reference against. Without them a model's are taken
            from ONNX Runtime or LiteRT, if that is installed.
        rtol: The error allowed in an element is `atol + rtol * abs(reference)`. None follows the type and precision.
        atol: None follows the type and the precision too, in proportion to the size of the tensor's values.
        context_options: For `create_context`.
    """
    return check(Subject.of(target, inputs), backends, expected, rtol, atol, context_options)


def check(
    subject: Subject,
    backends: Sequence[str] | None,
    expected: Mapping[str, ArrayLike] | None,
    rtol: float | None,
    atol: float | None,
    context_options: Mapping[str, Any],
) -> ParityReport:
    call = Call(None, "parity", "")
    if "backend" in context_options:
        call.fail("name the backends in backends=[...]")
    names = None if backends is None else call.check_items("backends", backends)
    if names is not None and not (names and all(isinstance(name, str) for name in names)):
        call.fail(f"backends must be a list of one or more names; got {backends!r}")
    for name, bound in (("rtol", rtol), ("atol", atol)):
        if bound is not None and not 0 <= call.check_real(name, bound) < math.inf:
            call.fail(f"{name} must be finite and not negative; got {bound}")
    if isinstance(expected, str | os.PathLike) or not isinstance(expected, Mapping | None):
        call.fail(f"expected must be a dict of arrays, such as numpy.load gives; got {type(expected).__name__}")
    rtol, atol = (None if bound is None else float(bound) for bound in (rtol, atol))

    target, feeds, model = subject.target, subject.feeds, subject.record()
    settings: dict[str, Any] = {
        "precision": context_options.get("precision"),
        "rtol": rtol,
        "atol": atol,
    }
    try:
        baseline = Baseline(target, feeds, rtol, atol, bool(context_options.get("skip_padding")))
    except IndexError as error:
        rejected = Mismatch("reference", None, None, "outside", [f"the model rejects these inputs: {error}"])
        return ParityReport(
            [Comparison("reference", "cpu", "failed", None, "", rejected)], settings, model, files_of(target)
        )
    with warnings.catch_warnings(action="ignore", category=FallbackWarning):
        outside = [] if expected is None else [check_expected(baseline, expected, settings["precision"] or "exact")]
        comparisons = [
            BackendCheck(baseline, name, context_options, demanded=names is not None).run()
            for name in dict.fromkeys(names or _candidates(context_options))
        ]
        if expected is None and (runtime := baseline_runtime_for(target)):
            outside.append(check_baseline_runtime(baseline, runtime, context_options.get("threads")))
    if all(found.status == "skipped" for found in comparisons):
        comparisons = [unavailable(found.backend, found.device, found.note) for found in comparisons]
    filled = [array for array in baseline.outputs.values() if array.size]
    if filled and all(array.dtype.kind == "f" and np.isnan(array).all() for array in filled):
        outside.append(
            unavailable("reference", "cpu", "every output is NaN, so nothing was checked; give other inputs")
        )
    return ParityReport([*comparisons, *outside], settings, model, files_of(target))


def _candidates(options: Mapping[str, Any]) -> list[str]:
    """The reference is one only where it differs from itself, or where there is nothing else."""
    others = [found.name for found in tried_unasked() if found.available and found.name != "reference"]
    if options.get("backend_options"):
        others = [name for name in others if _takes(name, options)] or ["auto"]
    elif options.get("precision") not in (None, "exact") or not others:
        others.append("reference")
    return others


def _takes(name: str, options: Mapping[str, Any]) -> bool:
    try:
        create_context(backend=name, **options).destroy()
    except (TypeError, NotSupportedError):
        return False
    return True
