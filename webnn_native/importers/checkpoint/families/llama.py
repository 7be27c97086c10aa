"""Llama, whose layers the other families with rotary embeddings vary."""

from collections.abc import Sequence
from typing import NamedTuple

from ..layers import ACTIVATIONS
from ..rope import Rope, read_rope, rope_settings
from ..settings import Settings
from ..tensors import Tensors
from ..transformer import Attention, FeedForward, Heads, Layer, Linear, Norm, Transformer
from .parts import embedding_and_head, layer_count, linear, split

DEFAULTS = {
    "vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32,
    "num_attention_heads": 32, "max_position_embeddings": 2048, "rms_norm_eps": 1e-6, "rope_theta": 10000.0,
}  # fmt: skip


class Biases(NamedTuple):
    query_key_value: bool = False
    output: bool = False
    feed_forward: bool = False


def read(config: Settings, tensors: Tensors) -> Transformer:
    return stack(config, tensors, biases=stated_biases(config))


def stated_biases(config: Settings) -> Biases:
    return Biases(config.flag("attention_bias"), config.flag("attention_bias"), config.flag("mlp_bias"))


def read_heads(config: Settings) -> Heads:
    queries = config.count("num_attention_heads")
    keys = config.count("num_key_value_heads", queries)
    if queries % keys:
        config.fail(f"num_attention_heads = {queries} is no multiple of num_key_value_heads = {keys}")
    return Heads(queries, keys, config.count("head_dim", config.count("hidden_size") // queries, most=1 << 16))


def one_rope(config: Settings) -> Rope:
    return read_rope(config, rope_settings(config), read_heads(config).width, config.number("rope_theta"))


def stack(
    config: Settings,
    tensors: Tensors,
    *,
    biases: Biases = Biases(),  # noqa: B008
    ropes: Sequence[Rope | None] = (),
    windows: Sequence[int | None] = (),
    norms_heads: bool = False,
    activation_setting: str = "hidden_act",
) -> Transformer:
    """`ropes` and `windows` have an item for each layer. Without them all layers have one rope, and no window."""
    width, inner, heads = config.count("hidden_size"), config.count("intermediate_size"), read_heads(config)
    count, activation = layer_count(config), config.choice(activation_setting, ACTIVATIONS, "silu")
    sizes = [heads.queries * heads.width, heads.keys * heads.width, heads.keys * heads.width]

    def projections(block: str, fused: str, names: Sequence[str], sizes: Sequence[int], bias: bool) -> list[Linear]:
        if f"{block}.{fused}.weight" in tensors:
            return split(linear(tensors, f"{block}.{fused}", sum(sizes), width, bias), sizes)
        return [linear(tensors, f"{block}.{name}", size, width, bias) for name, size in zip(names, sizes)]

    def attention(layer: str, rope: Rope | None, window: int | None) -> Attention:
        block = f"{layer}.self_attn"
        query, key, value = projections(
            block, "qkv_proj", ("q_proj", "k_proj", "v_proj"), sizes, biases.query_key_value
        )
        output = linear(tensors, f"{block}.o_proj", width, sizes[0], biases.output)
        of_heads = [norm(config, tensors, f"{block}.{x}_norm", heads.width) for x in "qk" if norms_heads]
        before = norm(config, tensors, f"{layer}.input_layernorm", width)
        return Attention(before, query, key, value, output, heads.width**-0.5, rope, window, *of_heads)

    def feed_forward(layer: str) -> FeedForward:
        block = f"{layer}.mlp"
        gate, up = projections(block, "gate_up_proj", ("gate_proj", "up_proj"), [inner, inner], biases.feed_forward)
        down = linear(tensors, f"{block}.down_proj", width, inner, biases.feed_forward)
        return FeedForward(
            norm(config, tensors, f"{layer}.post_attention_layernorm", width), activation, gate, up, down
        )

    embedding, head = embedding_and_head(config, tensors, "embed_tokens.weight", width)
    kinds = zip(ropes or [one_rope(config)] * count, windows or [None] * count)
    layers = [Layer(attention(f"layers.{i}", *kind), feed_forward(f"layers.{i}")) for i, kind in enumerate(kinds)]
    last = norm(config, tensors, "norm", width)
    return Transformer(embedding, layers, last, head, heads, config.count("max_position_embeddings"))


def norm(config: Settings, tensors: Tensors, name: str, width: int) -> Norm:
    return Norm(tensors.vector(f"{name}.weight", width), config.number("rms_norm_eps", may_be_zero=True))
