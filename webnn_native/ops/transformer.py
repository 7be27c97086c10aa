"""Private operators for the parts of a transformer, which keep a runtime's fused kernels reachable."""

from ..ir.data_types import FLOATS
from .base import BuilderBase
from .operand import MLOperand


class TransformerOps(BuilderBase):
    def _gelu_tanh(self, input: MLOperand, *, label: str = "") -> MLOperand:
        """GELU as GPT-2 approximates it, with `tanh`."""
        return self._unary("_gelu_tanh", input, label, FLOATS)

    def _rms_norm(self, input: MLOperand, scale: MLOperand, epsilon: float, *, label: str = "") -> MLOperand:
        """`x / sqrt(mean(x ** 2) + epsilon) * scale`, over the last axis."""
        call = self._call("_rms_norm", label)
        x = call.operand("input", input, FLOATS, min_rank=1)
        call.operand("scale", scale, (x.data_type,), shape=x.shape[-1:])
        call.keep("epsilon", epsilon)
        return call.result_like(x)

    def _rotary(
        self, input: MLOperand, positions: MLOperand, cos: MLOperand, sin: MLOperand, *, label: str = ""
    ) -> MLOperand:
        """Turns each pair of elements half a row apart in `[batch, heads, length, width]`.

        `positions` is `[batch, length]`, and picks rows of the tables, which are half as wide as the input.
        """
        call = self._call("_rotary", label)
        x = call.operand("input", input, FLOATS, rank=4)
        call.operand("positions", positions, ("int64",), shape=(x.shape[0], x.shape[2]))
        for role, table in (("cos", cos), ("sin", sin)):
            call.operand(role, table, (x.data_type,), shape=(cos.shape[0], x.shape[3] // 2))
        return call.result_like(x)

    def _attention(
        self,
        query: MLOperand,
        key: MLOperand,
        value: MLOperand,
        heads: int,
        scale: float,
        mask: MLOperand | None = None,
        *,
        label: str = "",
    ) -> MLOperand:
        """`softmax(query @ key.T * scale + mask) @ value` for each head.

        The query and the result are `[batch, length, heads * width]`. The key and the value are both like that, or
        both `[batch, heads, positions, width]`. The mask is `[batch or 1, heads or 1, length, positions]`.
        """
        call = self._call("_attention", label)
        q = call.operand("query", query, FLOATS, rank=3)
        k = call.operand("key", key, (q.data_type,), min_rank=3)
        v = call.operand("value", value, (q.data_type,), rank=k.rank)
        call.keep("heads", heads)
        call.keep("scale", scale)
        if mask is not None:
            call.operand("mask", mask, (q.data_type,), shape=(*mask.shape[:2], q.shape[1], k.shape[-2]))
        return call.result((*q.shape[:2], v.shape[-1] * (heads if v.rank == 4 else 1)), q.data_type)
