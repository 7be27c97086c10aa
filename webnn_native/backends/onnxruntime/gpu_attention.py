"""GroupQueryAttention as each GPU provider reads it. It serves only a decoder's step, and writes its cache in place."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ...formats.onnx import transformer
from ...formats.onnx.emitter import Emitter, Lowering
from ...ir.data_types import FLOATS, Types
from ...ir.dims import Dim
from ...ir.graph import Node, Value
from ...passes.legalize.decompositions import DECOMPOSITIONS
from ...passes.legalize.decompositions.transformer import unpacked
from ...passes.rewriter import Results, Rewriter
from ...passes.support import Support
from ...passes.target import Target
from .joined_projections import with_projections_joined
from .vendors import CUDA, DIRECTML, WEBGPU


def with_cached_attention(target: Target, provider: str) -> Target:
    if provider == DIRECTML:
        return replace(target, kernels={**target.kernels, "_cached_attention": _ON_DIRECTML}, cancels_movement=True)
    types: Types = FLOATS if "float16" in target.kernels["cast"].types else ("float32",)
    kernels = {**target.kernels, "_cached_attention": Support(types, when=_on_cuda if provider == CUDA else _is_plain)}
    return replace(target, kernels=kernels, late_passes=(with_projections_joined, *target.late_passes))


def _is_in_place(node: Node) -> bool:
    return transformer.keeps_its_capacity(node) and node.inputs[0].shape[0] == 1 and "mask" not in node.roles


def _is_plain(node: Node) -> bool:
    """WebGPU ignores a softcap."""
    return _is_in_place(node) and transformer.is_group_query_attention(node) and not node.options["softcap"]


def _on_cuda(node: Node) -> bool:
    """For float32, see `scattered_attention`."""
    return _is_in_place(node) if node.data_type == "float32" else _is_plain(node)


def _one_turned_token(b: Rewriter, node: Node) -> Results | None:
    """DirectML's kernel takes several tokens for the start of a text. It has no rotary embedding, nor joined heads."""
    given = b.arguments(node)
    if given["query"].shape[1] != 1:
        return DECOMPOSITIONS[node.op][-1](b, node)
    heads, key_heads = given["heads"], given["key_heads"]
    if "key" not in given:
        parts = unpacked(b, given["query"], None, None, heads, key_heads)
        given |= {role: b.reshape(x, [1, 1, x.shape[1] * x.shape[3]]) for role, x in zip(_NEW_ROLES, parts)}
    if "cos" in given:
        turning = {name: given.pop(name) for name in ("cos", "sin", "interleaved")}
        turning["positions"] = b.reshape(given["last_positions"], [1, 1])
        for role, count in zip(_NEW_ROLES, (heads, key_heads)):
            x = given[role]
            given[role] = b.reshape(b._rotary(b.reshape(x, [1, count, 1, x.shape[2] // count]), **turning), x.shape)
    return b.call(node.op, **given)


_NEW_ROLES = ("query", "key", "value")
_ON_DIRECTML = Support(
    FLOATS, when=lambda node: _is_plain(node) and node.options["window"] is None, guard=_one_turned_token
)


def _up_to_the_capacity(e: Emitter, query: Value, last_positions: Value, capacity: Dim, **others: Any) -> list[str]:
    """These read the total on the host, where a replay would not see it change. It only has to be a bound."""
    total = e.size_in_int32(capacity)
    return transformer.group_query_attention(e, query, last_positions, total, capacity=capacity, **others)


def _up_to_the_last_token(e: Emitter, query: Value, last_positions: Value, **others: Any) -> list[str]:
    (total,) = e.once(("total", last_positions), lambda: [e.op("Add", last_positions, e.size_in_int32(1))])
    return transformer.group_query_attention(e, query, last_positions, total, **others)


LOWERINGS: Mapping[str, Mapping[str, Lowering]] = {
    CUDA: {"_cached_attention": _up_to_the_capacity},
    DIRECTML: {"_cached_attention": _up_to_the_capacity},
    WEBGPU: {"_cached_attention": _up_to_the_last_token},
}
