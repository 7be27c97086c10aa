"""The graph of a `Transformer`."""

from collections.abc import Callable, Mapping

import numpy as np

from ...ir import dims
from ...ir.data_types import Array
from ...ir.graph import Value
from ...ir.weights import Weight
from ...ops import Builder, MLOperand
from ...passes.analysis.constants import transpose_of
from ..builder import ImportBuilder
from .rope import Rope
from .tensors import Tensor
from .transformer import Attention, FeedForward, Linear, Norm, Transformer

# By their names in transformers.
ACTIVATIONS: dict[str, Callable[[Builder, MLOperand], MLOperand]] = {
    **dict.fromkeys(["silu", "swish"], Builder._swish),
    **dict.fromkeys(["gelu", "gelu_python"], Builder.gelu),
    **dict.fromkeys(
        ["gelu_new", "gelu_pytorch_tanh", "gelu_python_tanh", "gelu_fast", "gelu_accurate"], Builder._gelu_tanh
    ),
    "quick_gelu": lambda b, x: x * b.sigmoid(x * 1.702),
    "relu": Builder.relu,
    "relu2": lambda b, x: x * b.relu(x),
    "sigmoid": Builder.sigmoid,
    "tanh": Builder.tanh,
}
CACHE_PARTS = ("key", "value")


