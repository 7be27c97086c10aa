"""Graph capture: a run that keeps coming is recorded once, and then replayed without launching each kernel anew.

A replay reads and writes the memory of the recorded run, whatever is bound later, and reports no error. So each one
serves only the very tensors that it was recorded with, and has memory of its own for the inputs from the host.
"""

import itertools
import threading
import weakref
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np
from cachetools import LRUCache

from ...errors import OperationError
from ...ir.data_types import Array
from ...runtime.executable import DeviceLost
from .binding import Binding
from .memory import DeviceValue, ProviderMemory
from .session import Session, import_runtime

RUNS_BEFORE_CAPTURE = 3
_MOST_KEPT = 4  # Each keeps all the intermediate tensors of its run.
_MOST_COUNTED, _MOST_SHAPES_PROVED = 8, 256
_MOST_CAPTURES = 512  # CUDA never lets one go.
_NOT_CAPTURED = -1
_MOST_ERROR = 1e-3  # Some kernels add in an order that varies.

Values = Mapping[str, DeviceValue]


class Run(NamedTuple):
    inputs: Mapping[str, DeviceValue | Array]
    outputs: Values  # All of them, or none if the caller has no memory for them.
    sizes: Mapping[str, Array]  # The inputs that follow from the shapes.
    new_outputs: Callable[[], dict[str, DeviceValue]]


class _Replay(NamedTuple):
    number: int
    options: Any
    binding: Binding
    inputs: Values  # Its own, for those that come from the host.
    outputs: Values  # Its own, if the caller has none.
    borrowed: list[weakref.ref[DeviceValue]]
    sizes: Mapping[str, Array]  # The binding does not keep them alive.


class Replays:
    """For one thread at a time. Every other run of the session has to pass `uncaptured`."""

    def __init__(
        self, session: Session, memory: ProviderMemory, in_place: Mapping[str, str], may_record: Callable[[], bool]
    ) -> None:
        self._may_record = may_record
        self._session, self._memory, self._in_place = session, memory, in_place
        self.uncaptured = _run_options(_NOT_CAPTURED)
        self._visits: LRUCache[Hashable, int] = LRUCache(_MOST_COUNTED)
        self._kept: dict[Hashable, _Replay] = {}  # The least recently used comes first.
        self._proved: LRUCache[Hashable, bool] = LRUCache(_MOST_SHAPES_PROVED)
        self._patience, self._captures = RUNS_BEFORE_CAPTURE, 0

    def run(self, run: Run) -> Values | None:
        """Where the results are until the next run, or None if this one is not to be replayed."""
        tensors = itertools.chain(run.inputs.items(), run.outputs.items())
        key = tuple([(name, x.serial if isinstance(x, DeviceValue) else x.shape) for name, x in tensors])
        if self._memory.place[0] == "cuda":  # Whose runtime keeps each thread's graphs apart.
            key += (("thread", threading.get_ident()),)
        if (replay := self._kept.pop(key, None)) is not None:
            self._kept[key] = replay
            self._replay(replay, run.inputs)
            return run.outputs or replay.outputs
        for dead in [old for old, kept in self._kept.items() if any(value() is None for value in kept.borrowed)]:
            self._release(self._kept.pop(dead))
        self._visits[key] = visits = self._visits.get(key, 0) + 1
        if visits <= self._patience or self._captures >= _MOST_CAPTURES or not self._may_record():
            return None
        del self._visits[key]
        try:
            if not self._is_proved(run):
                self._captures = _MOST_CAPTURES
                return None
            if len(self._kept) == _MOST_KEPT:
                self._release(self._kept.pop(next(iter(self._kept))))
                self._patience *= 2  # Shapes that push one another out would cost more than they gain.
            replay = self._kept[key] = self._record(run)
        except DeviceLost:
            raise
        except OperationError:  # If the fault is not the capture's, the plain run meets it too.
            self._captures = _MOST_CAPTURES
            return None
        return run.outputs or replay.outputs

    def _record(self, run: Run) -> _Replay:
        """It also does the run."""
        memory, self._captures = self._memory, self._captures + 1
        given = {name: x for name, x in run.inputs.items() if isinstance(x, DeviceValue)}
        inputs = {name: memory.upload(x, None) for name, x in run.inputs.items() if not isinstance(x, DeviceValue)}
        outputs = {} if run.outputs else run.new_outputs() | {n: inputs[past] for n, past in self._in_place.items()}
        binding, options = self._session.new_binding(memory.place), _run_options(self._captures)
        feeds = {name: x.value for name, x in (given | inputs).items()}
        binding.run({**feeds, **run.sizes}, {name: x.value for name, x in (run.outputs or outputs).items()}, options)
        borrowed = [weakref.ref(x) for x in (*given.values(), *run.outputs.values())]
        return _Replay(self._captures, options, binding, inputs, outputs, borrowed, run.sizes)

    def _replay(self, replay: _Replay, inputs: Mapping[str, Any]) -> None:
        for name, value in replay.inputs.items():
            self._memory.upload(inputs[name], value)
        replay.binding.run_again(replay.options)

    def _is_proved(self, run: Run) -> bool:
        """Whether a graph that is recorded on other data gives a plain run's answer on these, once for each shape.

        A command that the runtime fails to record, or a value that it reads on the host, would leave the other data in
        the answer. The trial has its own copy of every tensor.
        """
        key = tuple(tuple(x.value.shape()) if isinstance(x, DeviceValue) else x.shape for x in run.inputs.values())
        if key in self._proved:
            return self._proved[key]
        download = self._memory.download
        inputs = {name: download(x) if isinstance(x, DeviceValue) else x for name, x in run.inputs.items()}
        trial = self._record(run._replace(inputs={name: _unlike(x) for name, x in inputs.items()}, outputs={}))
        try:
            self._replay(trial, inputs)
            replayed = {name: download(x) for name, x in trial.outputs.items()}
            for name, value in trial.inputs.items():
                self._memory.upload(inputs[name], value)
            trial.binding.run_again(self.uncaptured)
            self._proved[key] = agrees = all(_agree(replayed[n], download(x)) for n, x in trial.outputs.items())
        finally:
            self._release(trial)
        return agrees

    def _release(self, replay: _Replay) -> None:
        self._session.release_captured_graph(replay.number)


def _run_options(number: int) -> Any:
    options = import_runtime().RunOptions()
    options.add_run_config_entry("gpu_graph_id", str(number))
    return options


def _unlike(array: Array) -> Array:
    """An integer stays next to what it was, so a position stays within a cache, whose capacity is even."""
    if array.dtype.kind != "f":
        return np.asarray(array ^ 1)
    return np.asarray(np.random.default_rng(0).random(array.shape, np.float32), array.dtype)


def _agree(replayed: Array, plain: Array) -> bool:
    if plain.dtype.kind != "f":
        return np.array_equal(replayed, plain)
    sizes = np.abs(plain[np.isfinite(plain)])
    typical = float(np.median(sizes)) if sizes.size else 0
    return np.allclose(replayed, plain, rtol=_MOST_ERROR, atol=_MOST_ERROR * typical, equal_nan=True)
