"""A transformer's parts as ONNX Runtime's own fused operators. Other runtimes lack them, so exports leave them out."""

from collections import Counter
from typing import Any

from ...ir import dims
from ...ir.dims import Dim
from ...ir.graph import Graph, Node, Value
from ...ops.transformer import key_heads
from ...passes.support import Support, Table, each
from .emitter import Emitter, Lowering, direct

_FLOAT = ("float32",)


def is_multi_head_attention(node: Node) -> bool:
    """Its causal mask starts at the first key, which is ours only if there is a key for each query."""
    query, key, value = node.inputs[:3]
    return (
        key_heads(node) == node.options["heads"]
        and not node.options["softcap"]
        and (not node.options["causal"] or query.shape[1] == key.shape[-2])
        and (key.rank == 3 or key.shape == value.shape)
    )


def is_group_query_attention(node: Node) -> bool:
    """The kernel takes only some widths, no mask that is longer than the text, and no batch of later prompts."""
    batch, length, _ = node.inputs[0].shape
    if dims.exceeds(batch, 1) and dims.exceeds(length, 1) and node.options["capacity"] != length:
        return False
    width = dims.number(node.outputs[1].shape[3])
    if "cos" in node.roles and (width % 16 or dims.number(node.input("cos").shape[1]) % 8):
        return False
    return width % 8 == 0 and not ("mask" in node.roles and keeps_its_capacity(node))


def keeps_its_capacity(node: Node) -> bool:
    return "past_key" in node.roles and node.input("past_key").shape[2] == node.options["capacity"]


KERNELS: Table = {
    **each("_gelu_tanh _rms_norm _rotary", Support(_FLOAT)),
    "_attention": Support(_FLOAT, when=is_multi_head_attention),
    "_cached_attention": Support(_FLOAT, when=is_group_query_attention),
}


def in_place_outputs(graph: Graph) -> dict[str, str]:
    """From each output that ONNX Runtime can make in an input's memory, to that input."""
    readers = Counter([*(value for node in graph.nodes for value in node.inputs), *graph.outputs.values()])
    inputs = {value: name for name, value in graph.inputs.items() if readers[value] == 1}
    outputs = {value: name for name, value in graph.outputs.items()}
    found: dict[str, str] = {}
    for node in graph.nodes:
        if node.op == "_cached_attention" and keeps_its_capacity(node):
            pairs = list(zip(node.outputs[1:], map(node.input, ("past_key", "past_value"))))
            if all(present in outputs and past in inputs for present, past in pairs):
                found |= {outputs[present]: inputs[past] for present, past in pairs}
    return found


def _whole_rows(e: Emitter, mask: Value | None, length: Dim, positions: Dim) -> Value | str | None:
    """The kernels broadcast a mask only over the batch and the heads."""
    return mask if mask is None or mask.shape[2:] == (length, positions) else e.op("Expand", mask, [length, positions])


def _attention(
    e: Emitter,
    query: Value,
    key: Value,
    value: Value,
    heads: int,
    scale: float,
    causal: bool,
    softcap: float,
    mask: Value | None = None,
) -> str:
    operands = query, key, value, None, None, _whole_rows(e, mask, query.shape[1], key.shape[-2])
    return e.op("com.microsoft.MultiHeadAttention", *operands, num_heads=heads, scale=scale, unidirectional=int(causal))


def _cached_attention(e: Emitter, query: Value, last_positions: Value, capacity: Dim, **others: Any) -> list[str]:
    # The kernel's cache is as long as the past or the total, whichever is more. Its work follows the total.
    total = e.cast([capacity], "int32")
    if "past_key" in others and others["past_key"].shape[2] == capacity:
        filled = e.op("Add", e.op("ReduceMax", last_positions), e.filled([1], 1, "int32"))
        total = e.op("Min", total, e.op("Max", filled, e.cast([query.shape[1]], "int32")))
    return group_query_attention(e, query, last_positions, total, capacity=capacity, **others)


def group_query_attention(
    e: Emitter,
    query: Value,
    lengths: Value | str,
    total: str,
    heads: int,
    key_heads: int,
    scale: float,
    capacity: Dim,
    window: int | None,
    softcap: float,
    key: Value | None = None,
    value: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    cos: Value | None = None,
    sin: Value | None = None,
    mask: Value | None = None,
    interleaved: bool = False,
) -> list[str]:
    return e.op_with_outputs(
        "com.microsoft.GroupQueryAttention",
        3,
        *(query, key, value, past_key, past_value, lengths, total, cos, sin, None),
        _whole_rows(e, mask, query.shape[1], capacity),
        num_heads=heads,
        kv_num_heads=key_heads,
        scale=scale,
        softcap=softcap,
        local_window_size=window or -1,
        do_rotary=int(cos is not None),
        rotary_interleaved=int(interleaved),
    )


def _rotary(e: Emitter, input: Value, positions: Value, cos: Value, sin: Value, interleaved: bool) -> str:
    turned = 2 * cos.shape[1]
    partly = {} if turned == input.shape[3] else {"rotary_embedding_dim": turned, "num_heads": input.shape[1]}
    rows = positions if positions.data_type == "int64" else e.cast(positions, "int64")
    return e.op("com.microsoft.RotaryEmbedding", input, rows, cos, sin, interleaved=int(interleaved), **partly)


LOWERINGS: dict[str, Lowering] = {
    "_attention": _attention,
    "_cached_attention": _cached_attention,
    "_gelu_tanh": lambda e, input: e.op("Gelu", input, approximate="tanh"),
    "_rms_norm": direct("SimplifiedLayerNormalization"),
    "_rotary": _rotary,
}
