"""A loaded model."""

from __future__ import annotations

import os
import threading
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from cachetools import LRUCache
from numpy.typing import ArrayLike

from .autotune.candidates import Candidates, find_candidates
from .backends.registry import named_backend
from .builder import MLGraphBuilder
from .cache.sources import RememberedSource
from .compile.fixed_inputs import FixedInputs
from .compile.model import CompiledModel
from .context import MLContext, create_context
from .errors import InvalidStateError, NotSupportedError
from .file_changes import check_unchanged
from .graph import MLGraph
from .importers.hub import name_of
from .importers.optimization_record import KEY as RECORD_KEY
from .importers.optimization_record import recorded_backend, recorded_report
from .importers.plan import Translation
from .importers.source import Source
from .importers.state import PlainVariables, State, declare_state, has_state
from .ir.data_types import Array
from .ops import MLOperand
from .padding import PaddingSkipper
from .placement import Placement
from .runtime.executable import DeviceLost
from .signature import MLOperandDescriptor, check_names
from .sources import open_source

MAX_UNPICKLED_KEPT = 4


class Model:
    """A model on a context, from `load`. It may be run from any thread.

    It pickles as its context's options and its path, or its bytes if it has no file, so a worker loads the same model.
    """

    _optimization: Any = None

    def __init__(self, source: Source, context: MLContext) -> None:
        context._check_alive()
        compiled = CompiledModel(source, _with_hint(context._candidates, source.metadata))
        self._context = context
        self._parts: tuple[Source, CompiledModel] | None = source, compiled
        self._name = name_of(source.path)
        self._inputs = {name: MLOperandDescriptor(d.shape or (), d.type) for name, d in source.inputs.items()}
        self._outputs, self._metadata = (
            compiled.outputs,
            {key: text for key, text in source.metadata.items() if key != RECORD_KEY},
        )
        self._report, self._files = recorded_report(source.metadata), source.files
        self._state = State(self._source) if has_state(source) else None
        for name, variable in self._state.variables.items() if self._state else ():
            del self._inputs[name]
            self._outputs = {key: found for key, found in self._outputs.items() if key != variable.output}
        self._skipper = PaddingSkipper(compiled, self._inputs) if context._arguments.get("skip_padding") else None
        self._last_placement = Placement(())  # Kept past `destroy`.
        self._token = os.urandom(16).hex()  # Tells a worker that two pickles are of one model.
        context._adopt(self)

    @property
    def inputs(self) -> dict[str, MLOperandDescriptor]:
        """The inputs as the model declares them. A dimension is a number, a name, or None if it may be anything."""
        return dict(self._inputs)

    @property
    def outputs(self) -> dict[str, MLOperandDescriptor]:
        """The outputs, by name."""
        return dict(self._outputs)

    @property
    def metadata(self) -> dict[str, str]:
        """The file's own keys and values."""
        return dict(self._metadata)

    @property
    def state(self) -> dict[str, Array]:
        """A copy of what the model keeps between runs, by the names that `build` and `save` give it as inputs."""
        return {} if (state := self._state) is None else {name: kept.copy() for name, kept in state.held[0].items()}

    @property
    def optimization(self) -> Any:
        """What `optimize` tried and found, also once the model has been saved and loaded. None on other models."""
        if self._optimization is None and self._report is not None:
            from .optimizer.report import Optimization

            self._optimization = Optimization._from_record(self._report, self._files)
        return self._optimization

    @property
    def placement(self) -> Placement:
        """Where each operator of the last run went, labelled with its ONNX node's name. It is empty before a run."""
        return self._last_placement if (parts := self._parts) is None else Placement(parts[1].sites())

    def run(self, inputs: Mapping[str, ArrayLike]) -> dict[str, Array]:
        """Build whatever these inputs need, and run it. Inputs are taken as by `MLContext.compute`, and bool too."""
        try:
            compiled = (self._parts or self._live())[1]
            run = (self._skipper or compiled).run
            return run(inputs) if (state := self._state) is None else state.run(run, inputs)
        except DeviceLost as error:
            self._context._lose(str(error))
            raise

    def warmup(self, inputs: Mapping[str, ArrayLike]) -> None:
        """Build and choose now what such inputs need, so that no later run of their shapes waits or changes backend."""
        with self._context._lost_with_the_device():
            self._live()[1].warmup(self._with_state(inputs))

    def reset_state(self) -> None:
        """Start the variables of a `.tflite` model again. Other models keep nothing between runs."""
        self._live()
        if (state := self._state) is not None:
            state.reset()

    async def run_async(self, inputs: Mapping[str, ArrayLike]) -> dict[str, Array]:
        """`run`, on a worker thread."""
        import asyncio

        return await asyncio.to_thread(self.run, inputs)

    def build(self, dims: Mapping[str, int] | None = None, *, inputs: Mapping[str, ArrayLike] | None = None) -> MLGraph:
        """The model as a graph, in which bool is uint8. `dims` fixes dynamic dimensions, and the rest stay named.

        `inputs` is example data instead. It fixes every shape, and the value of any input that decides one.
        The graph then refuses any other value.
        """
        source = self._interface.with_dims(dims)
        if inputs is not None:
            feeds = source.read_inputs(self._read_inputs(inputs))
            built = source.translate_for(feeds)
            values = {name: feeds[name].copy() for name in built.source.fixed_inputs}
            return self._graph_of(built, FixedInputs(values) if values else None)
        translation, obstacle = source.try_in_general()
        if translation is None:
            raise TypeError(
                f"{source.path} cannot be built for all shapes at once: {obstacle}. Give dims, or example inputs"
            )
        return self._graph_of(translation)

    def apply(self, builder: MLGraphBuilder, inputs: Mapping[str, MLOperand]) -> dict[str, MLOperand]:
        """Add the model to a graph that is being built: an operand for each input, and one back for each output.

        bool is uint8. An input that decides a shape has to be a constant.
        """
        if not isinstance(builder, MLGraphBuilder):
            raise TypeError(f"apply: builder must be an MLGraphBuilder; got {type(builder).__name__}")
        check_names(inputs, self._interface.inputs, "input", self._interface.cut_inputs)
        return self._source.apply(builder, inputs)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write an ordinary `.onnx` file with the same inputs and outputs. An optimised model's has smaller weights."""
        from .export.model import save  # It imports onnx.

        save(self._source, self._outputs, path)

    def destroy(self) -> None:
        """Let go of the model's builds and weights. A run that is under way finishes first."""
        self._last_placement, self._parts, self._state, self._skipper = self.placement, None, None, None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.destroy()

    def __reduce__(self) -> tuple[Any, ...]:
        source = self._interface
        check_unchanged(source.stamps)
        found = source.content or str(source.path)
        arguments = self._token, found, source.fixed, source.chosen_outputs, self._context._arguments
        # The bytes of an optimised model say neither where its tokenizer is, nor which of its inputs are state.
        home, variables = source.home and str(source.home), self._state.as_plain_data() if self._state else {}
        return _unpickle, (*arguments, home, variables), {"_optimization": self.optimization}

    def __repr__(self) -> str:
        return f"<Model {self._name} {list(self._inputs)} -> {list(self._outputs)}>"

    @property
    def _source(self) -> Source:
        """After a warm start this parses the file. `_interface` has all but the format's own, and does not."""
        return source.parsed() if isinstance(source := self._interface, RememberedSource) else source

    @property
    def _interface(self) -> Source:
        return self._live()[0]

    def _graph_of(self, translation: Translation, fixed: FixedInputs | None = None) -> MLGraph:
        source, checks = translation.source, translation.index_checks
        conditions = {**source.conditions, **(checks.conditions() if checks else {})}
        return MLGraph(self._context, replace(source, conditions=conditions, metadata=self._metadata), fixed)

    def _read_inputs(self, inputs: Any) -> dict[str, Array]:
        return self._live()[1].read_inputs(self._with_state(inputs))

    def _with_state(self, inputs: Any) -> Any:
        return inputs if (state := self._state) is None else state.feeds(inputs)

    def _with_own_state(self) -> Model:
        """A copy that shares all that is compiled, and begins with the initial state."""
        twin = object.__new__(Model)
        vars(twin).update(vars(self), _state=State(self._source))
        self._context._adopt(twin)
        return twin

    def _live(self) -> tuple[Source, CompiledModel]:
        if (parts := self._parts) is None:
            raise InvalidStateError(self._context.lost or "the model has been destroyed")
        return parts


