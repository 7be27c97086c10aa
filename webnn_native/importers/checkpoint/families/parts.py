"""What the families share in reading their settings and weights."""

from collections.abc import Sequence

from ..settings import Settings
from ..tensors import Tensor, Tensors
from ..transformer import Linear

MAX_LAYERS = 1024


def linear(tensors: Tensors, name: str, outputs: int, inputs: int, has_bias: bool) -> Linear:
    bias = tensors.vector(f"{name}.bias", outputs) if has_bias else None
    return Linear(tensors.take(f"{name}.weight", outputs, inputs), bias)


def split(fused: Linear, sizes: Sequence[int]) -> list[Linear]:
    """The projections that are stored as one."""
    starts = [sum(sizes[:index]) for index in range(len(sizes))]
    return [
        Linear(fused.matrix.rows(start, size), None if fused.bias is None else fused.bias[start : start + size])
        for start, size in zip(starts, sizes)
    ]


def embedding_and_head(config: Settings, tensors: Tensors, name: str, width: int) -> tuple[Tensor, Tensor]:
    """A tied model may store the table under either name, or both. If the two differ, transformers unties them."""
    shape, names = (config.count("vocab_size"), width), [name, "lm_head.weight"]
    is_tied = config.flag("tie_word_embeddings")
    if is_tied:
        names = [name for name in names if name in tensors] or names
    embedding, head = (tensors.take(name, *shape) for name in (names[0], names[-1]))
    return embedding, embedding if is_tied and (head is embedding or head.equals(embedding)) else head


def windows(config: Settings, window: int | None, are_sliding: Sequence[bool]) -> list[int | None]:
    """Each layer's window. `are_sliding` is the family's own rule, for a config that does not list the layers."""
    if kinds := config.items("layer_types", len(are_sliding))[: len(are_sliding)]:
        if any(kind not in ("full_attention", "sliding_attention") for kind in kinds):
            config.refuse("layer_types")
        if window is None and "sliding_attention" in kinds:
            config.fail("layer_types has sliding_attention, but no sliding_window is in use")
        are_sliding = [kind == "sliding_attention" for kind in kinds]
    config.skip("sliding_window")
    return [window if is_sliding else None for is_sliding in are_sliding]


def layer_count(config: Settings) -> int:
    return config.count("num_hidden_layers", most=MAX_LAYERS)
