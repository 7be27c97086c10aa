"""The families of models. Each has a file, whose `read` makes a `Transformer` of settings and tensors."""

import re
from collections.abc import Callable
from typing import Any

from ..checkpoint import Checkpoint
from ..settings import EXPORT_ADVICE, Settings
from ..tensors import Tensors
from ..transformer import Transformer
from . import gemma3, gpt2, llama, mistral, phi3, qwen2, qwen3, smollm3

_FAMILIES = {
    "llama": llama, "mistral": mistral, "ministral": mistral, "qwen2": qwen2, "qwen3": qwen3, "gemma3": gemma3,
    "gemma3_text": gemma3, "phi3": phi3, "smollm3": smollm3, "gpt2": gpt2,
}  # fmt: skip
_CLASSES = re.compile(
    rf"(?:{'|'.join(_FAMILIES)})(?:ForCausalLM|ForConditionalGeneration|(?:Text|LMHead|DoubleHeads)?Model)",
    re.IGNORECASE,
)
_QUANTIZED = ("quantization_config", "quantization", "compression_config")
# Settings that change the answer wherever they are implemented, with the value at which they do not. A family that has
# not read one lacks it. All others that it has not read are for training, for generation, or for people.
_NEUTRAL: dict[str, Any] = {
    **dict.fromkeys(
        ["add_cross_attention", "alibi", "is_encoder_decoder", "parallel_attn", "use_parallel_residual"], False
    ),
    **dict.fromkeys(["attention_bias", "lm_head_bias", "mlp_bias", "qk_layernorm", "use_qk_norm"], False),
    **dict.fromkeys(["rope_interleaved", "use_bidirectional_attention", "use_mrope", "use_sliding_window"], False),
    **dict.fromkeys(["attention_chunk_size", "attn_logit_softcapping", "clip_qkv", "final_logit_softcapping"], 0),
    **dict.fromkeys(["attention_multiplier", "num_experts", "num_local_experts", "query_pre_attn_scalar"], 0),
    **dict.fromkeys(["embedding_multiplier", "logit_scale", "logits_scaling", "residual_multiplier"], 1),
    **dict.fromkeys(["per_layer_config", "pruned_heads", "rope_parameters", "rope_scaling"], {}),  # noqa: RUF024
    "is_causal": True,
    "no_rope_layers": [],
}


def family_of(config: Settings) -> Any:
    family = _FAMILIES[config.choice("model_type", _FAMILIES)]
    if not all(_CLASSES.fullmatch(str(name)) for name in config.items("architectures")):
        config.refuse("architectures", f"A checkpoint has to be a causal language model. {EXPORT_ADVICE}")
    for name in _QUANTIZED:
        if name in config:
            config.refuse(
                name, "Load the checkpoint that it was quantised from, with a precision, or a GGUF file of it"
            )
    return family


def read_transformer(checkpoint: Checkpoint) -> Transformer:
    config, tensors, _ = checkpoint
    family = family_of(config)
    if family is gemma3:
        config = gemma3.text_settings(config)
    config = config.with_defaults(family.DEFAULTS)
    read: Callable[[Settings, Tensors], Transformer] = family.read
    model = read(config, tensors)
    _check_windows(config, model)
    for name, value in config.unread():
        if name in _NEUTRAL and value != _NEUTRAL[name]:
            config.refuse(
                name, f"transformers ignores it in this family: remove it to get that answer. Or else: {EXPORT_ADVICE}"
            )
    tensors.check_all_used()
    return model


def _check_windows(config: Settings, model: Transformer) -> None:
    """Some checkpoints state windows that their family has no code for. That is harmless only if they hide nothing."""
    unread = dict(config.unread())
    if "layer_types" in unread:
        kinds = ["sliding_attention" if layer.attention.window else "full_attention" for layer in model.layers]
        if unread["layer_types"] != kinds:
            config.refuse("layer_types")
    if "sliding_window" in unread and config.count("sliding_window") < model.max_length:
        config.refuse("sliding_window", "Remove it for full attention or, for a Llama, set model_type to 'mistral'")
