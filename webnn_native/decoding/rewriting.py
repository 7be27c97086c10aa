"""Rewrites a model's attention for a cache in fixed memory, and for a step that several sequences share.

The rest of the model sees one row of tokens. Only attention takes them apart, into an equal share for each sequence.
"""

from collections.abc import Mapping, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

from ..ir import dims
from ..ir.dims import Dim
from ..ir.graph import Graph, Node, Origin, Value
from ..ops import MLOperand
from ..passes.legalize.decompositions.transformer import (
    all_heads_apart,
    attend,
    counting_from,
    heads_apart,
    heads_together,
    rotated,
    unpacked,
)
from ..passes.optimize.simplify import simplify
from ..passes.rewriter import Rewriter
from .layers import Layer
from .masks import Mask, Visibility
from .parts import NoFixedCache
from .roles import CAPACITY, PAST

# The inputs that tell a step where in the cache its tokens go.
LAST_POSITION, KEPT_SLOTS, NEW_SLOTS = "last position", "kept slots", "new slots"


class Writer(Enum):
    """Who writes the new keys and values into the cache."""

    KERNEL = auto()  # The runtime's own attention, in place.
    HOST = auto()  # The step only reads the cache, and gives the new rows.
    GRAPH = auto()  # The step gives the whole cache, which stays on its device.


class Form(NamedTuple):
    writer: Writer
    batch: Dim = 1
    rotates_in_kernel: bool = False
    cache_type: str | None = None  # That the kernel attends in, if not the model's own.


class Rewritten(NamedTuple):
    graph: Graph
    # The inputs `[batch, heads or 1, width, capacity + width]`: for the cache, and then for the new tokens.
    masks: dict[str, Mask]
    # The inputs that hold the cache. Under `Writer.HOST`, a group's name is that of an output that has the new rows
    # of all its members. Otherwise each is a group of its own, and has an output of its own name.
    cache: dict[str, list[str]]
    # The rotary tables `[capacity, pairs]` that the kernel takes. Each is an output too, with a row for each token.
    tables: list[str]
    rotations: dict[Origin, Origin]  # From a rotary embedding to the attention that now does it.


class _Rotation(NamedTuple):
    positions: Value
    cos: Value
    sin: Value
    interleaved: bool


