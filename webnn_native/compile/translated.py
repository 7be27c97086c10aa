"""A loaded model as WebNN operators: its translations, each compiled when inputs first need it."""

import contextlib
import threading
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ..autotune.candidates import Candidates
from ..backends.host import Host
from ..errors import OperationError, ValidationError
from ..importers.plan import Translation, WrongGuess
from ..importers.source import Source
from ..ir import arrays
from ..ir.data_types import Array
from ..ir.graph import Origin
from ..placement import Site
from ..signature import MLOperandDescriptor, UnmetCondition, WrongShape, check_names
from ..warner import Warner
from .graph import CompiledGraph
from .plan import CompiledPlan
from .shape_cache import ShapeCache

MAX_WRONG_GUESSES = 64  # In one run. Each costs a translation.


class _Compiled(NamedTuple):
    translation: Translation
    executable: CompiledGraph | CompiledPlan

    @property
    def held_bytes(self) -> int:
        return self.executable.held_bytes


class TranslatedModel:
    def __init__(self, source: Source, candidates: Candidates, warn: Warner) -> None:
        self.source, self._candidates, self._warn = source, candidates, warn
        self._host = Host(candidates.first.settings) if candidates.fallback else None
        self._lock = threading.Lock()
        self._last: _Compiled | None = None
        self._recent: tuple[Hashable, _Compiled] | None = None  # With the values of the inputs that decide shapes.
        self._general: _Compiled | None = None
        self._by_shape: ShapeCache[_Compiled] = ShapeCache()
        self._distrusted: frozenset[Hashable] = frozenset()
        # One translation that keeps the dynamic dimensions serves every run, unless it could not be made.
        self.general, self._why_specific = source.try_in_general(self._host)
        self._keeps_names = self.general is not None or source.may_keep_names
        self.outputs = {
            name: MLOperandDescriptor(*found) for name, found in source.describe_outputs(self.general).items()
        }
        self._boolean_inputs = [name for name, declared in source.inputs.items() if declared.type == "bool"]
        self._optional_inputs = {name: None for name, declared in source.inputs.items() if declared.type == "optional"}
        self._boolean_outputs = [name for name, found in self.outputs.items() if found.data_type == "bool"]
        self._is_plain = not (
            self._boolean_inputs or self._boolean_outputs or self._optional_inputs or source.cut_inputs
        )

    @property
    def held_bytes(self) -> int:
        return self._by_shape.held_bytes + (0 if self._general is None else self._general.held_bytes)

    def run(self, inputs: Mapping[str, ArrayLike]) -> dict[str, Array]:
        if self._is_plain and (general := self._general) is not None and general is self._last:
            try:
                return general.executable.run(inputs)
            except (ValidationError, WrongGuess):
                pass  # Another translation may take these inputs.
        results = self._run(self._feeds(inputs))
        for name in self._boolean_outputs:
            results[name] = results[name].view(bool)
        return results

    def sites(self) -> list[tuple[Origin, Site]]:
        """Those of the last run."""
        return [] if self._last is None else self._last.executable.sites()

    def read_inputs(self, inputs: Any) -> dict[str, Array]:
        """A user's inputs, checked, in the types that the model's graphs take."""
        return self.source.read_inputs(self._feeds(inputs))

    def translate_for(self, inputs: Any) -> Translation:
        """A translation that serves these inputs, which is not compiled."""
        checked = self.read_inputs(inputs)
        with contextlib.suppress(ValidationError):
            if self._keeps_names:
                return self.source.translate_for(checked, True, self._host)
        return self.source.translate_for(checked, False, self._host)

    def forget(self) -> None:
        """Free all that has been compiled."""
        self._last = self._recent = self._general = None
        self._by_shape = ShapeCache()

    def _run(self, given: Any) -> dict[str, Array]:
        # Most runs are like the one before. An executable checks that itself, but for the values that are built in.
        if (recent := self._recent) is not None and recent[0] == self.source.deciding_values(given):
            try:
                results = recent[1].executable.run(given)
            except (WrongShape, UnmetCondition, WrongGuess):
                pass
            else:
                self._last = recent[1]
                return results
        checked_inputs, distrusted = self.source.read_inputs(given), self._distrusted
        for _ in range(MAX_WRONG_GUESSES):
            try:
                compiled, results = self._attempt(checked_inputs, distrusted)
            except WrongGuess as wrong:
                distrusted |= {wrong.guess}
            else:
                # Only now, so that inputs on which the model fails leave it as it was.
                self._distrusted, self._last = distrusted, compiled
                self._recent = self.source.deciding_values(given), compiled
                return results
        raise OperationError(f"{self.source.path}: the sizes that depend on its data cannot be followed")

    def _feeds(self, inputs: Any) -> Any:
        if (
            not (self._boolean_inputs or self.source.cut_inputs)
            and type(inputs) is dict
            and inputs.keys() == self.source.inputs.keys()
        ):
            return inputs
        if self._optional_inputs and isinstance(inputs, Mapping):
            inputs = {**self._optional_inputs, **inputs}
        check_names(inputs, self.source.inputs, "input", self.source.cut_inputs)
        given = {name: inputs[name] for name in self.source.inputs}
        for name in self._boolean_inputs:
            array = arrays.as_array(given[name], f"input {name!r}")
            if array.dtype.kind == "f":
                raise TypeError(f"input {name!r} must be bool; got {array.dtype.name}")
            given[name] = np.asarray(array != 0).view(np.uint8)
        return given

    def _attempt(
        self, inputs: Mapping[str, Array], distrusted: frozenset[Hashable]
    ) -> tuple[_Compiled, dict[str, Array]]:
        unmet = None
        if (compiled := self._for_all_shapes(inputs, distrusted)) is not None:
            try:
                return compiled, compiled.executable.run(inputs)
            except UnmetCondition as error:
                # The translation assumed something of the sizes. The model may still define a result for these.
                unmet = error
        why = self._why_specific if unmet is None else unmet.problem
        try:
            compiled = self._cached(inputs, False, distrusted, why)
        except ValidationError as error:
            raise ValidationError(f"{unmet or self.source.describe_shapes(inputs)}; {error}") from None
        if self._by_shape.keeps_missing:
            self._warn.of_rebuilding(why)
        return compiled, compiled.executable.run(inputs)

    def _for_all_shapes(self, inputs: Mapping[str, Array], distrusted: frozenset[Hashable]) -> _Compiled | None:
        if self.general is not None and not distrusted and self.source.is_as_declared(inputs):
            with self._lock:
                self._general = self._general or self._compile(self.general)
            return self._general
        if self._keeps_names:
            try:
                # So a decoder that is an `If` on "is there a cache" is built twice, and not for each token.
                compiled = self._cached(inputs, True, distrusted)
            except ValidationError:
                self._keeps_names = self.general is not None
            else:
                if self._by_shape.keeps_missing:
                    self._warn.of_rebuilding(self._why_specific)
                return compiled
        return None

    def _cached(
        self, inputs: Mapping[str, Array], keep_names: bool, distrusted: frozenset[Hashable], why: str = ""
    ) -> _Compiled:
        return self._by_shape.get(
            lambda: (self.source.key(inputs, keep_names), distrusted),
            lambda: self._compile(self.source.translate_for(inputs, keep_names, self._host, distrusted), why),
        )

    def _compile(self, translation: Translation, why: str = "") -> _Compiled:
        if translation.body is None:
            graph = CompiledGraph(translation.source, self._candidates, self._warn, why, translation.index_checks)
            return _Compiled(translation, graph)
        assert self._host is not None
        return _Compiled(translation, CompiledPlan(translation, self._candidates, self._host, self._warn, why))
