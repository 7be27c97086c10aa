"""The file that `SessionOptions.enable_profiling` asks for, in the same trace format."""

import json
import os
import threading
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from ..files import staged
from ..placement import OperatorPlacement

_MAX_EVENTS = 1_000_000  # As in ONNX Runtime.


class Profile:
    def __init__(self, prefix: str) -> None:
        self.start_ns = time.time_ns()
        self._name = f"{prefix}_{time.strftime('%Y-%m-%d_%H-%M-%S')}_{self.start_ns % 10**9:09}.json"
        self._events: list[dict[str, Any]] = []

    def time(self, run: Callable[[Any], Any], feed: Any) -> Any:
        start = time.time_ns()
        results = run(feed)
        if len(self._events) < _MAX_EVENTS:
            self._events.append(self._event("Session", "model_run", start, time.time_ns(), {}))
        return results

    def write(self, operators: Iterable[tuple[OperatorPlacement, str]]) -> str:
        """Each operator comes with its provider. A backend runs a graph whole, so none has a time of its own."""
        now = time.time_ns()
        nodes = [
            self._event("Node", f"{found.label}_kernel_time", now, now, {"op_name": found.op, "provider": provider})
            for found, provider in operators
        ]
        with staged(Path(self._name)) as file:
            file.write_text(json.dumps([*self._events, *nodes]), "utf-8")
        return self._name

    def _event(self, category: str, name: str, start: int, end: int, arguments: dict[str, str]) -> dict[str, Any]:
        where = {"pid": os.getpid(), "tid": threading.get_native_id()}
        when = {"ph": "X", "ts": (start - self.start_ns) // 1000, "dur": (end - start) // 1000}
        return {"cat": category, "name": name, **where, **when, "args": arguments}
