"""Mistral: Llama with a sliding window, which Ministral has in some layers only."""

from ..settings import Settings
from ..tensors import Tensors
from ..transformer import Transformer
from . import llama
from .parts import layer_count, windows

DEFAULTS = llama.DEFAULTS | {
    "intermediate_size": 14336, "num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096,
}  # fmt: skip


def read(config: Settings, tensors: Tensors) -> Transformer:
    window = config.optional_count("sliding_window")
    return llama.stack(config, tensors, windows=windows(config, window, [True] * layer_count(config)))
