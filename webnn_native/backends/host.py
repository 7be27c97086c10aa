"""The host, which runs ONNX nodes as their file has them: ONNX Runtime's CPU provider, or else `onnx.reference`."""

import contextlib
import functools
import importlib.util
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from ..errors import NotSupportedError
from ..importers.plan import HostStep
from ..runtime.host import Appended, OnHost, Runner
from .base import Settings
from .onnxruntime.session import original_session_class, session_options

_WITHOUT_ARRAYS = re.compile(r"bfloat16|float[468]_.*|u?int[24]|complex\d+")
# Some of ONNX Runtime's kernels find only when they run that they lack a case.
_LACKING = re.compile(r"ONNXRuntimeError.*(unsupported|not supported|not.implemented|only supports?)", re.I | re.S)


def has_runtime() -> bool:
    try:
        return importlib.util.find_spec("onnxruntime") is not None
    except ImportError:
        return False


def has_arrays_of(types: Iterable[str]) -> bool:
    """Whether ONNX Runtime's Python interface takes and gives all of these."""
    return not any(map(_WITHOUT_ARRAYS.fullmatch, types))


class Host:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._has_runtime = has_runtime()
        self.domains = ("", "ai.onnx.ml", *(["com.microsoft"] if self._has_runtime else []))
        self.advice = "Replace those nodes, or " if self._has_runtime else 'Install "webnn-native[onnxruntime]", or '

    def describe(self, model: bytes) -> list[tuple[str, Sequence[int | str | None]]]:
        return [(output.type, output.shape) for output in self._session(model, threads=1).get_outputs()]

    def compile(self, step: HostStep, reads: list[str], threads: int | None) -> OnHost:
        """`reads` names the user's inputs among the step's."""
        if step.appends:
            return OnHost(step, lambda _, inputs: [Appended(*(inputs[name] for name in step.appends))], reads)
        with contextlib.suppress(NotSupportedError):  # It lacks the newest operators, and kernels for the rarer types.
            if has_arrays_of(step.types.values()):
                return OnHost(step, functools.partial(_run, self._session(step.model, threads), step), reads)
        return OnHost(step, _on_reference(step), reads)

    def _session(self, model: bytes, threads: int | None) -> Any:
        if not self._has_runtime:
            raise NotSupportedError
        options = session_options(replace(self._settings, threads=threads))
        # Rewriting a few nodes gains nothing.
        options.graph_optimization_level = type(options.graph_optimization_level).ORT_DISABLE_ALL
        try:
            return original_session_class()(model, options, providers=["CPUExecutionProvider"])
        except Exception as error:  # Its exceptions have no common base.
            raise NotSupportedError(f"(ONNX Runtime: {str(error).rpartition(' : ')[2].strip()})") from error


def _run(session: Any, step: HostStep, outputs: list[str], inputs: dict[str, Any]) -> Sequence[Any]:
    try:
        return session.run(outputs, inputs)
    except Exception as error:
        if _LACKING.search(str(error)):
            with contextlib.suppress(NotSupportedError):
                return _on_reference(step)(outputs, inputs)
        raise


def _on_reference(step: HostStep) -> Runner:
    from .reference.host import reference_runner  # It imports onnx.

    return reference_runner(step.model, step.types)
