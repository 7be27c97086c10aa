"""Finds the attention operators that own a part of the KV cache, and rewrites them for a cache in fixed memory."""

from collections.abc import Sequence
from dataclasses import replace
from enum import Enum, auto
from typing import Any, NamedTuple

from ..ir import dims
from ..ir.data_types import FLOATS
from ..ir.graph import Graph, Node, Origin, Value
from ..ops import MLOperand
from ..passes.legalize.decompositions.transformer import (
    all_heads_apart,
    attend,
    counting_from,
    heads_together,
    rotated,
    unpacked,
)
from ..passes.optimize.fuse import Fused, fuse
from ..passes.optimize.movement import cancel_movement
from ..passes.optimize.simplify import simplify
from ..passes.rewriter import Rewriter
from ..passes.support import Support
from ..passes.target import Target
from .parts import NoFixedCache
from .roles import CAPACITY, PAST, Roles

# The inputs that tell a step where in the cache its tokens go.
LAST_POSITION, KEPT_SLOTS, NEW_SLOTS = "last position", "kept slots", "new slots"


class Writer(Enum):
    """Who writes the new keys and values into the cache."""

    KERNEL = auto()  # The runtime's own attention, in place.
    HOST = auto()  # The step only reads the cache, and gives the new rows.
    GRAPH = auto()  # The step gives the whole cache, which stays on its device.


class Layer(NamedTuple):
    new_key: Value | None  # With `new_value`, what a concat adds to the past. None if the operator does that itself.
    new_value: Value | None
    mask: Value | None
    window: int | None


class Mask(NamedTuple):
    """An input of the step, `[batch or 1, heads or 1, new, capacity + new]`: for the cache, and then the new tokens."""

    of_model: str | None  # The output that has the model's own mask, unless that hides only later tokens.
    window: int | None


class Rewritten(NamedTuple):
    graph: Graph
    masks: dict[str, Mask]
    # The inputs that hold the cache. Under `Writer.HOST`, a group's name is that of an output that has the new rows
    # of all its members, head after head. Otherwise each is a group of its own, and has an output of its own name.
    cache: dict[str, list[str]]


def with_whole_attention(graph: Graph, target: Target) -> Fused:
    """Rotary embeddings are fused now too, since their pattern reaches into the part that goes to the host."""
    kernels = {**target.kernels, "_attention": Support(FLOATS)}
    fusions = target.fusions & {"rotary"} | {"decoder_attention"}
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
                layers[node.origin] = Layer(key, value, operands.get("mask"), None)
        elif node.op == "_cached_attention" and "past_key" in operands:
            pasts = operands["past_key"], operands["past_value"]
            if tuple(map(presents.get, pasts)) == node.outputs[1:]:
                layers[node.origin] = Layer(None, None, operands.get("mask"), node.options["window"])
    if not layers:
        raise NoFixedCache("no attention that reads its cache was recognised")
    return layers


