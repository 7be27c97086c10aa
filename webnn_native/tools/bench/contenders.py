"""One row of a benchmark, and how to get it running."""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from ...context import MLContext, create_context
from ...errors import NotSupportedError, OperationError
from ...ir.data_types import Array
from ...model import Model
from ..baseline_runtime import BaselineRuntime
from ..parity.baseline import Baseline
from ..subjects import Subject
from ..targets import Run, Target, again_on, as_arrays

CANNOT_RUN = (NotSupportedError, OperationError, OverflowError)


class Built(NamedTuple):
    target: Target
    run: Run


def build(target: Target, feeds: Mapping[str, Array], context: MLContext, needs_a_run: bool) -> Built:
    """For the shapes of the feeds. A model with host steps or skipped padding `needs_a_run` to tell its shapes."""
    copy, run = again_on(target, feeds, context)
    if not isinstance(copy, Model):
        return Built(copy, run)
    if needs_a_run:
        copy.warmup(feeds)
        return Built(copy, run)
    graph = copy.build(inputs=feeds)
    return Built(graph, functools.partial(context.compute, graph, feeds))


@dataclass(frozen=True, eq=False)
class Contender:
    """A backend with the `options` of `create_context` or, if there is a `runtime`, that on the model's own file."""

    subject: Subject
    baseline: Baseline
    backend: str
    options: Mapping[str, Any]
    runtime: BaselineRuntime | None = None

    @property
    def needs_a_run(self) -> bool:
        return bool(self.baseline.recording.on_host or self.baseline.recording.padding)

    def context(self, **changed: Any) -> MLContext:
        return create_context(backend=self.backend, **{**self.options, **changed})

    def build(self, context: MLContext | None, feeds: Mapping[str, Array] | None = None) -> Built:
        """The baseline runtime has no context."""
        target, given = self.subject.target, self.subject.feeds if feeds is None else feeds
        if context is not None:
            return build(target, given, context, self.needs_a_run)
        assert self.runtime is not None
        return Built(target, self.runtime.start(given, list(target.outputs), self.options.get("threads"), True))

    def answers(self, context: MLContext | None) -> Iterator[dict[str, Array]]:
        """For each of the subject's examples, whose shapes may all differ."""
        examples = self.subject.examples
        if context is None:
            yield from (as_arrays(self.build(None, feeds).run()) for feeds in examples)
        elif examples:
            copy = again_on(self.subject.target, examples[0], context)[0]
            for feeds in examples:
                yield as_arrays(copy.run(feeds) if isinstance(copy, Model) else context.compute(copy, feeds))
