"""A model with its name and inputs, and what a saved result records of the three."""

import hashlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from numpy.typing import ArrayLike

from ..file_changes import stamps_of
from ..importers.source import Source
from ..ir.data_types import Array
from ..ir.fingerprint import fingerprint
from ..model import Model
from ..owner import Owner
from ..placement import Kind, Placement
from ..sources import open_source
from .results import Input, ModelRecord, OffDevice
from .targets import Target, as_arrays, feeds_for

_LABELS_KEPT = 5


class Subject(NamedTuple):
    name: str
    target: Target
    feeds: dict[str, Array]
    made_up: bool
    examples: Sequence[dict[str, Array]] = ()  # More inputs, for accuracy alone.

    @classmethod
    def of(cls, target: Target, inputs: Mapping[str, ArrayLike] | None) -> "Subject":
        feeds = feeds_for(target, inputs)
        return cls(target._name if isinstance(target, Model) else "graph", target, feeds, inputs is None)

    def record(self, original: str | None = None) -> ModelRecord:
        digest, size = _identity(self.target)
        return ModelRecord(
            name=self.name,
            original=original or self.name,
            hash=digest,
            bytes=size,
            inputs={name: Input(list(a.shape), a.dtype.name) for name, a in as_arrays(self.feeds).items()},
            inputs_hash=self.inputs_hash(),
            inputs_made_up=self.made_up,
        )

    def inputs_hash(self) -> str:
        digest = hashlib.sha256()
        for name, array in (
            pair for feeds in (self.feeds, *self.examples) for pair in sorted(as_arrays(feeds).items())
        ):
            digest.update(ascii((name, array.shape)).encode())
            digest.update(array.tobytes() if array.dtype.kind in "biuf" else ascii(array.tolist()).encode())
        return digest.hexdigest()


class ModelFile(NamedTuple):
    """What another process needs to open a model."""

    found: Path | bytes
    dims: Mapping[str, int]
    outputs: Sequence[str] | None

    @classmethod
    def of(cls, source: Source) -> "ModelFile":
        return cls(source.content or source.path, source.fixed, source.chosen_outputs)

    def open(self, context: Owner) -> Source:
        return open_source(self.found, self.outputs, context).with_dims(self.dims)


def _identity(target: Target) -> tuple[str | None, int | None]:
    """The SHA-256 of a model's file, or of the list of those of its files, and their size."""
    if not isinstance(target, Model):
        return fingerprint(target._live().source.graph), None
    source = target._interface
    if (content := source.content) is not None:
        return hashlib.sha256(content).hexdigest(), len(content)
    if stamps_of(source.files) != source.stamps:  # A model outlives its files.
        return None, None
    digests = sorted(map(_digest, source.files))
    whole = digests[0] if len(digests) == 1 else hashlib.sha256("".join(digests).encode()).hexdigest()
    return whole, sum(file.stat().st_size for file in source.files)


def _digest(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def off_device(placement: Placement, device: str) -> list[OffDevice]:
    """The operators that fell back, or that a runtime is known to have moved by itself."""
    labels = defaultdict[tuple[str, str], list[str]](list)
    for origin, site in placement._sites:
        if site.backend is not None and (site.kind is Kind.FALLBACK or site.device not in (device, None)):
            labels[origin.op.lstrip("_"), site.reason].append(origin.label)
    return [OffDevice(op, len(found), why, found[:_LABELS_KEPT]) for (op, why), found in labels.items()]
