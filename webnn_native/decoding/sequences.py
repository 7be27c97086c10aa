"""Several sequences of one language model, each with its KV cache."""

from collections.abc import Mapping, Sequence

import numpy as np

from ..ir.data_types import Array
from ..model import Model
from ..placement import Placement
from .decoder import Decoder


class Sequences:
    """`count` slots, each of which holds up to `max_length` tokens. It is for one thread at a time."""

    rewinds_cheaply = True

    def __init__(self, model: Model, *, max_length: int, count: int = 1) -> None:
        self._decoders = [Decoder(model, max_length=max_length) for _ in range(count)]

    @property
    def placement(self) -> Placement:
        return self._decoders[0].placement

    def tokens(self, slot: int) -> Sequence[int]:
        return self._decoders[slot]._tokens

    def feed(self, new: Mapping[int, Sequence[int]], *, every: bool = False) -> dict[int, Array]:
        """For each slot, the logits after its last new token as one row, or after `every` one of them."""
        lengths = {slot: self._decoders[slot].length for slot in new}
        try:
            return {
                slot: np.stack([self._decoders[slot].feed(part) for part in ([[i] for i in ids] if every else [ids])])
                for slot, ids in new.items()
            }
        except BaseException:
            for slot, length in lengths.items():
                self.truncate(slot, length)
            raise

    def truncate(self, slot: int, length: int) -> None:
        self._decoders[slot].reset(length)
