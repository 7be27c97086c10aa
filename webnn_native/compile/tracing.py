"""Shows the graph after each pass: to whoever set `WEBNN_NATIVE_DUMP`, and to the tests, which verify it."""

import itertools
import os
from collections.abc import Callable
from pathlib import Path

from ..autotune.background import stop_if_cancelled
from ..errors import OperationError
from ..ir.graph import Graph
from ..ir.printer import graph_text

DUMP_VARIABLE = "WEBNN_NATIVE_DUMP"

# Each is called with a graph and the name of the pass that made it.
observers: list[Callable[[Graph, str], None]] = []

_dumps = itertools.count()


def traced(name: str, graph: Graph) -> Graph:
    stop_if_cancelled()
    if folder := os.environ.get(DUMP_VARIABLE):
        _dump(graph, Path(folder, f"{os.getpid()}-{next(_dumps):04}-{name}.txt"))
    for observe in observers:
        observe(graph, name)
    return graph


def _dump(graph: Graph, path: Path) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(graph_text(graph), encoding="utf-8")
    except OSError as error:
        raise OperationError(f"{DUMP_VARIABLE}: cannot write {path}: {error.strerror}") from error
