"""A GGUF file in the terms of transformers, from which llama.cpp's converter wrote it."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import NotSupportedError, OperationError
from .checkpoint import Checkpoint
from .families.parts import MAX_LAYERS
from .gguf_file import read_header
from .layout import gguf_parts
from .mapped_file import MappedFile
from .settings import Settings
from .tensors import Tensor, Tensors

_NAMES = {
    "token_embd": "embed_tokens", "output_norm": "norm", "output": "lm_head", "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj", "attn_k": "self_attn.k_proj", "attn_v": "self_attn.v_proj",
    "attn_qkv": "self_attn.qkv_proj", "attn_output": "self_attn.o_proj", "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm", "ffn_norm": "post_attention_layernorm", "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj", "ffn_down": "mlp.down_proj",
}  # fmt: skip
_NAMES_BY_ARCHITECTURE = {
    **dict.fromkeys(["llama", "qwen2", "qwen3", "smollm3"], _NAMES),
    "gemma3": _NAMES | {
        "post_attention_norm": "post_attention_layernorm", "ffn_norm": "pre_feedforward_layernorm",
        "post_ffw_norm": "post_feedforward_layernorm",
    },
    "phi3": _NAMES | {"ffn_up": "mlp.gate_up_proj"},
    "gpt2": {
        "token_embd": "wte", "position_embd": "wpe", "output_norm": "ln_f", "output": "lm_head", "attn_norm": "ln_1",
        "attn_qkv": "attn.c_attn", "attn_output": "attn.c_proj", "ffn_norm": "ln_2", "ffn_up": "mlp.c_fc",
        "ffn_down": "mlp.c_proj",
    },
}  # fmt: skip
_TENSOR_NAME = re.compile(r"(?:blk\.(\d+)\.)?(\w+)\.(weight|bias)", re.ASCII)
_TURNING_NEIGHBOURS = ("llama", "smollm3")  # The others turn the two halves of a head, as transformers does in all.
_LAYERS_OF_GEMMA_27B = 62


def read_gguf(path: Path) -> Checkpoint:
    files = [MappedFile(path.with_name(name)) for name in gguf_parts(path.name)]
    headers = [read_header(file) for file in files]
    stored = {name: tensor for header in headers for name, tensor in header.tensors.items()}
    metadata = Settings(path, headers[0].metadata)
    if len(stored) < sum(len(header.tensors) for header in headers):
        metadata.fail("two of its files have the same tensor")
    if (parts := metadata.count("split.count", 1, least=0)) > len(files):
        raise OperationError(f"{path} is one of {parts} files, which have to keep names like NAME-00001-of-{parts:05}")
    metadata.choice("general.type", ["model"], "model")
    architecture = metadata.choice("general.architecture", _NAMES_BY_ARCHITECTURE)
    for name, _ in metadata.unread():
        if name.startswith("prism."):  # The weights are rotated.
            metadata.refuse(name, "Take a file of another type")
    keys = metadata.with_prefix(f"{architecture}.")
    as_stored = Tensors(path, stored, {name: name for name in stored})
    config = _config(architecture, keys, stored, as_stored)
    keys.skip("vocab_size", "pooling_type", "tensor_data_layout", "rope.scaling.finetuned")
    for name, value in keys.unread():
        if value != (name == "attention.causal"):
            keys.refuse(name)
    names = {_renamed(architecture, name): name for name in as_stored.unused()}
    found = {name: _restored(architecture, config, name, stored[own]) for name, own in names.items()}
    return Checkpoint(Settings(path, config), Tensors(path, found, names), {file.path: file.stamp for file in files})


def _config(architecture: str, keys: Settings, stored: Mapping[str, Tensor], tensors: Tensors) -> dict[str, Any]:
    if "token_embd.weight" not in stored:
        keys.fail("it has no tensor token_embd.weight")
    width, heads = keys.count("embedding_length"), keys.count("attention.head_count")
    head_width = keys.count("attention.key_length", width // heads, most=1 << 16)
    if keys.count("attention.value_length", head_width) != head_width:
        keys.refuse("attention.value_length")
    config = {
        "model_type": architecture,
        "vocab_size": stored["token_embd.weight"].shape[0],
        "tie_word_embeddings": "output.weight" not in stored,
        "hidden_size": width,
        "num_attention_heads": heads,
        "num_key_value_heads": keys.count("attention.head_count_kv", heads),
        "num_hidden_layers": (layers := keys.count("block_count", most=MAX_LAYERS)),
        "max_position_embeddings": keys.count("context_length"),
    }
    if architecture == "gpt2":
        epsilon = keys.number("attention.layer_norm_epsilon", may_be_zero=True)
        return config | {"n_inner": keys.count("feed_forward_length"), "layer_norm_epsilon": epsilon}
    turned = keys.count("rope.dimension_count", head_width, most=head_width)
    if turned != head_width and architecture != "phi3":
        keys.refuse("rope.dimension_count")
    window = keys.count("attention.sliding_window", 0, least=0) or None
    config |= {
        "head_dim": head_width,
        "intermediate_size": keys.count("feed_forward_length"),
        "rms_norm_eps": keys.number("attention.layer_norm_rms_epsilon", may_be_zero=True),
        "rope_theta": keys.number("rope.freq_base", 1e4),
        "rope_scaling": _rope_scaling(keys, tensors, turned // 2),
        "original_max_position_embeddings": keys.optional_count("rope.scaling.original_context_length"),
        "attention_bias": "blk.0.attn_output.bias" in stored,
        "mlp_bias": "blk.0.ffn_down.bias" in stored,
        "sliding_window": window,
    }
    if architecture == "gemma3":
        # The file does not have its scale, so llama.cpp tells it by the size of the model.
        usual = width // heads if layers == _LAYERS_OF_GEMMA_27B else head_width
        return config | {
            "model_type": "gemma3_text",
            "query_pre_attn_scalar": keys.number("attention.scale", max(usual, 1) ** -0.5) ** -2,
            "rope_local_base_freq": keys.number("rope.freq_base_swa", 1e4),
            "final_logit_softcapping": keys.number("final_logit_softcapping", 0, may_be_zero=True) or None,
            **_local_layers(keys, window, layers),
        }
    if architecture == "phi3":
        return config | {"partial_rotary_factor": 1 if turned == head_width else (turned + 0.5) / head_width}
    if architecture == "smollm3":
        config["no_rope_layers"] = keys.items("attention.rope_pattern", layers)
    return config | ({"model_type": "mistral"} if architecture == "llama" and window else {})


def _local_layers(keys: Settings, window: int | None, layers: int) -> dict[str, Any]:
    name = "attention.sliding_window_pattern"
    if window and keys.is_list(name):
        return {"layer_types": ["sliding_attention" if x else "full_attention" for x in keys.items(name, layers)]}
    return {"sliding_window_pattern": keys.count(name, 6) if window else 1}


def _rope_scaling(keys: Settings, tensors: Tensors, pairs: int) -> dict[str, Any]:
    """The converter writes Llama 3's scaling as a divisor for each frequency, which is LongRoPE with a single set."""
    kind = keys.choice("rope.scaling.type", ["none", "linear", "yarn", "longrope"], "linear")
    factor = keys.number("rope.scaling.factor", keys.number("rope.scale_linear", 0, may_be_zero=True), may_be_zero=True)
    factor, amplitude = (factor if factor and kind != "none" else 1), keys.number("rope.scaling.attn_factor", 1)
    if kind == "yarn":
        if amplitude != 1:
            keys.refuse("rope.scaling.attn_factor")
        options = {"beta_fast": "beta_fast", "beta_slow": "beta_slow", "attention_factor": "attn_factor"}
        stated = {own: f"rope.scaling.yarn_{name}" for own, name in options.items()}
        scaling = {"rope_type": kind, "factor": factor, "truncate": keys.flag("rope.scaling.yarn_truncate", True)}
        return scaling | {own: keys.number(name) for own, name in stated.items() if name in keys}

    def divisors(name: str) -> list[float]:
        name = name if name in tensors else "rope_freqs.weight"
        return (factor * (tensors.vector(name, pairs) if name in tensors else np.ones(pairs))).tolist()

    lists = {f"{length}_factor": divisors(f"rope_factors_{length}.weight") for length in ("short", "long")}
    return {"rope_type": "longrope", "attention_factor": amplitude, **lists}


