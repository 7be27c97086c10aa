"""Checks one backend against the reference."""

import os
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ...context import MLContext, create_context
from ...errors import NotSupportedError, WebNNError
from ...ir.data_types import Array
from ...ir.graph import Node
from ..baseline_runtime import baseline_runtime_for
from ..differences import Difference, incomparable, typical_size
from ..recording import HOST
from ..subjects import off_device
from ..targets import again_on, as_arrays, files_of
from ..tolerances import Tolerances
from .baseline import Baseline
from .locate import Finding, Locator
from .report import Comparison, Mismatch, describe_input, unavailable
from .ties import decides


class BackendCheck:
    """`options` are those of `create_context`. A backend that is `demanded` fails where another is skipped."""

    def __init__(self, baseline: Baseline, name: str, options: Mapping[str, Any], demanded: bool) -> None:
        self._baseline, self._name, self._options, self._demanded = baseline, name, options, demanded

    def run(self) -> Comparison:
        try:
            context = create_context(backend=self._name, **self._options)
        except NotSupportedError as error:
            return self._absent(None, str(error))
        with context:
            backend = context._candidates.first
            so_far = Comparison(self._name, backend.device, "ok")
            tolerances = self._baseline.tolerances(backend.precision, backend.in_float16)
            try:
                copy, run = again_on(self._baseline.target, self._baseline.feeds, context)
                results, placement = as_arrays(run()), copy.placement
            except (NotSupportedError, OverflowError) as error:
                return self._absent(backend.device, str(error))
            except (WebNNError, IndexError) as error:  # The reference met no index that is out of range.
                with self._for_pieces() as pieces:
                    found = (locator.by_bisection(only_failures=True) for locator in self._locators(pieces, tolerances))
                    return so_far.faulted(
                        self._mismatch(next(filter(None, found), None), str(error), "failure"), "failed"
                    )
        own, others = placement._running()
        fell_back, total = [site for site in others if site.backend != HOST], len(own) + len(others)
        if fell_back and not own:
            return self._absent(backend.device, f"it ran nothing itself ({fell_back[0].reason})")
        so_far = so_far._replace(off_device=off_device(placement, backend.device))
        for count, what in ((len(fell_back), "fell back"), (len(others) - len(fell_back), "ran on the host")):
            so_far = so_far.noting(f"{count} of {total} operators {what}") if count else so_far
        return self.judge(so_far, results, tolerances)

    def _absent(self, device: str | None, why: str) -> Comparison:
        return (
            unavailable(self._name, device, why)
            if self._demanded
            else Comparison(self._name, device, "skipped", None, why)
        )

    def judge(self, so_far: Comparison, results: Mapping[str, Array], tolerances: Tolerances) -> Comparison:
        baseline = self._baseline
        differences = baseline.recording.differences(results, tolerances.of) | self._malformed(results)
        so_far = so_far._replace(largest_error=max((found.error for found in differences.values()), default=0))
        so_far = so_far._replace(accuracy=baseline.accuracy(results).error)
        wrong = {output: str(found) for output, found in differences.items() if found.wrong}
        faint = [name for name, array in baseline.outputs.items() if _is_faint(array, tolerances.of(None).grade.least)]
        if not wrong and not (faint and baseline.atol is None):
            return so_far
        with self._for_pieces() as context:
            locators = self._locators(context, tolerances)
            findings = [found for locator in locators if (found := locator.by_tracing())]
            finding = next((found for found in findings if found.cause != "accumulated"), None)
            if finding is None:
                # The first result to differ had inputs within tolerance, so if it is a choice, that was a near tie.
                ties = [found.node for found in findings if decides(found.node)]
                faults = baseline.faults(results, tolerances)
                excuses = {name: self._excuse(name, results, tolerances, ties, faults) for name in wrong}
                if all(excuses.values()):
                    notes = dict.fromkeys(map(str, excuses.values())) or [f"{faint} are too near 0 to tell"]
                    return so_far.noting(f"{'; '.join(notes)}, and each operator is right by itself")
                wrong = {name: faults.get(name, found) for name, found in wrong.items() if not excuses[name]}
                finding = self._blame(locators, findings, wrong)
        symptom = next(
            (f"output {name!r}: {found}" for name, found in wrong.items()), f"{faint} are too near 0 to show it"
        )
        return so_far.faulted(self._mismatch(finding, symptom, "combination"))

    def _blame(self, locators: Sequence[Locator], findings: Sequence[Finding], wrong: Iterable[str]) -> Finding | None:
        """Where the unexplained outputs start to differ, although each operator is right by itself."""
        recording = self._baseline.recording
        if recording.whole is not None and findings:
            values = [value for name in wrong if (value := recording.value_of(name))]
            findings = list(filter(None, [locators[0].by_tracing(values)]))
        return findings[0] if findings else next(filter(None, (found.by_bisection() for found in locators)), None)

    def _malformed(self, results: Mapping[str, Array]) -> dict[str, Difference]:
        found = {}
        for name, expected in self._baseline.outputs.items():
            if name not in results:
                found[name] = incomparable("it is missing")
            elif results[name].dtype != expected.dtype and expected.dtype.kind in "biuf":
                found[name] = incomparable(f"it is {results[name].dtype}, and the reference's is {expected.dtype}")
        return found

    def _excuse(
        self,
        name: str,
        results: Mapping[str, Array],
        tolerances: Tolerances,
        ties: Sequence[Node],
        faults: Container[str],
    ) -> str | None:
        """Why an output may differ although no operator is wrong."""
        baseline = self._baseline
        if name in self._malformed(results):
            return None
        if name not in faults:
            return "within the steps of its precision"
        if tie := baseline.tie_in(name, results[name], tolerances):
            return tie
        for node in ties if (baseline.rtol, baseline.atol) == (None, None) else ():
            if baseline.may_follow(name, node):
                return f"a near tie in {node.origin} went the other way"
        if baseline.rounding_explains(name, results[name]):
            how = "is random or unstable" if baseline.is_unstable(name) else "differs by no more than rounding moves it"
            return f"output {name!r} {how}"
        return None

    def _for_pieces(self) -> MLContext:
        # Cutting a graph up turns constants into inputs, which may need the fallback. The pieces are not worth keeping.
        options: dict[str, Any] = {**self._options, "fallback": True, "cache_dir": None}
        return create_context(backend=self._name, **options)

    def _locators(self, context: MLContext, tolerances: Tolerances) -> list[Locator]:
        return [Locator(context, piece.graph, piece.feeds, tolerances) for piece in self._baseline.recording.pieces]

    def _mismatch(self, finding: Finding | None, symptom: str, cause: str) -> Mismatch:
        if finding is None:
            return Mismatch(self._name, None, None, cause, [symptom])
        node, baseline, options = finding.node, self._baseline, self._options
        inputs = map(describe_input, node.roles, (value.data_type for value in node.inputs), finding.inputs)
        details = [*self._in_the_file(node.origin.label), *finding.details, *(f"input {text}" for text in inputs)]
        mismatch = Mismatch(self._name, node.op.lstrip("_"), node.origin.label, finding.cause, [*details, symptom])
        kept = {key: options[key] for key in ("device", "precision", "threads") if options.get(key)}
        if extra := options.get("backend_options"):
            kept["backend_options"] = {k: os.fspath(v) if isinstance(v, os.PathLike) else v for k, v in extra.items()}
        arguments = {"backends": [self._name], "rtol": baseline.rtol, "atol": baseline.atol, **kept}
        operator = (node, finding.inputs) if len(finding.inputs) == len(node.inputs) else None
        return replace(mismatch, _operator=operator, _options=arguments, _read=files_of(baseline.target))

    def _in_the_file(self, label: str) -> list[str]:
        runtime = baseline_runtime_for(self._baseline.target)
        return (
            [f"{runtime.format} node: {n.op} {label!r}" for n in runtime.nodes() if n.label == label][:1]
            if runtime
            else []
        )


def _is_faint(array: Array, least: float) -> bool:
    """Whether the least tolerance would hide an error as large as the values themselves."""
    return array.dtype.kind == "f" and bool(np.any(array)) and typical_size(array) < 10 * least
