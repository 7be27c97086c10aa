"""A loaded model that is ready to run: its translations, each compiled when inputs first need it."""

import threading
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ..errors import OperationError, ValidationError
from ..importers.plan import Translation, WrongGuess
from ..importers.source import Source
from ..ir import arrays
from ..ir.data_types import Array
from ..ir.graph import Origin
from ..placement import Site
from ..signature import NOTHING, MLOperandDescriptor, UnmetCondition, WrongShape, check_names
from .candidates import Candidates
from .graphs import CompiledGraph
from .host import Host
from .kept import KeptBuilds
from .plans import CheckedGraph, CompiledPlan, checked
from .warner import Warner

MAX_WRONG_GUESSES = 64  # In one run. Each costs a translation.


class _Build(NamedTuple):
    translation: Translation
    compiled: CompiledGraph | CheckedGraph | CompiledPlan

    @property
    def held_bytes(self) -> int:
        return self.compiled.held_bytes

    def act(self, inputs: Any, warms: bool) -> dict[str, Array]:
        if not warms:
            return self.compiled.run(inputs)
        self.compiled.warmup(inputs)
        return {}


class CompiledModel:
    def __init__(self, source: Source, candidates: Candidates, warn: Warner | None = None) -> None:
        self._source, self.candidates, self._warn = source, candidates, warn or Warner()
        self._host = Host(candidates.first.settings) if candidates.fallback else None
        self._lock = threading.Lock()
        self._last: _Build | None = None
        self._recent: tuple[Hashable, _Build] | None = None  # With the values of the inputs that decide shapes.
        self._general: _Build | None = None
        self._specific: KeptBuilds[_Build] = KeptBuilds()
        self._with_defaults_fed: KeptBuilds[CompiledModel] = KeptBuilds()
        self._distrusted: frozenset[Hashable] = frozenset()
        # One translation that keeps the named dimensions serves every run, unless it could not be made.
        self._translation, self._why_specific = source.try_in_general(self._host)
        self._keeps_names = self._translation is not None or source.may_keep_names
        self.outputs = {
            name: MLOperandDescriptor(*found) for name, found in source.describe_outputs(self._translation).items()
        }
        self._boolean_inputs = [name for name, declared in source.inputs.items() if declared.type == "bool"]
        self._optional_inputs = {name: None for name, declared in source.inputs.items() if declared.type == "optional"}
        self._converted_outputs = {
            name: found.data_type
            for name, found in self.outputs.items()
            if found.data_type in ("bool", "optional", "untyped")
        }

    @property
    def held_bytes(self) -> int:
        return self._specific.held_bytes + (0 if self._general is None else self._general.held_bytes)

    def run(self, inputs: Mapping[str, ArrayLike]) -> dict[str, Array]:
        results: dict[str, Any] = self._act(inputs, warms=False)
        for name in self._converted_outputs:
            if results[name] is NOTHING:
                results[name] = None
            elif self._converted_outputs[name] == "bool":
                results[name] = results[name].view(bool)
        return results

    def warmup(self, inputs: Mapping[str, ArrayLike]) -> None:
        self._act(inputs, warms=True)

    def sites(self) -> list[tuple[Origin, Site]]:
        """Those of the last run."""
        return [] if self._last is None else self._last.compiled.sites()

    def read_inputs(self, inputs: Any) -> dict[str, Array]:
        """A user's inputs, checked, in the types that the model's graphs take."""
        model = self._for_names_of(inputs)
        return model._source.read_inputs(model._feeds(inputs))

    def translation_for(self, inputs: Mapping[str, ArrayLike]) -> Translation:
        """The one that serves these inputs. Finding it takes a run."""
        self.run(inputs)
        assert self._last is not None
        return self._last.translation

    def _act(self, inputs: Any, warms: bool) -> dict[str, Array]:
        if self._source.defaults and (model := self._for_names_of(inputs)) is not self:
            results = model._act(inputs, warms)
            self._last = model._last
            return results
        given = self._feeds(inputs)
        # Most runs are like the one before. Each build checks that for itself, but for the values that are built in.
        if (recent := self._recent) is not None and recent[0] == self._source.deciding_values(given):
            try:
                results = recent[1].act(given, warms)
            except (WrongShape, UnmetCondition, WrongGuess):
                pass
            else:
                self._last = recent[1]
                return results
        checked_inputs, distrusted = self._source.read_inputs(given), self._distrusted
        for _ in range(MAX_WRONG_GUESSES):
            try:
                build, results = self._attempt(checked_inputs, distrusted, warms)
            except WrongGuess as wrong:
                distrusted |= {wrong.guess}
            else:
                # Only now, so that inputs on which the model fails leave it as it was.
                self._distrusted, self._last = distrusted, build
                self._recent = self._source.deciding_values(given), build
                return results
        raise OperationError(f"{self._source.path}: the sizes that depend on its data cannot be followed")

    def _for_names_of(self, inputs: Any) -> "CompiledModel":
        """An input that has a default is a constant, until a run gives it."""
        defaults = self._source.defaults
        if not (fed := frozenset(n for n in inputs if n in defaults) if isinstance(inputs, Mapping) else frozenset()):
            return self
        return self._with_defaults_fed.get(
            lambda: fed, lambda: CompiledModel(self._source.with_defaults_fed(fed), self.candidates, self._warn)
        )

    def _feeds(self, inputs: Any) -> Any:
        if (
            not (self._boolean_inputs or self._source.cut_inputs)
            and type(inputs) is dict
            and inputs.keys() == self._source.inputs.keys()
        ):
            return inputs
        if self._optional_inputs and isinstance(inputs, Mapping):
            inputs = {**self._optional_inputs, **inputs}
        check_names(inputs, self._source.inputs, "input", self._source.cut_inputs)
        given = {name: inputs[name] for name in self._source.inputs}
        for name in self._boolean_inputs:
            array = arrays.as_array(given[name], f"input {name!r}")
            if array.dtype.kind == "f":
                raise TypeError(f"input {name!r} must be bool; got {array.dtype.name}")
            given[name] = np.asarray(array != 0).view(np.uint8)
        return given

    def _attempt(
        self, inputs: Mapping[str, Array], distrusted: frozenset[Hashable], warms: bool
    ) -> tuple[_Build, dict[str, Array]]:
        unmet = None
        if (build := self._build_with_names(inputs, distrusted)) is not None:
            try:
                return build, build.act(inputs, warms)
            except UnmetCondition as error:
                # The translation assumed something of the sizes. The model may still define a result for these.
                unmet = error
        why = self._why_specific if unmet is None else unmet.problem
        try:
            build = self._kept_build(inputs, False, distrusted, why)
        except ValidationError as error:
            raise ValidationError(f"{unmet or self._source.describe_shapes(inputs)}; {error}") from None
        if self._specific.keeps_rebuilding:
            self._warn.of_rebuilding(why)
        return build, build.act(inputs, warms)

    def _build_with_names(self, inputs: Mapping[str, Array], distrusted: frozenset[Hashable]) -> _Build | None:
        if self._translation is not None and not distrusted and self._source.is_as_declared(inputs):
            with self._lock:
                self._general = self._general or self._build(self._translation)
            return self._general
        if self._keeps_names:
            try:
                # So a decoder that is an `If` on "is there a cache" is built twice, and not for each token.
                build = self._kept_build(inputs, True, distrusted)
            except ValidationError:
                self._keeps_names = self._translation is not None
            else:
                if self._specific.keeps_rebuilding:
                    self._warn.of_rebuilding(self._why_specific)
                return build
        return None

    def _kept_build(
        self, inputs: Mapping[str, Array], keep_names: bool, distrusted: frozenset[Hashable], why: str = ""
    ) -> _Build:
        return self._specific.get(
            lambda: (self._source.key(inputs, keep_names), distrusted),
            lambda: self._build(self._source.translate_for(inputs, keep_names, self._host, distrusted), why),
        )

    def _build(self, translation: Translation, why: str = "") -> _Build:
        if translation.body is None:
            graph = CompiledGraph(translation.source, self.candidates, self._warn, why)
            return _Build(translation, checked(graph, translation.index_checks))
        assert self._host is not None
        return _Build(translation, CompiledPlan(translation, self.candidates, self._host, self._warn, why))
