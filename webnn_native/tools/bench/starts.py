"""How long a model takes to give its first answer, and how much memory.

Each row has a process of its own. In a shared one, the first would pay for the imports, and the later ones would reuse
memory that the earlier ones had freed.
"""

import contextlib
import tempfile
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ...context import create_context
from ...file_changes import stamps_of
from ...graph import MLGraph
from ...ir.data_types import Array
from ...model import Model
from ..baseline_runtime import baseline_runtime_for
from ..isolated import Crashed, in_new_process
from ..subjects import ModelFile
from ..targets import Run, Target
from .contenders import CANNOT_RUN, Contender, build


class Start(NamedTuple):
    build: float
    first_run: float
    cold_start: float
    peak_memory: int
    warm_start: float | None = None


def measure_start(contender: Contender) -> Start:
    """Raises `Crashed` if the runtime takes its process down."""
    target = contender.subject.target
    rest = contender.subject.feeds, contender.options
    how: Any = (_of_runtime,) if contender.runtime else (_of_backend, contender.backend, contender.needs_a_run)
    if isinstance(target, Model) and stamps_of((source := target._interface).files) == source.stamps:
        try:
            return in_new_process(*how, ModelFile.of(source), *rest)
        except Crashed:
            raise
        except (*CANNOT_RUN, TypeError):  # Only this process may have its plug-in. If not, the error comes again.
            pass
    return how[0](*how[1:], target, *rest)


def _of_backend(
    backend: str, needs_a_run: bool, found: ModelFile | Target, feeds: Mapping[str, Array], options: Mapping[str, Any]
) -> Start:
    """The first start fills an empty compile cache, and the second reads it."""

    def start(cache_dir: str, watches_memory: bool) -> Start:
        with create_context(backend=backend, **{**options, "cache_dir": cache_dir}) as context:

            def built() -> Run:
                target = found if isinstance(found, Model | MLGraph) else Model(found.open(context), context)
                return build(target, feeds, context, needs_a_run).run

            return _timed(built, watches_memory)

    with tempfile.TemporaryDirectory(prefix="webnn-", ignore_cleanup_errors=True) as folder:
        return start(folder, True)._replace(warm_start=start(folder, False).cold_start)


def _of_runtime(found: ModelFile | Target, feeds: Mapping[str, Array], options: Mapping[str, Any]) -> Start:
    with create_context(backend="reference") as context:
        model = Model(found.open(context), context) if isinstance(found, ModelFile) else found
        runtime, names = baseline_runtime_for(model), list(model.outputs)
        assert runtime is not None
        with contextlib.suppress(ImportError):  # `start` says so.
            runtime.load()
        return _timed(lambda: runtime.start(feeds, names, options.get("threads"), optimized=True), True)


def _timed(built: Callable[[], Run], watches_memory: bool) -> Start:
    from ..memory import PeakMemory

    memory = PeakMemory()
    with memory if watches_memory else contextlib.nullcontext():
        started = time.perf_counter()
        run = built()
        ready = time.perf_counter()
        run()
        ran = time.perf_counter()
    return Start(ready - started, ran - ready, ran - started, memory.added)
