"""Runs the suite's cases in another process, so that a runtime which crashes or hangs costs one case."""

import multiprocessing
import signal
from collections.abc import Mapping
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, Self

from ...context import create_context
from ...errors import NotSupportedError
from . import cases
from .networks import NetworkResult, check_network

TIMEOUT_SECONDS = 300


class Answer(NamedTuple):
    status: str  # "ok", "wrong", "crashed", "missing" or "usage".
    content: Any = None


class Worker:
    """A process that holds one backend's context. After a crash, the next request starts another."""

    def __init__(self, backend: str, options: Mapping[str, Any]) -> None:
        self._arguments = {**options, "backend": backend, "fallback": False, "cache_dir": None}
        self._process: Any = None
        self._pipe: Any = None

    def describe(self) -> Answer:
        """The backend's device and its `op_support_limits`."""
        return self._ask(None)

    def check(self, op: str, data_type: str, limits: Mapping[str, Any], seed: int) -> Answer:
        return self._ask((op, data_type, {op: limits[op]}, seed))

    def check_network(self, name: str) -> NetworkResult:
        status, content = self._ask(name)
        return content if status == "ok" else NetworkResult(name, status, content)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._stop()

    def _ask(self, request: object) -> Answer:
        if self._process is None:
            spawning = multiprocessing.get_context("spawn")  # A fork would inherit a runtime's locks, not its threads.
            self._pipe, far_end = spawning.Pipe()
            self._process = spawning.Process(target=_serve, args=(far_end, self._arguments), daemon=True)
            self._process.start()
            far_end.close()
        try:
            self._pipe.send(request)
            if self._pipe.poll(TIMEOUT_SECONDS):
                return self._pipe.recv()
            how = f"it gave no answer in {TIMEOUT_SECONDS} seconds"
        except (EOFError, OSError):
            self._process.join(10)
            how = f"its process ended with the status {self._process.exitcode}"
        self._stop()
        return Answer("crashed", how)

    def _stop(self) -> None:
        if self._process is not None:
            self._pipe.close()
            self._process.join(1)
            self._process.kill()
            self._process.join()
            self._process = None


def _serve(pipe: Connection, arguments: dict[str, Any]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to report.
    try:
        request = pipe.recv()
        try:
            context = create_context(**arguments)
        except (NotSupportedError, TypeError) as error:
            pipe.send(Answer("usage" if isinstance(error, TypeError) else "missing", str(error)))
            return
        backend = context._candidates.first
        while True:
            if context.lost:
                context = create_context(**arguments)
            try:
                if request is None:
                    answer = Answer("ok", (backend.device, context.op_support_limits()))
                elif isinstance(request, str):
                    # With the fallback, the report tells how much of a network the device took.
                    options: dict[str, Any] = arguments | {"fallback": True, "device": backend.device}
                    answer = Answer("ok", check_network(request, options.pop("backend"), options))
                else:
                    half = backend.precision == "float16" or backend.in_float16
                    fault = cases.check(context, cases.samples(*request), half, backend.precision)
                    answer = Answer("wrong" if fault else "ok", fault)
            except Exception as error:  # A fault of ours is a finding too, and the rest must still run.
                answer = Answer("wrong", f"{type(error).__name__}: {error}")
            pipe.send(answer)
            request = pipe.recv()
    except (EOFError, OSError):
        return
