"""Gemma 3: a norm before and after each block, and mostly local layers, which have a rotary embedding of their own."""

from ..rope import Rope, read_rope
from ..settings import Settings
from ..tensors import Tensors
from ..transformer import Layer, Norm, Transformer
from . import llama
from .parts import layer_count, windows

DEFAULTS = llama.DEFAULTS | {
    "vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
    "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 131072, "tie_word_embeddings": True, "query_pre_attn_scalar": 256,
    "sliding_window": 4096, "rope_theta": 1e6, "rope_local_base_freq": 1e4,
}  # fmt: skip


def text_settings(config: Settings) -> Settings:
    """The larger models also see images. Their language model is read alone."""
    if config.text("model_type") == "gemma3_text":
        return config
    text = config.section("text_config")
    text.choice("model_type", ["gemma3_text"], "gemma3_text")
    if "final_logit_softcapping" in text:
        text.refuse("final_logit_softcapping", "transformers applies it only without images. Remove it for its answer")
    return text.with_defaults({"tie_word_embeddings": config.flag("tie_word_embeddings", True)})


def read(config: Settings, tensors: Tensors) -> Transformer:
    period, width = config.count("sliding_window_pattern", 6), config.count("hidden_size")
    are_local = [(index + 1) % period != 0 for index in range(layer_count(config))]
    sizes = windows(config, config.optional_count("sliding_window"), are_local)
    local, full = _ropes(config)
    model = llama.stack(
        config,
        tensors,
        biases=llama.Biases(config.flag("attention_bias"), config.flag("attention_bias")),
        ropes=[local if size else full for size in sizes],
        windows=sizes,
        norms_heads=True,
        activation_setting="hidden_activation",
    )

    def from_one(norm: Norm | None) -> Norm:
        """Its scales are stored as their distance from 1."""
        assert norm is not None
        return norm._replace(scale=norm.scale + 1)

    def as_gemma(name: str, layer: Layer) -> Layer:
        attention = layer.attention._replace(
            norm=from_one(layer.attention.norm),
            query_norm=from_one(layer.attention.query_norm),
            key_norm=from_one(layer.attention.key_norm),
            output_norm=from_one(layer.feed_forward.norm),  # Llama has the norm of this name before the next block.
            scale=config.number("query_pre_attn_scalar") ** -0.5,
        )
        before, after = (
            llama.norm(config, tensors, f"{name}.{x}_feedforward_layernorm", width) for x in ("pre", "post")
        )
        return Layer(attention, layer.feed_forward._replace(norm=from_one(before), output_norm=from_one(after)))

    return model._replace(
        layers=[as_gemma(f"layers.{index}", layer) for index, layer in enumerate(model.layers)],
        norm=from_one(model.norm),
        embedding_scale=width**0.5,
        logit_softcap=config.number("final_logit_softcapping", 0.0),
    )


def _ropes(config: Settings) -> tuple[Rope, Rope]:
    """Those of the local and of the full layers. The older `rope_scaling` is for the full ones alone."""
    by_kind, width = config.section("rope_parameters"), llama.read_heads(config).width
    local, full = by_kind.section("sliding_attention"), by_kind.section("full_attention")
    for name, _ in by_kind.unread():
        by_kind.refuse(name, "Put it under full_attention or sliding_attention")
    if "rope_scaling" in config:
        full = config.section("rope_scaling").with_defaults(dict(full.unread()))
    for rope in (local, full):
        if not rope.flag("truncate", True):
            rope.refuse("truncate", "transformers ignores it in this family: remove it to get that answer")
    return (
        read_rope(config, local, width, config.number("rope_local_base_freq")),
        read_rope(config, full, width, config.number("rope_theta")),
    )
