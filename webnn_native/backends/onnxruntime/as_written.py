"""Runs a whole ONNX model in one session of the CPU provider."""

import contextlib
import functools
from collections.abc import Iterable
from typing import Any

from ...errors import OperationError
from ...importers.plan import AsWritten
from ...ir.data_types import Array
from ...ir.graph import Graph
from ...runtime.executable import HostExecutable
from ..base import Backend
from ..interrupts import interruptibly
from . import optimizers
from .session import Prepared, Session, import_runtime, is_old_release, lend, limit_folding, session_options


def runs_models_as_written(backend: Backend) -> bool:
    """Old releases have faults that only a translation avoids."""
    is_plain = backend.name == "onnxruntime" and backend.device == "cpu" and not backend.settings.options
    return is_plain and backend.precision == "exact" and not is_old_release()


class WholeModel(HostExecutable):
    """`pieces` are the model's translation, which shows the optimisers that would harm it."""

    def __init__(self, model: AsWritten, outputs: Iterable[str], pieces: Iterable[Graph], backend: Backend) -> None:
        options, files = session_options(backend.settings), {n: w.stored_bytes() for n, w in model.weights.items()}
        # Without VNNI, its kernels for int8 weights saturate. This has it write those weights as uint8 there.
        options.add_session_config_entry("session.x64quantprecision", "1")
        limit_folding(options, model.weights.values())
        lend(files, options)
        harmful = {name for graph in pieces for name in optimizers.harmful_to(graph, is_old_release=False)}
        harmful.add("GatherToSliceFusion")  # A range that passes the end would be cut short, and give no error.
        disabled, names = sorted(harmful.union(optimizers.ALWAYS_DISABLED)), {name: name for name in outputs}
        self._forms = [Prepared(form, options, names, files, disabled) for form in model.forms]
        self._has_loops = model.has_loops
        self._first: Session | None = None
        with contextlib.suppress(OperationError):
            self._first = self._start(0) if len(self._forms) > 1 else None
        self._session = self._first or self._plain

    def run(self, inputs: dict[str, Array]) -> dict[str, Array]:
        try:
            return self._run_in(self._session, inputs)
        except OperationError:
            if self._session is not self._first:
                raise
        results = self._run_in(self._plain, inputs)
        self._session, self._first = self._plain, None
        return results

    @functools.cached_property
    def _plain(self) -> Session:
        return self._start(-1)

    def _start(self, form: int) -> Session:
        return Session(self._forms[form], ["CPUExecutionProvider"])

    def _run_in(self, session: Session, inputs: dict[str, Any]) -> dict[str, Array]:
        if not self._has_loops:
            return session.run(inputs)
        options = import_runtime().RunOptions()
        return interruptibly(lambda: session.run(inputs, options), lambda: setattr(options, "terminate", True))
