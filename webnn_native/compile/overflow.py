"""Runs a graph on a CPU backend that has int64, for inputs that do not fit the int32 that OpenVINO computes in.

On Core ML and the GPUs such an input is an `OverflowError`. But OpenVINO stands in for runtimes that take it.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

from ..backends.base import Backend
from ..ir.data_types import Array
from ..ir.graph import SourceGraph
from ..runtime.buffer import Buffer
from ..runtime.executable import Executable
from .auto import Warn
from .builds import Builds
from .candidates import Candidates
from .program import Program

Report: TypeAlias = Callable[[Program], None]


class OverflowFallback:
    """The other build is made when an input first needs it."""

    def __init__(self, source: SourceGraph, candidates: Candidates, warn: Warn) -> None:
        self._source, self._warn = source, warn
        self._chain: Sequence[Backend] = ()
        if candidates.fallback and any(value.data_type == "int64" for value in source.graph.inputs.values()):
            chains = candidates.chains if candidates.policy == "fastest" else candidates.chains[:1]
            self._chain = next((chain for chain in chains if chain[0].name == "openvino"), ())

    def around(self, executable: Executable, sizes: dict[str, int], report: Report) -> Executable:
        """`report` is told of the program that a run went to instead."""
        return _Retrying(executable, functools.partial(self._elsewhere, sizes, report)) if self._chain else executable

    @functools.cached_property
    def _builds(self) -> Builds:
        return Builds(self._source, Candidates("named", [self._chain[1:]], False, None), self._warn)

    def _elsewhere(self, sizes: dict[str, int], report: Report) -> Executable:
        cause = f"{self._chain[0]} has no int64, and an input does not fit int32"
        program = self._builds.program(sizes).as_fallback(cause)
        report(program)
        self._warn(f"falling back to the CPU: {cause}")
        return program.executable


class _Retrying(Executable):
    """Inputs are checked before anything runs, so the first try has changed nothing."""

    def __init__(self, executable: Executable, elsewhere: Callable[[], Executable]) -> None:
        self._executable, self._elsewhere = executable, elsewhere
        self.in_place = executable.in_place

    def run(self, inputs: dict[str, Array]) -> dict[str, Array]:
        try:
            return self._executable.run(inputs)
        except OverflowError:
            return self._elsewhere().run(inputs)

    def dispatch(self, inputs: Mapping[str, Buffer], outputs: Mapping[str, Buffer]) -> None:
        try:
            self._executable.dispatch(inputs, outputs)
        except OverflowError:
            self._elsewhere().dispatch(inputs, outputs)
