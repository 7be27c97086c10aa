"""Qwen2 and Qwen2.5: Llama with biases on the query, key and value, and perhaps a window in the later layers."""

from ..settings import Settings
from ..tensors import Tensors
from ..transformer import Transformer
from . import llama
from .parts import layer_count, windows

DEFAULTS = llama.DEFAULTS | {
    "vocab_size": 151936, "intermediate_size": 22016, "num_key_value_heads": 32, "max_position_embeddings": 32768,
    "sliding_window": 4096,
}  # fmt: skip


def read(config: Settings, tensors: Tensors) -> Transformer:
    config.skip("attention_bias")
    return llama.stack(config, tensors, biases=llama.Biases(query_key_value=True), windows=later_windows(config))


def later_windows(config: Settings) -> list[int | None]:
    window = config.optional_count("sliding_window") if config.flag("use_sliding_window") else None
    first = config.count("max_window_layers", 28, least=0)
    return windows(config, window, [index >= first for index in range(layer_count(config))])