def _renamed(architecture: str, name: str) -> str:
    """A name that is not known stays, so that the tensor is refused as unused."""
    names, found = _NAMES_BY_ARCHITECTURE[architecture], _TENSOR_NAME.fullmatch(name)
    if found is None or found[2] not in names:
        return f"GGUF's {name}"
    layer = "" if found[1] is None else f"{'h' if architecture == 'gpt2' else 'layers'}.{found[1]}."
    return f"{layer}{names[found[2]]}.{found[3]}"


def _restored(architecture: str, config: Mapping[str, Any], name: str, tensor: Tensor) -> Tensor:
    """Undoes what the converter did to a tensor."""
    if architecture == "gpt2" and ".c_" in name:
        return tensor.transposed() if len(tensor.shape) == 2 else tensor
    if architecture == "gemma3" and name.endswith("norm.weight"):
        return replace(tensor, addend=-1.0)
    if architecture in _TURNING_NEIGHBOURS and (".q_proj." in name or ".k_proj." in name):
        width = config["head_dim"]
        return replace(tensor, row_order=(*range(0, width, 2), *range(1, width, 2)))
    if architecture in _TURNING_NEIGHBOURS and ".qkv_proj." in name:
        raise NotSupportedError(
            f"{tensor.file.path}: attn_qkv is not implemented for {architecture}. Convert the model again, "
            "without fusing the projections"
        )
    return tensor
