"""A transformer's parts as ONNX Runtime's own fused operators. Other runtimes lack them, so exports leave them out."""

from ...passes.support import Support, Table, each
from .emitter import Lowering, direct

KERNELS: Table = each("_attention _gelu_tanh _rms_norm _rotary", Support(("float32",)))

LOWERINGS: dict[str, Lowering] = {
    "_attention": lambda e, query, key, value, heads, scale, mask=None: e.op(
        "com.microsoft.MultiHeadAttention", query, key, value, None, None, mask, num_heads=heads, scale=scale
    ),
    "_gelu_tanh": lambda e, input: e.op("Gelu", input, approximate="tanh"),
    "_rms_norm": direct("SimplifiedLayerNormalization"),
    "_rotary": direct("com.microsoft.RotaryEmbedding"),
}
