"""What runs a model's steps, and holds the caches of one or more sequences."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import NamedTuple

from ..ir.data_types import Array
from ..ir.graph import Origin
from ..placement import Site


class Chunk(NamedTuple):
    """Tokens that follow the first `past` of a sequence's cache."""

    ids: Array
    past: int

    @property
    def end(self) -> int:
        return self.past + len(self.ids)


class Engine(ABC):
    """The logits of a text are those of one run of the model over all of it, however it came in."""

    count = 1  # Of its sequences.
    rewinds_cheaply: bool

    @abstractmethod
    def give(self, inputs: Mapping[str, Array]) -> None:
        """Take the model's other inputs."""

    @abstractmethod
    def reusable(self, sequence: int, cached: int, length: int) -> int:
        """How many of the first `cached` tokens need not be computed again, for a text of `length`."""

    @abstractmethod
    def feed(self, chunks: Mapping[int, Chunk], every: bool) -> dict[int, Array]:
        """For each sequence, the logits after its last token or after `every` one. The next call may overwrite them."""

    def copy(self, source: int, target: int, length: int) -> None:
        """Make one sequence's cache the first `length` tokens of another's. Only an engine of several is asked."""
        raise NotImplementedError

    def scores_at_once(self, chunk: Chunk) -> bool:
        """Whether `feed` can give the logits after every token of it."""
        return False

    @abstractmethod
    def sites(self) -> list[tuple[Origin, Site]]: ...
