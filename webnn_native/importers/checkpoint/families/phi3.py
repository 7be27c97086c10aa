"""Phi-3 and Phi-4: Llama with its projections stored as one, a window, and perhaps only a part of each head turned."""

from ..rope import read_rope, rope_settings
from ..settings import Settings
from ..tensors import Tensors
from ..transformer import Transformer
from . import llama
from .parts import layer_count

DEFAULTS = llama.DEFAULTS | {
    "vocab_size": 32064, "hidden_size": 3072, "intermediate_size": 8192, "max_position_embeddings": 4096,
    "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5,
}  # fmt: skip


def read(config: Settings, tensors: Tensors) -> Transformer:
    width, base, count = llama.read_heads(config).width, config.number("rope_theta"), layer_count(config)
    # Its first configs called LongRoPE "yarn".
    rope = read_rope(config, rope_settings(config), width, base, may_be_partial=True, aliases={"yarn": "longrope"})
    return llama.stack(config, tensors, ropes=[rope] * count, windows=[config.optional_count("sliding_window")] * count)
