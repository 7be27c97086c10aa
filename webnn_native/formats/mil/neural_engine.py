"""A transformer in the form that Apple's "Deploying Transformers on the Apple Neural Engine" prescribes.

Tokens are held as `[batch, channels, 1, length]`, because the last axis is padded to 64 bytes. A matmul with weights is
then a convolution. Attention goes head by head, so that each part stays in the cache, and as `einsum`, which needs no
reshape and only the keys transposed. An operator that has no such form gets its operands back as they were written.
"""

from collections.abc import Callable, Sequence
from typing import Any

from ...ir import dims
from ...ir.data_types import FLOATS
from ...ir.dims import Dim
from ...ir.graph import Node, Value
from ...passes.legalize.ranks import ELEMENTWISE
from ...passes.optimize.precision.half_range import HIDDEN_IN_FLOAT16
from .compressed import Compressed
from .emitter import Emitter, Var
from .lowerings import LOWERINGS, packed_weight

_MOST_CHANNELS = 16384
_ONE_BY_ONE = {"padding": [0] * 4, "strides": [1, 1], "dilations": [1, 1], "groups": 1}


class ChannelsFirst:
    """A value's twin has its last axis as channels, and its other axes as a batch and a length."""

    def __init__(self, e: Emitter) -> None:
        self._e = e
        self._twins: dict[Value, Value] = {}
        self._flattened_from: dict[Value, Value] = {}
        self._masks: dict[tuple[Value, str], Var] = {}

    def lower(self, node: Node) -> bool:
        """False if the node is to be lowered as it is."""
        rule = _RULES.get(node.op) or (ChannelsFirst._elementwise if node.op in ELEMENTWISE else None)
        if rule is None or any(value.rank not in (2, 3) for value in node.outputs) or not (twins := rule(self, node)):
            return False
        for value, twin in zip(node.outputs, twins):
            self._twins[value] = twin
            self._e.defer(value, lambda value=value, twin=twin: self._as_written(value, twin))  # type: ignore[misc]
        return True

    def _as_written(self, value: Value, twin: Value) -> Var:
        e, (batch, channels, _, length) = self._e, twin.shape
        rows = e.op("transpose", x=e.op("squeeze", x=e.as_made(twin), axes=[2]), perm=[0, 2, 1])
        return rows if value.shape == (batch, length, channels) else e.reshape(rows, value.shape, always=True)

    def _twin(self, value: Value, like: Sequence[Dim] | None = None) -> Value:
        """`like` has the batch and the length, if it matters how the tokens are divided between those."""
        twin, e = self._twins.get(value), self._e
        if twin is None or (like is not None and twin.shape[::3] != tuple(like)):
            source = self._flattened_from.get(value, value)
            batch, length = like or (1, *source.shape[:-1])[-2:]
            rows = e.op("transpose", x=e.reshape(source, [batch, length, value.shape[-1]]), perm=[0, 2, 1])
            twin = e.value(e.op("expand_dims", x=rows, axes=[2]), [batch, value.shape[-1], 1, length], value.data_type)
            self._twins.setdefault(value, twin)
        return twin

    def _made(self, node: Node, like: Value, op: str, **arguments: Any) -> list[Value]:
        results = LOWERINGS[op](self._e, **arguments)
        return [
            self._e.value(result, [like.shape[0], value.shape[-1], 1, like.shape[3]], value.data_type)
            for value, result in zip(node.outputs, results if isinstance(results, list | tuple) else [results])
        ]

    def _changed(self, node: Node, **options: Any) -> list[Value] | None:
        """The node's own operator, on the twin of its input if that has one."""
        if (x := self._twins.get(node.inputs[0])) is None:
            return None
        return self._made(node, x, node.op, **node.arguments(lambda value: value) | {"input": x, **options})

    def _elementwise(self, node: Node) -> list[Value] | None:
        e, tokens = self._e, node.outputs[0].shape[:-1]
        like = next((self._twins[v] for v in node.inputs if v in self._twins and v.shape[:-1] == tokens), None)
        fit = (dims.product(v.shape[:-1]) == 1 if e.is_constant(v) else v.shape[:-1] == tokens for v in node.inputs)
        if like is None or not all(fit) or any(v.data_type not in FLOATS for v in (*node.inputs, *node.outputs)):
            return None

        operands = node.arguments(lambda v: self._by_channel(v) if e.is_constant(v) else self._twin(v, like.shape[::3]))
        return self._made(node, like, node.op, **operands)

    def _by_channel(self, constant: Value) -> Value:
        elements = self._e.elements(constant).reshape(1, -1, 1, 1)
        return self._e.value(elements, elements.shape, constant.data_type)

    def _rms_norm(self, node: Node) -> list[Value] | None:
        scale = node.input("scale")
        is_vector = self._e.is_constant(scale) and dims.product(scale.shape[:-1]) == 1
        return self._changed(node, scale=self._by_channel(scale), axis=1) if is_vector else None

    def _cast(self, node: Node) -> list[Value] | None:
        return self._changed(node) if node.data_type in FLOATS and node.outputs[0].data_type in FLOATS else None

    def _quantization(self, node: Node) -> list[Value] | None:
        return self._changed(node) if dims.product(node.input("scale").shape) == 1 else None

    def _over_channels(self, node: Node) -> list[Value] | None:
        is_kept = node.options.get("keep_dimensions", True)
        return self._changed(node, axes=[1]) if is_kept and node.options["axes"] == (node.rank - 1,) else None

    def _split(self, node: Node) -> list[Value] | None:
        return self._changed(node, axis=1) if node.options["axis"] == node.rank - 1 else None

    def _slice(self, node: Node) -> list[Value] | None:
        x, options = self._twins.get(node.inputs[0]), node.options
        if x is None or node.outputs[0].shape[:-1] != node.inputs[0].shape[:-1]:
            return None
        start, size, stride = (options[name][-1] for name in ("starts", "sizes", "strides"))
        sizes = [x.shape[0], size, 1, x.shape[3]]
        return self._changed(node, starts=[0, start, 0, 0], sizes=sizes, strides=[1, stride, 1, 1])

    def _reshape(self, node: Node) -> list[Value] | None:
        x, y = node.inputs[0], node.outputs[0]
        if x.rank == 3 and x.shape[-1] == y.shape[-1] and y.rank == 2 and x not in self._twins:
            self._flattened_from[y] = x
        return [self._twins[x]] if x in self._twins and x.shape[-1] == y.shape[-1] else None

    def _matmul(self, node: Node) -> list[Value] | None:
        """A weight that has other readers, such as a table of embeddings, is not stored again as a filter."""
        e, (a, b, *bias), options = self._e, node.inputs, node.options
        columns = node.outputs[0].shape[-1]
        if e.is_constant(a) or not e.is_constant(b) or not e.has_one_reader(b) or dims.number(columns) > _MOST_CHANNELS:
            return None
        if node.op == "_matmul_packed":
            given = node.arguments(lambda value: value)
            weight: Any = packed_weight(e, b, given["scales"], given["bits"], given.get("zero_points"))
            bias = []
        else:
            is_plain = options.get("alpha", 1) == options.get("beta", 1) == 1 and not options.get("a_transpose")
            if b.rank != 2 or not is_plain or not all(e.is_constant(c) and c.shape == (columns,) for c in bias):
                return None
            weight = e.transposed(b, [0, 1] if options.get("b_transpose") else [1, 0])
        weight = weight.as_filter() if isinstance(weight, Compressed) else weight[..., None, None]
        if not isinstance(a.shape[-1], int):
            return None
        x, filter = self._twin(a), e.value(weight, [columns, a.shape[-1], 1, 1], a.data_type)
        return self._made(node, x, "conv2d", input=x, filter=filter, bias=bias[0] if bias else None, **_ONE_BY_ONE)

    def _attention(self, node: Node) -> list[Value]:
        e, given = self._e, node.arguments(lambda value: value)
        query, key, value, heads = given["query"], given["key"], given["value"], given["heads"]
        shared = dims.number(key.shape[1] if key.rank == 4 else key.shape[2] // (query.shape[2] // heads))
        q = self._twin(query, query.shape[:2])
        queries = self._parts(e.op("mul", x=q, y=e.number(given["scale"], query)), heads, 1)
        if key.rank == 4:  # As a cache has them.
            keys = self._parts(e.op("transpose", x=key, perm=[0, 2, 1, 3]), shared, 2)
            values = self._parts(e.op("transpose", x=value, perm=[0, 3, 1, 2]), shared, 2)
        else:
            keys = self._parts(e.op("transpose", x=self._twin(key, key.shape[:2]), perm=[0, 3, 2, 1]), shared, 3)
            values = self._parts(e.plain(self._twin(value, value.shape[:2])), shared, 1)
        mask = given.get("mask")
        masks = self._parts(self._mask(mask), dims.number(mask.shape[1]), 2) if mask else []
        mixed = []
        for head, own in enumerate(queries):
            group = head * shared // heads
            scores = self._product(keys[group], own, q.shape[0])
            scores = e.op("add", x=scores, y=masks[head % len(masks)]) if masks else scores
            weights = e.op("softmax", x=scores, axis=1)
            mixed.append(self._product(values[group], weights, q.shape[0]))
        joined = e.op("concat", values=mixed, axis=1) if heads > 1 else mixed[0]
        return [e.value(joined, [q.shape[0], node.outputs[0].shape[2], 1, q.shape[3]], query.data_type)]

    def _product(self, x: Var, y: Var, batch: Dim) -> Var:
        """Of matrices that have an axis of 1 between their rows and their columns."""
        e = self._e
        if isinstance(batch, int):
            return e.op("einsum", values=(x, y), equation="nchw,nwhu->nchu")
        # coremltools refuses an `einsum` once it has lost track of a dynamic batch.
        product = e.op("matmul", x=e.op("squeeze", x=x, axes=[2]), y=e.op("squeeze", x=y, axes=[2]))
        return e.op("expand_dims", x=product, axes=[2])

    def _mask(self, mask: Value) -> Var:
        """As `[batch, keys, heads, queries]`. The layers share it."""
        e = self._e
        if (key := (mask, e.type_of(mask))) not in self._masks:
            x = e.op("maximum", x=mask, y=e.number(HIDDEN_IN_FLOAT16, mask)) if key[1] == "float16" else mask
            self._masks[key] = e.op("transpose", x=x, perm=[0, 3, 1, 2])
        return self._masks[key]

    def _parts(self, x: Var, count: int, axis: int) -> Sequence[Var]:
        return self._e.op("split", x=x, num_splits=count, axis=axis) if count > 1 else [x]


_RULES: dict[str, Callable[[ChannelsFirst, Node], list[Value] | None]] = {
    **dict.fromkeys(("gemm", "matmul", "_matmul_packed"), ChannelsFirst._matmul),
    **dict.fromkeys(("layer_normalization", "reduce_mean"), ChannelsFirst._over_channels),
    **dict.fromkeys(("dequantize_linear", "quantize_linear"), ChannelsFirst._quantization),
    "_attention": ChannelsFirst._attention,
    "_rms_norm": ChannelsFirst._rms_norm,
    "cast": ChannelsFirst._cast,
    "reshape": ChannelsFirst._reshape,
    "slice": ChannelsFirst._slice,
    "split": ChannelsFirst._split,
}