def _with_hint(candidates: Candidates, metadata: Mapping[str, str]) -> Candidates:
    """For an optimised model, `"auto"` takes the backend that won, if this machine has it."""
    hint = recorded_backend(metadata) if candidates.policy == "auto" else None
    if hint is None or (first := candidates.first).settings.options or named_backend(hint) is None:
        return candidates
    try:
        hinted = find_candidates(hint, first.device, (), candidates.fallback, first.settings)
    except NotSupportedError:
        return candidates
    return candidates if hinted.missing_device else hinted._replace(missing_device=candidates.missing_device)


_unpickled: LRUCache[Hashable, Model] = LRUCache(MAX_UNPICKLED_KEPT)
_unpickling = threading.Lock()


def _unpickle(
    token: str,
    source: str | bytes,
    dims: dict[str, int],
    outputs: Sequence[str] | None,
    arguments: dict[str, Any],
    home: str | None = None,
    variables: PlainVariables | None = None,
) -> Model:
    """A pool sends the model again with each task, so a worker keeps the last few that it has loaded."""
    key = token, os.getpid()  # A runtime's threads do not survive a fork.
    with _unpickling:
        model = _unpickled.get(key)
        if model is None or model._parts is None:  # The last task may have destroyed it.
            context, found = create_context(**arguments), Path(source) if isinstance(source, str) else source
            opened = open_source(found, outputs, context)
            opened.home = Path(home) if home else opened.home
            if variables and not has_state(opened):
                declare_state(opened, variables)
            model = _unpickled[key] = Model(opened.with_dims(dims), context)
            model._token = token
    return model if model._state is None else model._with_own_state()
