"""GPT-2: learned positions, layer normalisation, and a feed-forward block with no gate."""

from ..layers import ACTIVATIONS
from ..settings import Settings
from ..tensors import Tensors
from ..transformer import Attention, FeedForward, Heads, Layer, Linear, Norm, Transformer
from .parts import MAX_LAYERS, embedding_and_head, split

DEFAULTS = {"vocab_size": 50257, "tie_word_embeddings": True}


def read(config: Settings, tensors: Tensors) -> Transformer:
    width = config.count("hidden_size", config.count("n_embd", 768))
    heads = config.count("num_attention_heads", config.count("n_head", 12))
    count = config.count("num_hidden_layers", config.count("n_layer", 12, most=MAX_LAYERS), most=MAX_LAYERS)
    max_length = config.count("max_position_embeddings", config.count("n_positions", 1024))
    inner, epsilon = config.count("n_inner", 4 * width), config.number("layer_norm_epsilon", 1e-5, may_be_zero=True)
    activation = config.choice("activation_function", ACTIVATIONS, "gelu_new")
    if width % heads:
        config.fail(f"n_embd = {width} is no multiple of n_head = {heads}")
    scale = (width // heads) ** -0.5 if config.flag("scale_attn_weights", True) else 1.0
    scales_by_depth = config.flag("scale_attn_by_inverse_layer_idx")

    def norm(name: str) -> Norm:
        return Norm(tensors.vector(f"{name}.weight", width), epsilon, tensors.vector(f"{name}.bias", width))

    def linear(name: str, inputs: int, outputs: int) -> Linear:
        """Its matrices have a row for each input."""
        matrix = tensors.take(f"{name}.weight", inputs, outputs).transposed()
        return Linear(matrix, tensors.vector(f"{name}.bias", outputs))

    def layer(index: int) -> Layer:
        name = f"h.{index}"
        query, key, value = split(linear(f"{name}.attn.c_attn", width, 3 * width), [width] * 3)
        output = linear(f"{name}.attn.c_proj", width, width)
        up, down = linear(f"{name}.mlp.c_fc", width, inner), linear(f"{name}.mlp.c_proj", inner, width)
        return Layer(
            Attention(norm(f"{name}.ln_1"), query, key, value, output, scale / (index + 1 if scales_by_depth else 1)),
            FeedForward(norm(f"{name}.ln_2"), activation, None, up, down),
        )

    embedding, head = embedding_and_head(config, tensors, "wte.weight", width)
    layers, positions = [layer(index) for index in range(count)], tensors.take("wpe.weight", max_length, width)
    return Transformer(
        embedding, layers, norm("ln_f"), head, Heads(heads, heads, width // heads), max_length, positions
    )