class LayerRewriter(Rewriter):
    def __init__(self, layers: Mapping[Origin, Layer], masks: Mapping[Visibility, Mask], form: Form) -> None:
        super().__init__()
        self._layers, self._model_masks, self._form = layers, masks, form
        self._masks: dict[Mask, str] = {}
        self._cache: dict[str, list[str]] = {}
        self._results: dict[str, list[MLOperand]] = {}
        self._tables: dict[tuple[Value, Value], str] = {}
        self._table_rows: dict[str, MLOperand] = {}
        self._replacements: dict[Value, Value] = {}
        self._producers: dict[Value, Node] = {}
        self._rotations: dict[Origin, Origin] = {}
        self._counted: MLOperand | None = None

    def rewritten(self, graph: Graph, logits: str) -> Rewritten:
        self._producers = {value: node for node in graph.nodes for value in node.outputs}
        for original in graph.nodes:
            self.origin = original.origin
            if (result := self._visit(original)) is None:
                self.keep(original.with_inputs(tuple(self._replacements.get(v, v) for v in original.inputs)))
            else:
                self._replacements[original.outputs[0]] = result._value
        outputs = {name: self.concat(rows, 0) if rows[1:] else rows[0] for name, rows in self._results.items()}
        inputs = {**graph.inputs, **self.inputs}
        graph = self.finish({logits: self._now(graph.outputs[logits]), **outputs, **self._table_rows}, inputs)
        simplified = simplify(graph).graph
        masks = {name: mask for mask, name in self._masks.items()}
        graph = Graph(inputs, simplified.nodes, simplified.outputs)
        return Rewritten(graph, masks, self._cache, list(self._table_rows), self._rotations)

    def _now(self, value: Value) -> MLOperand:
        return self.operand(self._replacements.get(value, value))

    def _visit(self, node: Node) -> MLOperand | None:
        if node.op not in ("_attention", "_cached_attention", "_rotary"):
            return None
        given, layer = node.arguments(self._now), self._layers.get(node.origin)
        if node.op == "_rotary":  # Taken apart, what depends on the positions alone goes to the host.
            return rotated(self, **given)
        if node.op == "_cached_attention":
            if layer is None:
                raise NoFixedCache(f"{node.origin} has a cache of its own")
            return self._own_cache(node, layer, given)
        q, k, v = all_heads_apart(self, given["query"], given["key"], given["value"], given["heads"])
        if layer is None or layer.new_key is None or layer.new_value is None:
            if any(PAST in x.shape or k.shape[2] == q.shape[2] != 1 for x in (k, v)) or given["causal"]:
                raise NoFixedCache(f"{node.origin} attends to tokens without a cache")
            # Cross-attention. Taken apart, what depends on the encoder alone is computed once.
            return heads_together(self, attend(self, q, [k], [v], given["scale"], given.get("mask"), given["softcap"]))
        key, rotation = self._now(layer.new_key), None
        if self._form.rotates_in_kernel and (found := self._before_rotation(node.input("query"), layer.new_key)):
            q, key, rotation = found
        # Some exporters have the heads along the batch.
        heads = dims.number(q.shape[0] * q.shape[1])
        query, key, value = (
            heads_together(self, self.reshape(x, [1, dims.product(x.shape[:-2]), *x.shape[-2:]]))
            for x in (q, key, self._now(layer.new_value))
        )
        result = self._attended(node, layer, query, key, value, heads, rotation)
        if q.shape[0] == 1:
            return result
        return heads_together(self, self.reshape(heads_apart(self, result, heads), [*q.shape[:3], v.shape[3]]))

    def _before_rotation(self, query: Value, key: Value) -> tuple[MLOperand, MLOperand, _Rotation] | None:
        """The query and the key with their heads apart, if the last that was done to both is one rotation."""
        merged = self._producers.get(query)
        moved = self._producers.get(merged.inputs[0]) if merged and merged.op == "reshape" else None
        if moved is None or moved.op != "transpose" or moved.options["permutation"] != (0, 2, 1, 3):
            return None
        first, second = self._producers.get(moved.inputs[0]), self._producers.get(key)
        if first is None or second is None or not first.op == second.op == "_rotary":
            return None
        if (first.inputs[1:], first.options) != (second.inputs[1:], second.options) or key.shape[0] != 1:
            return None
        if first.outputs[0].shape[3] != key.shape[3] or first.outputs[0].shape[2] != query.shape[1]:
            return None
        positions, cos, sin = map(first.input, ("positions", "cos", "sin"))
        rotation = _Rotation(positions, cos, sin, first.options["interleaved"])
        self._rotations |= dict.fromkeys((first.origin, second.origin), self.origin)
        return self._now(first.inputs[0]), self._now(second.inputs[0]), rotation

    def _own_cache(self, node: Node, layer: Layer, given: Mapping[str, Any]) -> MLOperand:
        operands, rotation = (given["query"], given.get("key"), given.get("value")), None
        if given["query"].shape[0] != 1:
            raise NoFixedCache(f"{node.origin} has a batch of its own")
        q, k, v = unpacked(self, *operands, given["heads"], given["key_heads"])
        if "cos" in given:
            positions = self._counted = self._counted or counting_from(self, PAST, q.shape[2])
            if self._form.rotates_in_kernel:
                rotation = _Rotation(positions._value, node.input("cos"), node.input("sin"), given["interleaved"])
            else:
                q, k = (rotated(self, x, positions, given["cos"], given["sin"], given["interleaved"]) for x in (q, k))
        if self._form.writer is Writer.KERNEL and (rotation or "cos" not in given):
            return self._in_kernel(node, layer, operands, given["heads"], k.shape[1::2], rotation)
        q, k, v = (heads_together(self, x) for x in (q, k, v))
        return self._attended(node, layer, q, k, v, given["heads"], None)

    def _attended(
        self, node: Node, layer: Layer, q: MLOperand, k: MLOperand, v: MLOperand, heads: int, rotation: _Rotation | None
    ) -> MLOperand:
        """The operands and the result are `[1, tokens, heads * width]`."""
        width = q.shape[2] // heads
        if self._form.writer is Writer.KERNEL:
            return self._in_kernel(node, layer, [q, k, v], heads, (k.shape[2] // width, width), rotation)
        tokens = q.shape[1]
        q, k, v = all_heads_apart(self, self._by_sequence(q), self._by_sequence(k), self._by_sequence(v), heads)
        mask = self._model_masks[layer.seen]
        name = self._masks.setdefault(mask, f"mask {len(self._masks)}")
        shape = q.shape[0], 1 if mask.is_plain else dims.product(mask.heads), q.shape[2], CAPACITY + q.shape[2]
        if shape[1] not in (1, heads):
            raise NoFixedCache(f"{node.origin} has one mask for several of its heads")
        keys, values = ([self._cache_for(new), new] for new in (k, v))
        added = self._shared_input(name, shape, q.data_type)
        mixed = heads_together(
            self, attend(self, q, keys, values, node.options["scale"], added, node.options["softcap"])
        )
        return self.reshape(mixed, [1, tokens, mixed.shape[2]])

    def _in_kernel(
        self,
        node: Node,
        layer: Layer,
        operands: Sequence[Any],
        heads: int,
        held: dims.Shape,
        rotation: _Rotation | None,
    ) -> MLOperand:
        """`held` has the number of key heads, and their width."""
        batch, type = self._form.batch, self._form.cache_type or operands[0].data_type
        query, key, value = (x and self._as(type, self._by_sequence(x)) for x in operands)
        names = [f"cache {len(self._cache) + index}" for index in range(2)]
        pasts = [self.input(name, [batch, held[0], CAPACITY, held[1]], type) for name in names]
        result, *presents = self._cached_attention(
            query,
            self._shared_input(LAST_POSITION, (batch,), "int32"),
            heads,
            dims.number(held[0]),
            node.options["scale"],
            CAPACITY,
            key,
            value,
            past_key=pasts[0],
            past_value=pasts[1],
            cos=rotation and self._table(rotation.positions, rotation.cos, type),
            sin=rotation and self._table(rotation.positions, rotation.sin, type),
            interleaved=bool(rotation and rotation.interleaved),
            window=self._model_masks[layer.seen].window,
            softcap=node.options["softcap"],
        )
        for name, present in zip(names, presents):
            self._cache[name], self._results[name] = [name], [present]
        return self.reshape(self._as(operands[0].data_type, result), [1, operands[0].shape[1], result.shape[2]])

    def _as(self, type: str, x: MLOperand) -> MLOperand:
        return x if x.data_type == type else self.cast(x, type)

    def _by_sequence(self, x: MLOperand) -> MLOperand:
        return self.reshape(x, [self._form.batch, x.shape[1] // self._form.batch, x.shape[2]])

    def _table(self, positions: Value, table: Value, type: str) -> MLOperand:
        """The layers that turn by the same angles share one."""
        name = self._tables.setdefault((positions, table), f"table {len(self._tables)}")
        if name not in self._table_rows:
            rows = self.gather(self._now(table), self._now(positions))
            self._table_rows[name] = self.reshape(rows, rows.shape[1:])
        return self._shared_input(name, (CAPACITY, table.shape[1]), type)

    def _cache_for(self, new: MLOperand) -> MLOperand:
        (batch, heads, length, width), type = new.shape, new.data_type
        name = f"cache {sum(map(len, self._cache.values()))}"
        cache = self.input(name, [batch, heads, CAPACITY, width], type)
        if self._form.writer is Writer.HOST:
            group, result = f"new rows of {heads} by {width} {type}", new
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