class GraphWriter:
    """Adds a model's operators. `values` gains each that can be an output, by its name."""

    def __init__(self, b: ImportBuilder, model: Transformer, inputs: Mapping[str, Value]) -> None:
        self.b, self._model = b, model
        self.values: dict[str, MLOperand] = {}
        self._inputs = {name: b.operand(value) for name, value in inputs.items()}
        self._batch, self._length = inputs["input_ids"].shape
        self._constants: dict[Weight, MLOperand] = {}
        self._masks: dict[int | None, MLOperand] = {}
        self._tables: dict[Rope, tuple[MLOperand, MLOperand, MLOperand]] = {}

    def write(self, layer_count: int) -> None:
        """The model as far as that many layers go."""
        b, model = self.b, self._model
        b.label = "embed_tokens"
        x = self._look_up(model.embedding, self._inputs["input_ids"])
        if model.embedding_scale != 1:
            x = x * model.embedding_scale
        if model.position_embedding is not None:
            b.label = "embed_positions"
            x = x + self._look_up(model.position_embedding, self._inputs["position_ids"])
        self.values["hidden_states.0"] = x
        for index, layer in enumerate(model.layers[:layer_count]):
            x = self._attention(x, layer.attention, index)
            x = self._feed_forward(x, layer.feed_forward, f"layers.{index}.mlp")
            self.values[f"hidden_states.{index + 1}"] = x
        if layer_count == len(model.layers):
            x = self._norm(x, model.norm, "norm")
            self.values["last_hidden_state"] = self.values[f"hidden_states.{layer_count}"] = x
            logits = self._linear(x, Linear(model.head), "lm_head")
            cap = model.logit_softcap
            self.values["logits"] = b.tanh(logits / cap) * cap if cap else logits

    def _attention(self, x: MLOperand, layer: Attention, index: int) -> MLOperand:
        b, heads, name = self.b, self._model.heads, f"layers.{index}.self_attn"
        normed = self._norm(x, layer.norm, f"{name}.norm")
        query = self._linear(normed, layer.query, f"{name}.q_proj")
        if layer.query_norm or layer.rope:
            by_head = self._by_head(query, layer.query_norm, layer.rope, f"{name}.q")
            query = b.reshape(b.transpose(by_head, permutation=(0, 2, 1, 3)), query.shape)
        key = self._by_head(self._linear(normed, layer.key, f"{name}.k_proj"), layer.key_norm, layer.rope, f"{name}.k")
        value = self._by_head(self._linear(normed, layer.value, f"{name}.v_proj"), None, None, f"{name}.v")
        b.label = f"{name}.cache"
        key, value = (self._appended(new, f"{index}.{part}") for new, part in zip((key, value), CACHE_PARTS))
        mask = self._mask(layer.window, key.shape[2])
        b.label = name
        attended = b._attention(query, key, value, heads.queries, layer.scale, mask)
        return self._residual(x, self._linear(attended, layer.output, f"{name}.o_proj"), layer.output_norm, name)

    def _feed_forward(self, x: MLOperand, layer: FeedForward, name: str) -> MLOperand:
        b, normed = self.b, self._norm(x, layer.norm, f"{name}.norm")
        gate = layer.gate and self._linear(normed, layer.gate, f"{name}.gate_proj")
        up = self._linear(normed, layer.up, f"{name}.up_proj")
        b.label = f"{name}.activation"
        activate = ACTIVATIONS[layer.activation]
        inner = activate(b, up) if gate is None else activate(b, gate) * up
        return self._residual(x, self._linear(inner, layer.down, f"{name}.down_proj"), layer.output_norm, name)

    def _residual(self, x: MLOperand, change: MLOperand, norm: Norm | None, name: str) -> MLOperand:
        change = self._norm(change, norm, f"{name}.output_norm")
        return self.b.add(x, change, label=f"{name}.residual")

    def _by_head(self, x: MLOperand, norm: Norm | None, rope: Rope | None, name: str) -> MLOperand:
        b, width = self.b, self._model.heads.width
        x = b.reshape(x, (self._batch, self._length, x.shape[2] // width, width), label=f"{name}_heads")
        x = b.transpose(self._norm(x, norm, f"{name}_norm"), permutation=(0, 2, 1, 3), label=f"{name}_heads")
        tables = None if rope is None else self._rotary_tables(rope)
        b.label = f"{name}_rotary"
        return x if tables is None else b._rotary(x, *tables)

    def _appended(self, new: MLOperand, part: str) -> MLOperand:
        past = self._inputs[f"past_key_values.{part}"]
        present = self.values[f"present.{part}"] = new if past.shape[2] == 0 else self.b.concat([past, new], 2)
        return present

    def _mask(self, window: int | None, total: dims.Dim) -> MLOperand:
        if window not in self._masks:
            b = self.b
            b.label = "attention_mask"
            keys = b._arange(total)
            queries = b.reshape(b.slice(keys, [total - self._length], [self._length]), (self._length, 1))
            seen = b.lesser_or_equal(keys, queries)
            if window is not None:
                seen = b.logical_and(seen, b.greater(keys, queries - window))
            given = b.reshape(self._inputs["attention_mask"], (self._batch, 1, 1, total))
            seen = b.logical_and(seen, b.not_equal(given, b.constant(0, "int64")))
            self._masks[window] = b.where(seen, b.constant(0.0), b.constant(np.finfo(np.float32).min))
        return self._masks[window]

    def _rotary_tables(self, rope: Rope) -> tuple[MLOperand, MLOperand, MLOperand]:
        """The operands of `_rotary`. The tables have a row for each token of this run."""
        if rope not in self._tables:
            b, shape = self.b, (self._batch, self._length)
            b.label = "rotary_emb"
            positions = b.reshape(b.cast(self._inputs["position_ids"], "float32"), (dims.product(shape), 1))
            angles = positions * self._frequencies(rope, positions)
            cos, sin = (x if rope.amplitude == 1 else x * rope.amplitude for x in (b.cos(angles), b.sin(angles)))
            self._tables[rope] = b.reshape(b._arange(dims.product(shape)), shape), cos, sin
        return self._tables[rope]

    def _frequencies(self, rope: Rope, positions: MLOperand) -> MLOperand:
        b, frequencies = self.b, self._vector(rope.frequencies)
        if not rope.limit:
            return frequencies
        length, limit = b.reduce_max(positions, keep_dimensions=True) + 1, b.constant(float(rope.limit))
        if rope.long_frequencies is not None:
            return b.where(b.greater(length, limit), self._vector(rope.long_frequencies), frequencies)
        growth = (b.max(length, limit) - limit) * (rope.stretch / rope.limit) + 1
        return frequencies * b.pow(growth, self._vector(np.linspace(0, -1, len(rope.frequencies))))

    def _norm(self, x: MLOperand, norm: Norm | None, name: str) -> MLOperand:
        if norm is None:
            return x
        b, scale = self.b, self._vector(norm.scale)
        if norm.bias is None:
            return b._rms_norm(x, scale, norm.epsilon, label=name)
        bias, axes = self._vector(norm.bias), [len(x.shape) - 1]
        return b.layer_normalization(x, scale=scale, bias=bias, axes=axes, epsilon=norm.epsilon, label=name)

    def _linear(self, x: MLOperand, linear: Linear, name: str) -> MLOperand:
        b, matrix = self.b, linear.matrix
        b.label = name
        if (packed := matrix.packed) is not None:
            y = b._matmul_packed(x, self._constant(packed.blocks), self._constant(packed.scales), packed.bits, 0)
        elif matrix is self._model.embedding:  # A saved model then holds the table once.
            y = x @ b.transpose(self._constant(matrix.floats))
        else:
            y = x @ self._constant(transpose_of(matrix.floats))
        return y if linear.bias is None else y + self._vector(linear.bias)

    def _look_up(self, table: Tensor, ids: MLOperand) -> MLOperand:
        b, start = self.b, len(self.b.nodes)
        rows = b.gather(self._constant(table.floats), ids) if table.packed is None else self._unpacked_rows(table, ids)
        b.check_indices(start)
        return rows

    def _unpacked_rows(self, table: Tensor, ids: MLOperand) -> MLOperand:
        """Only the rows that are looked up are dequantised."""
        assert table.packed is not None
        b, (blocks, scales, bits) = self.b, table.packed
        count = dims.product(ids.shape)
        flat = b.reshape(ids, [count])
        steps = b.cast(b.gather(self._constant(blocks), flat), "float32")
        if bits == 4:
            both = b.reshape(steps, (*steps.shape, 1))
            high = b.floor(both / 16)
            steps = b.reshape(b.concat([both - high * 16, high], 3), (count, blocks.shape[1], 2 * blocks.shape[2]))
        factors = b.reshape(b.gather(self._constant(scales), flat), (count, blocks.shape[1], 1))
        return b.reshape((steps - 2 ** (bits - 1)) * factors, (*ids.shape, table.shape[1]))

    def _constant(self, weight: Weight) -> MLOperand:
        return self._constants.setdefault(weight, self.b.operand(Value.of(weight)))

    def _vector(self, values: Array) -> MLOperand:
        return self.b.constant(values, "float32")
