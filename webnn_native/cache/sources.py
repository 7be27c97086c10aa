"""Remembers what a model declares and what it was translated to, so that a later process need not parse it.

A model is known by the content of its files, never by their sizes or dates. Large weights are not copied: they are read
from those files if a build needs them, which one that is itself in the cache does not.
"""

from __future__ import annotations

import copy
import functools
import itertools
import threading
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from ..errors import OperationError, ValidationError
from ..file_changes import changed, check_unchanged, stamp_of, stamps_of
from ..importers.plan import Host, Translation
from ..importers.source import Declared, NeedsValues, Source
from ..ir import external_data
from ..ir.data_types import Array
from ..ir.dims import Shape
from ..ir.external_data import ExternalData
from ..ir.graph import Value
from ..ir.weights import Weight, content_key
from . import serialization
from .folders import building_for, recall, remember
from .store import digest

if TYPE_CHECKING:
    from ..importers.builder import ImportBuilder

# In one process. A model that is translated for every shape would otherwise fill the cache.
MAX_TRANSLATIONS_REMEMBERED = 8

_LEAST_REFERRED_BYTES = 4096
_Derived = TypeVar("_Derived")


class _Header(NamedTuple):
    digests: Mapping[Path, str]
    inputs: Mapping[str, Declared]
    outputs: Mapping[str, Declared | None]
    metadata: Mapping[str, str]
    cut_inputs: frozenset[str]
    defaults: Mapping[str, Declared]
    is_onnx: bool


def remembered_source(
    path: Path, outputs: Sequence[str] | None, cache_dir: Path, read: Callable[[], Source], kind: str
) -> Source:
    """`read` parses the model. `kind` has whatever else decides what it makes of the file."""
    stamp, own = stamp_of(path), _digest_of(path)
    if own is None:
        return read()  # Which says what is wrong.
    key = ("model", kind, str(path), own, repr(outputs))
    stored = recall(None, cache_dir, key)
    header: _Header | None = stored and serialization.loads(stored, lambda _: None)  # type: ignore[assignment]
    if header and all(file == path or _digest_of(file) == known for file, known in header.digests.items()):
        return RememberedSource(path, outputs, header, cache_dir, _Parser(read, header, None))
    source = read()
    digests = {file: own if file == path else _digest_of(file) or "" for file in sorted(source.files)}
    check_unchanged({**source.stamps, path: stamp})  # Or the digests would be of other files than were parsed.
    declared = source._declared_inputs, source._declared_outputs
    header = _Header(digests, *declared, dict(source.metadata), source.cut_inputs, source.defaults, source.is_onnx)
    with building_for(path.name):
        remember(None, cache_dir, key, serialization.dumps(header, lambda _: None))
    return RememberedSource(path, outputs, header, cache_dir, _Parser(read, header, source))


def _digest_of(file: Path) -> str | None:
    try:
        return digest(file) if file.is_file() else None
    except (OSError, ValueError):
        return None


class _Parser:
    """Parses the model at most once, for all the copies of its source."""

    def __init__(self, read: Callable[[], Source], header: _Header, source: Source | None) -> None:
        self._read, self._header, self._source = read, header, source
        self._lock = threading.Lock()
        self.translations = itertools.count()

    def source(self) -> Source:
        with self._lock:
            if self._source is None:
                stamps = stamps_of(self._header.digests)
                for file, known in self._header.digests.items():
                    if (_digest_of(file) or "") != known:
                        raise changed(file)
                source = self._read()
                check_unchanged(stamps)
                self._source = source
            return self._source


class RememberedSource(Source):
    def __init__(
        self, path: Path, outputs: Sequence[str] | None, header: _Header, cache_dir: Path, parser: _Parser
    ) -> None:
        super().__init__(
            path,
            frozenset(header.digests),
            header.inputs,
            header.outputs,
            metadata=header.metadata,
            cut_inputs=header.cut_inputs,
            chosen_outputs=None if outputs is None else tuple(outputs),
            defaults=header.defaults,
        )
        self._header, self._cache_dir, self._parser = header, cache_dir, parser
        self.is_onnx = header.is_onnx

    def parsed(self) -> Source:
        """The source in its own format, which is read now if it has not been."""
        source = copy.copy(self._parser.source())
        source._declared_inputs, source.defaults = self._declared_inputs, self.defaults
        source._fix(self.fixed)
        source._decide(self._deciding)
        return source

    def add_operators(self, b: ImportBuilder, inputs: Mapping[str, Value]) -> dict[str, tuple[Value, str]]:
        return self.parsed().add_operators(b, inputs)

    def translate(
        self,
        shapes: Mapping[str, Shape],
        known: Mapping[str, Array],
        host: Host | None = None,
        distrusted: Collection[Hashable] = (),
    ) -> Translation:
        values = {name: (array.dtype.str, array.tolist()) for name, array in known.items()}
        asked = dict(shapes), values, host and tuple(host.domains), sorted(map(repr, distrusted)), self.chosen_outputs
        key = ("translation", repr(self._header.digests), repr(asked))
        if (stored := recall(None, self._cache_dir, key)) is not None:
            outcome = serialization.loads(stored, self._weight)
        else:
            try:
                outcome = self.parsed().translate(shapes, known, host, distrusted)
            except NeedsValues as needed:
                outcome = needed.inputs
            except ValidationError as error:
                outcome = str(error)
            if next(self._parser.translations) < MAX_TRANSLATIONS_REMEMBERED:
                with building_for(self.path.name):
                    remember(None, self._cache_dir, key, serialization.dumps(outcome, self._reference))
        if isinstance(outcome, Translation):
            return outcome
        raise ValidationError(outcome) if isinstance(outcome, str) else NeedsValues(outcome)

    def derived(self, key: Hashable, derive: Callable[[Source], _Derived]) -> _Derived:
        entry = ("derived", repr(self._header.digests), repr((key, self.inputs, self.chosen_outputs)))
        if (stored := recall(None, self._cache_dir, entry)) is not None:
            return serialization.loads(stored, self._weight)
        made = derive(self.parsed())
        with building_for(self.path.name):
            remember(None, self._cache_dir, entry, serialization.dumps(made, self._reference))
        return made

    def _reference(self, found: object) -> Hashable | None:
        if not isinstance(found, Weight) or found.location is None or found.nbytes < _LEAST_REFERRED_BYTES:
            return None
        return (
            (*found.location, found.shape, found.data_type, content_key(found))
            if found.location[0] in self.files
            else None
        )

    def _weight(self, reference: Any) -> Weight:
        file, offset, shape, data_type, key = reference
        data = ExternalData(file, shape, data_type, offset)
        # External data is mapped now, so that the model outlives its files. A weight inside the model is seldom
        # aligned, and would have to be copied.
        mapped = None if file == self.path else external_data.map_bytes(data)
        weight = Weight(functools.cache(functools.partial(_checked, data, mapped, key)), shape, data_type)
        weight.known_key = key
        return weight


def _checked(data: ExternalData, mapped: Array | None, key: str) -> Array:
    """The file may have changed between the load and the mapping."""
    try:
        stored = external_data.map_bytes(data) if mapped is None else mapped
    except OperationError as error:
        raise changed(data.path) from error
    if content_key(Weight(lambda: stored, data.shape, data.data_type)) != key:
        raise changed(data.path)
    return stored
