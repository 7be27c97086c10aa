"""Finds the attention operators that own a part of the KV cache."""

from dataclasses import replace
from typing import NamedTuple

from ..ir.data_types import FLOATS
from ..ir.graph import Graph, Origin, Value
from ..passes.optimize.fuse import Fused, fuse
from ..passes.optimize.movement import cancel_movement
from ..passes.optimize.simplify import simplify
from ..passes.support import Support
from ..passes.target import Target
from .masks import Visibility
from .roles import Roles


class Layer(NamedTuple):
    new_key: Value | None  # With `new_value`, what a concat adds to the past. None if the operator does that itself.
    new_value: Value | None
    seen: Visibility


def with_whole_attention(graph: Graph, target: Target) -> Fused:
    """Rotary embeddings are fused now too, since their pattern reaches into the part that goes to the host."""
    kernels = {**target.kernels, "_attention": Support(FLOATS)}
    fusions = target.fusions & {"rotary"} | {"decoder_attention"}
    if "_cached_attention" in kernels:  # It takes them in.
        kernels, fusions = kernels | {"_rotary": Support(FLOATS)}, fusions | {"rotary"}
    fused = fuse(cancel_movement(simplify(graph).graph), replace(target, kernels=kernels, fusions=fusions))
    return fused._replace(graph=simplify(cancel_movement(fused.graph)).graph)


def find_layers(graph: Graph, roles: Roles) -> dict[Origin, Layer]:
    producers = {value: node for node in graph.nodes for value in node.outputs}

    def unshaped(value: Value) -> Value:
        """Some exporters merge the batch and the heads, and back."""
        while (node := producers.get(value)) and node.op in ("identity", "reshape"):
            if node.inputs[0].shape[-2:] != value.shape[-2:]:
                break
            value = node.inputs[0]
        return value

    presents = {graph.inputs[name]: unshaped(graph.outputs[found.output]) for name, found in roles.cache.items()}

    def appended(value: Value) -> Value | None:
        concat = producers.get(joined := unshaped(value))
        if value.rank != 4 or concat is None or concat.op != "concat" or concat.options["axis"] != joined.rank - 2:
            return None
        return concat.inputs[1] if len(concat.inputs) == 2 and presents.get(concat.inputs[0]) is joined else None

    layers = {}
    for node in graph.nodes:
        operands = dict(zip(node.roles, node.inputs))
        if node.op == "_attention":
            key, value = appended(operands["key"]), appended(operands["value"])
            if key is not None and value is not None and key.shape[-2] == value.shape[-2] == node.inputs[0].shape[1]:
                seen = Visibility(operands.get("mask"), node.options["causal"], None, None)
                layers[node.origin] = Layer(key, value, seen)
        elif node.op == "_cached_attention" and "past_key" in operands:
            pasts = operands["past_key"], operands["past_value"]
            if tuple(map(presents.get, pasts)) == tuple(node.outputs[1:]):
                seen = Visibility(operands.get("mask"), True, node.options["window"], operands["last_positions"])
                layers[node.origin] = Layer(None, None, seen)
    return layers