class LayerRewriter(Rewriter):
    """`masks` are those of the model's masks that do more than hide later tokens."""

    def __init__(self, layers: dict[Origin, Layer], masks: Sequence[Value], target: Target, writer: Writer) -> None:
        super().__init__()
        self._layers, self._target, self._writer = layers, target, writer
        self._model_masks = {mask: f"model's mask {index}" for index, mask in enumerate(masks)}
        self._masks: dict[Mask, str] = {}
        self._cache: dict[str, list[str]] = {}
        self._results: dict[str, list[MLOperand]] = {}
        self._replacements: dict[Value, Value] = {}

    def rewritten(self, graph: Graph, logits: str) -> Rewritten:
        for original in graph.nodes:
            node = original.with_inputs(tuple(map(self._replaced, original.inputs)))
            self.origin = node.origin
            if (result := self._visit(node)) is None:
                self.keep(node)
            else:
                self._replacements[node.outputs[0]] = result._value
        outputs = {name: self.concat(rows, 1) if rows[1:] else rows[0] for name, rows in self._results.items()}
        masks = {name: self._replaced(mask) for mask, name in self._model_masks.items()}
        inputs = {**graph.inputs, **self.inputs}
        graph = self.finish({logits: self._replaced(graph.outputs[logits]), **outputs, **masks}, inputs)
        simplified = simplify(graph).graph
        return Rewritten(
            Graph(inputs, simplified.nodes, simplified.outputs), {n: m for m, n in self._masks.items()}, self._cache
        )

    def _replaced(self, value: Value) -> Value:
        return self._replacements.get(value, value)

    def _visit(self, node: Node) -> MLOperand | None:
        if node.op not in ("_attention", "_cached_attention", "_rotary"):
            return None
        given = self.arguments(node)
        if node.op == "_rotary":
            return None if node.op in self._target.kernels else rotated(self, **given)
        layer = self._layers.get(node.origin)
        if node.op == "_cached_attention":
            if layer is None:
                raise NoFixedCache(f"{node.origin} has a cache of its own")
            return self._own_cache(node, layer)
        q, k, v = all_heads_apart(self, given["query"], given["key"], given["value"], given["heads"])
        if layer is None or layer.new_key is None or layer.new_value is None:
            if any(PAST in x.shape or k.shape[2] == q.shape[2] != 1 for x in (k, v)) or given["causal"]:
                raise NoFixedCache(f"{node.origin} attends to tokens without a cache")
            # Cross-attention. Taken apart, what depends on the encoder alone is computed once.
            return heads_together(self, attend(self, q, [k], [v], given["scale"], given.get("mask"), given["softcap"]))
        k, v = (
            self.reshape(self.operand(self._replaced(new)), [*whole.shape[:2], *new.shape[-2:]])
            for new, whole in ((layer.new_key, k), (layer.new_value, v))
        )
        if self._writer is not Writer.KERNEL:
            return self._beside_cache(node, layer, q, k, v)
        options = {name: given[name] for name in ("query", "heads", "scale", "softcap")}
        new = {"key": heads_together(self, k), "value": heads_together(self, v)}
        return self._in_kernel(k.shape, key_heads=k.shape[1], **options, **new)

    def _own_cache(self, node: Node, layer: Layer) -> MLOperand:
        given = self.arguments(node)
        if self._writer is Writer.KERNEL:
            replaced = ("last_positions", "capacity", "past_key", "past_value", "mask")
            return self._in_kernel(node.outputs[1].shape, **{n: a for n, a in given.items() if n not in replaced})
        q, k, v = unpacked(
            self, given["query"], given.get("key"), given.get("value"), given["heads"], given["key_heads"]
        )
        if "cos" in given:
            positions = counting_from(self, PAST, q.shape[2])
            q, k = (rotated(self, x, positions, given["cos"], given["sin"], given["interleaved"]) for x in (q, k))
        return self._beside_cache(node, layer, q, k, v)

    def _in_kernel(self, shape: dims.Shape, query: MLOperand, **arguments: Any) -> MLOperand:
        names = [f"cache {len(self._cache) + index}" for index in range(2)]
        key, value = (self.input(name, [*shape[:2], CAPACITY, shape[3]], query.data_type) for name in names)
        last = self._shared_input(LAST_POSITION, (1,), "int32")
        result, *presents = self._cached_attention(
            query, last, capacity=CAPACITY, past_key=key, past_value=value, **arguments
        )
        for name, present in zip(names, presents):
            self._cache[name], self._results[name] = [name], [present]
        return result

    def _beside_cache(self, node: Node, layer: Layer, q: MLOperand, k: MLOperand, v: MLOperand) -> MLOperand:
        of_model = None if layer.mask is None else self._model_masks.get(layer.mask)
        name = self._masks.setdefault(Mask(of_model, layer.window), f"mask {len(self._masks)}")
        heads = layer.mask.shape[:2] if layer.mask and of_model else (1, 1)
        mask = self._shared_input(name, (*heads, q.shape[2], CAPACITY + q.shape[2]), q.data_type)
        keys, values = ([self._cache_for(new), new] for new in (k, v))
        return heads_together(self, attend(self, q, keys, values, node.options["scale"], mask, node.options["softcap"]))

    def _cache_for(self, new: MLOperand) -> MLOperand:
        (batch, heads, length, width), type = new.shape, new.data_type
        name = f"cache {sum(map(len, self._cache.values()))}"
        cache = self.input(name, [batch, heads, CAPACITY, width], type)
        if self._writer is Writer.HOST:
            group, result = f"new rows of {width} {type}", self.reshape(new, [1, batch * heads, length, width])
        else:
            # Matmuls with zeros and ones, because every device has those, and few have a scatter.
            kept = self.cast(self._shared_input(KEPT_SLOTS, (1, 1, CAPACITY, 1), "float32"), type)
            slots = self.cast(self._shared_input(NEW_SLOTS, (1, 1, CAPACITY, length), "float32"), type)
            group, result = name, cache * kept + self.expand(slots, [batch, heads, CAPACITY, length]) @ new
        self._cache.setdefault(group, []).append(name)
        self._results.setdefault(group, []).append(result)
        return cache

    def _shared_input(self, name: str, shape: dims.Shape, type: str) -> MLOperand:
        return self.operand(self.inputs[name]) if name in self.inputs else self.input(name, shape, type)
