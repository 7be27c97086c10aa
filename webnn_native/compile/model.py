"""A loaded model that is ready to run: through its translation to WebNN, or as it is written where that is faster."""

import contextlib
import functools
import threading
from collections.abc import Mapping
from typing import Any

from ..autotune.candidates import Candidates
from ..autotune.select import Autotuner, Trial
from ..autotune.takeover import is_warming_up
from ..autotune.timing import time_of
from ..backends.host import has_arrays_of
from ..backends.onnxruntime.as_written import WholeModel, runs_models_as_written
from ..errors import OperationError, ValidationError
from ..file_changes import check_mappings
from ..importers.optimization_record import recorded_precisions
from ..importers.source import Source
from ..ir.data_types import Array
from ..ir.graph import Origin
from ..placement import Site
from ..warner import Warner
from .as_written import ModelAsWritten, outline_of, written
from .shape_cache import ShapeCache
from .translated import TranslatedModel

_LEAST_SECONDS_IN_PIECES = 0.001  # Below this, driving the pieces from Python costs more than any backend gains.


class CompiledModel:
    def __init__(self, source: Source, candidates: Candidates, warn: Warner | None = None) -> None:
        self._source, self.candidates, self._warn = source, candidates, warn or Warner()
        self._translated = TranslatedModel(source, candidates, self._warn)
        self.outputs = self._translated.outputs
        self._as_written: ModelAsWritten | None = None
        is_plain = source.is_onnx and not recorded_precisions(source.metadata) and not candidates.missing_device
        self._is_undecided = is_plain and candidates.fallback and runs_models_as_written(candidates.first)
        self._with_defaults_fed: ShapeCache[CompiledModel] = ShapeCache()
        self._last: TranslatedModel | ModelAsWritten = self._translated
        self._lock = threading.Lock()

    @property
    def held_bytes(self) -> int:
        return self._translated.held_bytes

    def run(self, inputs: Any) -> dict[str, Array]:
        check_mappings()
        serving = self._for_names_of(inputs) if self._source.defaults else self
        if serving._is_undecided:
            serving._decide(inputs)
        first = serving._as_written or serving._translated
        try:
            results, self._last = first.run(inputs), first
        except OperationError:
            if first is serving._translated:
                raise
            # The translation has a result for these inputs, or an error that names the cause.
            results, self._last = serving._translated.run(inputs), serving._translated
        check_mappings()
        return results

    def warmup(self, inputs: Any) -> None:
        token = is_warming_up.set(True)
        try:
            self.run(inputs)
        finally:
            is_warming_up.reset(token)

    def sites(self) -> list[tuple[Origin, Site]]:
        """Those of the last run."""
        return self._last.sites()

    def read_inputs(self, inputs: Any) -> dict[str, Array]:
        """A user's inputs, checked, in the types that the model's graphs take."""
        return self._for_names_of(inputs)._translated.read_inputs(inputs)

    def _for_names_of(self, inputs: Any) -> "CompiledModel":
        """An input that has a default is a constant, until a run gives it."""
        defaults = self._source.defaults
        if not (fed := frozenset(n for n in inputs if n in defaults) if isinstance(inputs, Mapping) else frozenset()):
            return self
        return self._with_defaults_fed.get(
            lambda: fed, lambda: CompiledModel(self._source.with_defaults_fed(fed), self.candidates, self._warn)
        )

    def _decide(self, inputs: Any) -> None:
        with self._lock, contextlib.suppress(ValidationError):  # The run then explains what is wrong with the inputs.
            if self._is_undecided:
                self._as_written, self._is_undecided = self._compile_as_written(inputs), False

    def _compile_as_written(self, inputs: Any) -> ModelAsWritten | None:
        source, translated, backend = self._source, self._translated, self.candidates.first
        translation = translated.general or translated.translate_for(inputs)
        if not has_arrays_of([*(found.type for found in source.inputs.values()), *translation.output_types.values()]):
            return None
        outline = outline_of(translation, is_general=translation is translated.general)
        if (model := source.derived(("as written", outline), functools.partial(written, outline))) is None:
            return None
        try:
            whole = WholeModel(model, self.outputs, (piece.graph for piece in translation.pieces()), backend)
        except OperationError:  # It lacks the newest operators, and many kernels for the rarer types.
            return None
        as_written = ModelAsWritten(whole, translated, translation)
        self._warn.of_the_host(origin.op for origin in translation.on_host or ())
        if self.candidates.policy != "fastest":
            return as_written
        key = "fastest", backend.settings.threads, *(str(chain[0]) for chain in self.candidates.chains)
        wins, notes = source.derived(key, lambda _: self._autotune(as_written, inputs))
        as_written.notes += notes
        return as_written if wins else None

    def _autotune(self, as_written: ModelAsWritten, inputs: Any) -> tuple[bool, list[str]]:
        """Each piece's answer is checked by its own autotuner. The whole one's cannot be, since it may be random."""
        with contextlib.suppress(OperationError):
            if min(time_of(lambda: as_written.run(inputs)) for _ in range(3)) < _LEAST_SECONDS_IN_PIECES:
                return True, ["fastest: it is too small for another backend to gain"]

        def trial(model: ModelAsWritten | TranslatedModel) -> Trial[None]:
            return Trial(None, lambda: model.run(inputs) and {}, ())

        tuner = Autotuner({"whole": lambda: trial(as_written), "in pieces": lambda: trial(self._translated)})
        winner, note, _ = tuner.fastest(self.candidates.first.settings.threads)
        if winner == "whole":
            self._translated.forget()
        return winner == "whole", [f"fastest: {note}"]
