"""`parity`: one model or graph on several backends, beside the reference."""

import math
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ...backends.registry import available_backends
from ...context import MLContext, create_context
from ...errors import FallbackWarning, NotSupportedError, WebNNError
from ...ir import arrays, dims
from ...ir.data_types import Array
from ...ir.graph import Graph, Value
from ...model import Model
from ...ops.call import Call
from ...passes.specialize import specialize
from ...placement import Placement
from ..targets import Target, feeds_for, files_of, graph_on
from .locate import Finding, Locator
from .report import Comparison, Mismatch, ParityReport, describe_input
from .stock import first_differing_node, onnx_file_of, run_stock
from .tolerances import Difference, Tolerance, Tolerances

_STOCK = "stock ONNX Runtime"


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
            from stock ONNX Runtime, if that is installed.
        rtol: The error allowed in an element is `atol + rtol * abs(reference)`. None follows the type and precision.
        atol: None follows the type and the precision too, in proportion to the size of the tensor's values.
        context_options: For `create_context`.
    """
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

    with warnings.catch_warnings(action="ignore", category=FallbackWarning):
        session = _Session(target, feeds_for(target, inputs), context_options, rtol, atol)
        outside = [] if expected is None else [session.check_expected(expected)]
        comparisons = [
            session.check_backend(name, demanded=names is not None)
            for name in dict.fromkeys(names or _candidates(context_options))
        ]
        if expected is None and isinstance(target, Model):
            outside.append(session.check_stock(target))
    if all(found.status == "skipped" for found in comparisons):
        comparisons = [_failed(found.backend, found.device, found.note) for found in comparisons]
    settings = {
        "inputs": {name: {"shape": a.shape, "data_type": a.dtype.name} for name, a in session.feeds.items()},
        "inputs_made_up": inputs is None,
        "precision": context_options.get("precision"),
        "rtol": rtol,
        "atol": atol,
    }
    return ParityReport([*comparisons, *outside], settings, files_of(target))


def _candidates(options: Mapping[str, Any]) -> list[str]:
    """The reference is one only where it differs from itself, or where there is nothing else."""
    others = [found.name for found in available_backends() if found.available and found.name != "reference"]
    if options.get("backend_options"):
        others = [name for name in others if _takes(name, options)] or ["auto"]
    elif options.get("precision") == "float16" or not others:
        others.append("reference")
    return others


def _takes(name: str, options: Mapping[str, Any]) -> bool:
    try:
        create_context(backend=name, **options).destroy()
    except (TypeError, NotSupportedError):
        return False
    return True


def _failed(name: str, device: str | None, why: str) -> Comparison:
    return Comparison(name, device, "failed", None, "", Mismatch(name, None, None, "unavailable", [why]))


class _Session:
    """The reference's answer for one set of inputs, and the checks against it."""

    def __init__(
        self, target: Target, feeds: dict[str, Array], options: dict[str, Any], rtol: float | None, atol: float | None
    ) -> None:
        self.feeds = feeds
        self._target, self._options, self._rtol, self._atol = target, options, rtol, atol
        with create_context(backend="reference") as context:
            built = graph_on(target, feeds, context)
            self._reference = context.compute(built, feeds)
            source = built._live().source.graph
        sources = dims.name_sources({name: value.shape for name, value in source.inputs.items()})
        self._graph: Graph = specialize(source, {n: feeds[name].shape[axis] for n, (name, axis) in sources.items()})

    def check_backend(self, name: str, demanded: bool) -> Comparison:
        try:
            context = create_context(backend=name, **self._options)
        except NotSupportedError as error:
            return _failed(name, None, str(error)) if demanded else Comparison(name, None, "skipped", None, str(error))
        with context:
            device = context._candidates.first.device
            try:
                results, placement = self._run(context)
            except (NotSupportedError, OverflowError) as error:
                refused = _failed(name, device, str(error))
                return refused if demanded else Comparison(name, device, "skipped", None, str(error))
            except WebNNError as error:
                finding = self._locator(name, self._tolerances(False), lambda found: found.by_bisection(True))
                return Comparison(
                    name, device, "failed", None, "", self._mismatch(name, finding, str(error), "failure")
                )
        own, fell_back = placement._running()
        if fell_back and not own:
            why = f"it ran nothing itself ({fell_back[0].reason})"
            return _failed(name, device, why) if demanded else Comparison(name, device, "skipped", None, why)
        note = f"{len(fell_back)} of {len(own) + len(fell_back)} operators fell back" if fell_back else ""
        rounds = context._candidates.first.precision == "float16"
        return self._judge(Comparison(name, device, "ok", None, note), results, self._tolerances(rounds))

    def check_expected(self, expected: Mapping[str, ArrayLike]) -> Comparison:
        if not expected or any(name not in self._reference for name in expected):
            raise TypeError(f"expected must hold some of the outputs {list(self._reference)}; got {list(expected)}")
        given = {name: arrays.as_array(expected[name], f"expected {name!r}") for name in expected}
        error, wrong = self._against_outside(given, self._options.get("precision") == "float16")
        if wrong is None:
            return Comparison("expected", None, "ok", error)
        name, problem = wrong
        output = self._graph.outputs.get(name)
        origin = next((node.origin for node in self._graph.nodes if output in node.outputs), None)
        details = [f"output {name!r}: {problem}", "Only outputs were given, so this is the operator that makes it."]
        op, label = (None, None) if origin is None else (origin.op.lstrip("_"), origin.label)
        return Comparison("expected", None, "mismatch", error, "", Mismatch("expected", op, label, "outside", details))

    def check_stock(self, model: Model) -> Comparison:
        threads = self._options.get("threads")
        try:
            given = run_stock(model._source.path, self.feeds, list(self._reference), threads)
        except NotSupportedError as obstacle:
            return Comparison(_STOCK, None, "skipped", None, str(obstacle).partition("\n")[0][:200])
        error, wrong = self._against_outside(given, half=False)
        if wrong is None:
            return Comparison(_STOCK, "cpu", "ok", error)
        tolerance = self._tolerance_of(wrong[0], self._tolerances(False).with_steps)
        found = first_differing_node(model, self.feeds, threads, lambda ours, theirs: _problem(theirs, ours, tolerance))
        details, op, label = [f"output {wrong[0]!r}: {wrong[1]}"], None, None
        if found is not None:
            node, problem = found
            op, label = node.op_type, node.name or node.output[0]
            details.insert(0, problem)
        return Comparison(_STOCK, "cpu", "mismatch", error, "", Mismatch(_STOCK, op, label, "outside", details))

    def _run(self, context: MLContext) -> tuple[dict[str, Array], Placement]:
        """As a user's own run would be made: a model keeps its named dimensions, where the backend takes them."""
        if isinstance(self._target, Model):
            model = Model(self._target._source, context)
            return model.run(self.feeds), model.placement
        graph = graph_on(self._target, self.feeds, context)
        return context.compute(graph, self.feeds), graph.placement

    def _judge(self, so_far: Comparison, results: Mapping[str, Array], tolerances: Tolerances) -> Comparison:
        name = so_far.backend
        differences = self._differences(results, tolerances.of)
        so_far = so_far._replace(largest_error=max((found.error for found in differences.values()), default=0))
        wrong = {output: found for output, found in differences.items() if found.wrong}
        if not wrong:
            return so_far
        values = [self._graph.outputs[output] for output in wrong]
        finding = self._locator(name, tolerances, lambda locator: locator.by_tracing(values))
        if finding is None or finding.cause == "accumulated":
            if not any(found.wrong for found in self._differences(results, tolerances.with_steps).values()):
                note = "within the steps of quantisation, and each operator is right by itself"
                return so_far._replace(note="; ".join(filter(None, (so_far.note, note))))
            finding = finding or self._locator(name, tolerances, Locator.by_bisection)
        output, difference = next(iter(wrong.items()))
        mismatch = self._mismatch(name, finding, f"output {output!r}: {difference}", "combination")
        return so_far._replace(status="mismatch", mismatch=mismatch)

    def _locator(
        self, name: str, tolerances: Tolerances, search: Callable[[Locator], Finding | None]
    ) -> Finding | None:
        # Cutting a graph up turns constants into inputs, which may need the fallback. The pieces are not worth keeping.
        options: dict[str, Any] = self._options | {"fallback": True, "cache_dir": None}
        with create_context(backend=name, **options) as context:
            return search(Locator(context, self._graph, self.feeds, tolerances))

    def _mismatch(self, name: str, finding: Finding | None, symptom: str, cause: str) -> Mismatch:
        if finding is None:
            return Mismatch(name, None, None, cause, [symptom])
        node = finding.node
        inputs = map(describe_input, node.roles, (value.data_type for value in node.inputs), finding.inputs)
        details = [*self._in_the_file(node.origin.label), *finding.details, *(f"input {text}" for text in inputs)]
        mismatch = Mismatch(name, node.op.lstrip("_"), node.origin.label, finding.cause, [*details, symptom])
        kept = {key: self._options[key] for key in ("device", "precision", "threads") if self._options.get(key)}
        if extra := self._options.get("backend_options"):
            kept["backend_options"] = {k: os.fspath(v) if isinstance(v, os.PathLike) else v for k, v in extra.items()}
        arguments = {"backends": [name], "rtol": self._rtol, "atol": self._atol, **kept}
        return replace(mismatch, _operator=(node, finding.inputs), _options=arguments, _read=files_of(self._target))

    def _in_the_file(self, label: str) -> list[str]:
        file = onnx_file_of(self._target) if isinstance(self._target, Model) else None
        nodes = () if file is None else file.nodes
        return [f"ONNX node: {n.op_type} {label!r}" for n in nodes if label == (n.name or n.output[0])][:1]

    def _tolerances(self, half: bool) -> Tolerances:
        return Tolerances(self._graph, half, self._rtol, self._atol)

    def _tolerance_of(self, output: str, rule: Callable[[Value], Tolerance]) -> Tolerance:
        return rule(self._graph.outputs[output]) if output in self._graph.outputs else Tolerance()  # It is empty.

    def _differences(self, results: Mapping[str, Array], rule: Callable[[Value], Tolerance]) -> dict[str, Difference]:
        return {
            name: self._tolerance_of(name, rule).compare(np.asarray(result), self._reference[name])
            for name, result in results.items()
        }

    def _against_outside(self, given: Mapping[str, Array], half: bool) -> tuple[float | None, tuple[str, str] | None]:
        """The largest error, and the first output that is wrong with what is wrong about it."""
        for name, array in given.items():
            if array.shape != self._reference[name].shape:
                return None, (name, _problem(array, self._reference[name], Tolerance()) or "")
        differences = self._differences(given, self._tolerances(half).with_steps)
        wrong = next(((name, str(found)) for name, found in differences.items() if found.wrong), None)
        return max(found.error for found in differences.values()), wrong


def _problem(outside: Array, reference: Array, tolerance: Tolerance) -> str | None:
    if outside.shape != reference.shape:
        return f"its shape is {list(outside.shape)}, and the reference's is {list(reference.shape)}"
    difference = tolerance.compare(outside, reference)
    return str(difference) if difference.wrong else None
