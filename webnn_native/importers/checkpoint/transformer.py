"""A decoder-only transformer as plain data. A family reads one from a checkpoint, and `layers` makes its graph."""

from collections.abc import Sequence
from typing import NamedTuple

from ...ir.data_types import Array
from .rope import Rope
from .tensors import Tensor


class Linear(NamedTuple):
    matrix: Tensor  # It has a row for each output.
    bias: Array | None = None


class Norm(NamedTuple):
    """Layer normalisation if it has a bias, and else RMS normalisation."""

    scale: Array
    epsilon: float
    bias: Array | None = None


class Attention(NamedTuple):
    norm: Norm
    query: Linear
    key: Linear
    value: Linear
    output: Linear
    scale: float
    rope: Rope | None = None
    window: int | None = None  # How many keys a query sees, with its own.
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    output_norm: Norm | None = None


class FeedForward(NamedTuple):
    norm: Norm
    activation: str
    gate: Linear | None
    up: Linear
    down: Linear
    output_norm: Norm | None = None


class Layer(NamedTuple):
    attention: Attention
    feed_forward: FeedForward


class Heads(NamedTuple):
    queries: int
    keys: int
    width: int


class Transformer(NamedTuple):
    embedding: Tensor
    layers: Sequence[Layer]
    norm: Norm
    head: Tensor  # The embedding itself, if they are tied.
    heads: Heads
    max_length: int
    position_embedding: Tensor | None = None
    embedding_scale: float = 1.0
    logit_softcap: float = 0.0
