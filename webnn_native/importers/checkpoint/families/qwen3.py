"""Qwen3: Qwen2 with each head of the query and the key normalised, and with biases only if it says so."""

from ..settings import Settings
from ..tensors import Tensors
from ..transformer import Transformer
from . import llama, qwen2

DEFAULTS = qwen2.DEFAULTS | {"head_dim": 128}


def read(config: Settings, tensors: Tensors) -> Transformer:
    config.skip("use_qk_norm", "qk_layernorm")
    biases = llama.Biases(config.flag("attention_bias"), config.flag("attention_bias"))
    return llama.stack(config, tensors, biases=biases, windows=qwen2.later_windows(config), norms_heads=True)
