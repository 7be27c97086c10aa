"""Runs what WebNN cannot express: on stock ONNX Runtime where that is installed, and else on `onnx.reference`."""

import contextlib
import importlib.util
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..backends.base import Settings
from ..backends.onnxruntime.session import session_options, stock_session_class
from ..errors import NotSupportedError, OperationError, ValidationError
from ..importers.plan import HostStep
from ..ir.data_types import Array
from ..runtime.executable import Executable
from ..signature import NOTHING

# ONNX Runtime's Python interface has no arrays of these.
_EXOTIC = re.compile(r"bfloat16|float[468]_.*|u?int[24]|complex\d+")
# Some of its kernels find only when they run that they lack a case.
_LACKING = re.compile(r"ONNXRuntimeError.*(unsupported|not supported|not.implemented|only supports?)", re.I | re.S)
_BAD_INDEX = re.compile(r"indices element out of data bounds|invalid indice|Out of range value in index|out of bounds")

Runner = Callable[[list[str], dict[str, Any]], Sequence[Any]]


def has_runtime() -> bool:
    try:
        return importlib.util.find_spec("onnxruntime") is not None
    except ImportError:
        return False


class Host:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._has_runtime = has_runtime()
        self.domains = ("", "ai.onnx.ml", *(["com.microsoft"] if self._has_runtime else []))
        self.advice = "Replace those nodes, or " if self._has_runtime else 'Install "webnn-native[onnxruntime]", or '

    def describe(self, model: bytes) -> list[tuple[str, Sequence[int | str | None]]]:
        return [(output.type, output.shape) for output in self._session(model, Settings(threads=1)).get_outputs()]

    def runner(self, step: HostStep) -> Runner:
        if not any(map(_EXOTIC.fullmatch, step.types.values())):
            # ONNX Runtime lacks the newest operators, and many kernels for the rarer types.
            with contextlib.suppress(NotSupportedError):
                return self._session(step.model, self._settings).run
        return _on_reference(step)

    def _session(self, model: bytes, settings: Settings) -> Any:
        if not self._has_runtime:
            raise NotSupportedError
        options = session_options(settings)
        # The nodes are as the file has them, and rewriting a few of them gains nothing.
        options.graph_optimization_level = type(options.graph_optimization_level).ORT_DISABLE_ALL
        try:
            return stock_session_class()(model, options, providers=["CPUExecutionProvider"])
        except Exception as error:  # Its exceptions have no common base.
            raise NotSupportedError(f"(ONNX Runtime: {str(error).rpartition(' : ')[2].strip()})") from error


def _on_reference(step: HostStep) -> Runner:
    from .host_reference import reference_runner

    return reference_runner(step.model, step.types)


class OnHost(Executable):
    def __init__(self, step: HostStep, host: Host, input_names: Mapping[str, str]) -> None:
        """`input_names` has the model's own name for those of the step's inputs that have one."""
        self._run, self._outputs, self._input_names = host.runner(step), list(step.outputs), input_names
        self._step = step
        self._booleans = [name for name in step.inputs if step.types[name] == "bool"]

    def run(self, inputs: dict[str, Array]) -> dict[str, Array]:
        feeds = {name: None if value is NOTHING else value for name, value in inputs.items()}
        feeds.update((name, inputs[name].view(bool)) for name in self._booleans)
        try:
            results = self._results(feeds)
        except (MemoryError, NotSupportedError):
            raise
        except Exception as error:  # Neither runtime's exceptions have a common base.
            raise self._explained(error) from error
        return {name: NOTHING if value is None else value for name, value in zip(self._outputs, results)}

    def _results(self, feeds: dict[str, Any]) -> Sequence[Any]:
        try:
            return self._run(self._outputs, feeds)
        except Exception as error:
            if not _LACKING.search(str(error)):
                raise
            with contextlib.suppress(NotSupportedError):
                return _on_reference(self._step)(self._outputs, feeds)
            raise

    def _explained(self, error: Exception) -> Exception:
        given = f", which reads the inputs {sorted(self._input_names.values())}," if self._input_names else ""
        message = f"a step on the host{given} failed: {error}"
        if _BAD_INDEX.search(str(error)):
            return IndexError(message)
        return ValidationError(message) if type(error).__name__ == "InvalidArgument" else OperationError(message)
