"""Builds and runs the forms of a model that the search thinks of, within its time limit."""

import copy
import functools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from ..autotune.timing import rank
from ..backends.base import Backend
from ..context import MLContext, create_context
from ..errors import OperationError, ValidationError
from ..importers.onnx.editable import EditableModel, EditedSource
from ..model import Model
from .accuracy import Metric, Results, error_of
from .examples import BadExample

_TIMED_SHAPES = 3


class OutOfTime(Exception):
    pass


class Trials:
    def __init__(
        self,
        original: Model,
        examples: Sequence[Mapping[str, Any]],
        metric: Metric | None,
        seconds: float,
        show: Callable[[str], None],
    ) -> None:
        """`show` is told what is going on, at least once for each run."""
        self.examples = examples
        self.exact: list[Results] = []
        self.doing = ""
        self._original, self._metric, self._show = original, metric, show
        self._deadline = time.monotonic() + seconds
        # A runtime cannot be stopped in a build or a run, so none is begun that is likely to end too late.
        self.slowest_build = self._last_run = 0.0
        by_shape = {tuple(getattr(x, "shape", ()) for x in example.values()): example for example in examples}
        self._timed = list(by_shape.values())[:_TIMED_SHAPES]

    @property
    def seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    def context(self, backend: str, precision: str | None = "exact", device: str | None = None) -> MLContext:
        """With the original's device and threads. Nothing is cached, since most builds are dropped at once."""
        given, own = self._original._context._arguments, self.own_backend
        device = device or own.device
        options: dict[str, Any] = {
            "backend": backend,
            "device": device,
            "precision": None if device == "npu" else precision,
            "cache_dir": None,
            "backend_options": given.get("backend_options") if (backend, device) == (own.name, own.device) else None,
        }
        return create_context(**given | options)

    @property
    def own_backend(self) -> Backend:
        return self._original._context._candidates.first

    def load(self, model: EditableModel, context: MLContext) -> Model:
        return Model(EditedSource(model, self._original._name), context)

    def build(
        self, write: Callable[[], EditableModel], context: MLContext, more: Mapping[str, Any] | None = None
    ) -> Model:
        """It has run once. `more` has the inputs that the examples lack."""
        self._require(self.slowest_build)
        written = write()
        self._require(self.slowest_build)
        start = time.monotonic()
        model = self.load(written, context)
        self._run(model, {**self.examples[0], **more} if more else self.examples[0])
        self.slowest_build, self._last_run = max(self.slowest_build, time.monotonic() - start), 0.0
        return model

    def run(self, model: Model, inputs: Mapping[str, Any]) -> Results:
        self._require(self._last_run)
        start = time.monotonic()
        results = self._run(model, inputs)
        self._last_run = time.monotonic() - start
        return results

    def results(self, model: Model) -> Iterator[Results]:
        return (self.run(model, example) for example in self.examples)

    def error(self, model: Model) -> float:
        return error_of(zip(self.results(model), self.exact), self._metric)

    def error_when_exact(self) -> float:
        """A metric need not give 0."""
        if self._metric is None or not self.exact:
            return 0.0
        return error_of(((copy.deepcopy(results), results) for results in self.exact), self._metric)

    def speed(self, model: Model, rival: Model) -> float:
        """How many times as fast as `rival`."""
        runs: dict[str, Callable[[], object]] = {
            name: functools.partial(self._run_timed, own) for name, own in (("new", model), ("old", rival))
        }
        seconds = rank(runs, "old", threads=self.own_backend.settings.threads).seconds
        return seconds["old"] / seconds["new"]

    def _run_timed(self, model: Model) -> None:
        for example in self._timed:
            self.run(model, example)

    def _run(self, model: Model, inputs: Mapping[str, Any]) -> Results:
        try:
            return model.run(inputs)
        except (ValidationError, IndexError) as error:  # Some faults show only in a run, such as an unknown token.
            if len(self.exact) == len(self.examples):
                raise OperationError(str(error)) from error
            index = next(index for index, example in enumerate(self.examples) if example is inputs)
            raise BadExample(index, f"does not fit the model: {error}") from error

    def tick(self) -> None:
        self._require(0)

    def _require(self, seconds: float) -> None:
        self._show(self.doing)
        if self.seconds_left < seconds:
            raise OutOfTime
