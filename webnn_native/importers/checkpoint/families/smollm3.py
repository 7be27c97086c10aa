"""SmolLM3: Llama in which every few layers have no rotary embedding."""

from ..settings import Settings
from ..tensors import Tensors
from ..transformer import Transformer
from . import llama
from .parts import layer_count, windows

DEFAULTS = llama.DEFAULTS | {
    "vocab_size": 128256, "hidden_size": 2048, "num_hidden_layers": 36, "num_attention_heads": 16,
    "num_key_value_heads": 4, "max_position_embeddings": 32768, "rope_theta": 2e6, "tie_word_embeddings": True,
}  # fmt: skip


def read(config: Settings, tensors: Tensors) -> Transformer:
    count, interval = layer_count(config), config.count("no_rope_layer_interval", 4)
    # Despite its name, the list has a 1 for each layer that has the embedding.
    turn = config.items("no_rope_layers", count)[:count] or [(index + 1) % interval != 0 for index in range(count)]
    if any(flag not in (0, 1) for flag in turn):
        config.fail("no_rope_layers is not a list of 0 and 1")
    rope, slides = llama.one_rope(config), config.flag("use_sliding_window")
    return llama.stack(
        config,
        tensors,
        biases=llama.stated_biases(config),
        ropes=[rope if turns else None for turns in turn],
        windows=windows(config, config.optional_count("sliding_window"), [slides and not turns for turns in turn]),
    )
