"""Well-known models with random weights, for a machine that can download nothing. `small` keeps only their form."""

import json
import math
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import save_file

import webnn_native as webnn
from webnn_native import MLOperand

Inputs = dict[str, NDArray[np.generic]]


class _Network:
    """Its weights are scaled to keep the activations near 1, as trained ones do."""

    def __init__(self) -> None:
        self.b = webnn.MLGraphBuilder(webnn.create_context(backend="reference"))
        self.random = np.random.default_rng(0)

    def noise(self, *shape: int, deviation: float = 1.0) -> NDArray[np.float32]:
        return self.random.standard_normal(shape, np.float32) * np.float32(deviation)

    def weight(self, *shape: int, deviation: float) -> MLOperand:
        return self.b.constant(self.noise(*shape, deviation=deviation))

    def linear(self, x: MLOperand, width: int) -> MLOperand:
        depth = int(x.shape[-1])
        return x @ self.weight(depth, width, deviation=depth**-0.5) + self.weight(width, deviation=0.02)

    def conv(self, x: MLOperand, channels: int, window: tuple[int, int], stride: int = 1) -> MLOperand:
        shape = channels, int(x.shape[1]), *window
        weights, bias = (
            self.weight(*shape, deviation=math.prod(shape[1:]) ** -0.5),
            self.weight(channels, deviation=0.02),
        )
        padding = [size // 2 for size in window for _ in range(2)]
        return self.b.conv2d(x, weights, bias=bias, padding=padding, strides=[stride, stride])

    def norm(self, x: MLOperand) -> MLOperand:
        scale, bias = (self.b.constant(self.noise(int(x.shape[2]), deviation=0.1) + mean) for mean in (1, 0))
        return self.b.layer_normalization(x, scale=scale, bias=bias, axes=[2])

    def attention(self, x: MLOperand, heads: int, mask: MLOperand | None = None) -> MLOperand:
        b, width = self.b, int(x.shape[2])
        q, k, v = (
            b.transpose(b.reshape(self.linear(x, width), [*x.shape[:2], heads, width // heads]), permutation=order)
            for order in ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])
        )
        scores = q @ k * (width // heads) ** -0.5
        mixed = b.softmax(scores if mask is None else scores + mask, 3) @ v
        return self.linear(b.reshape(b.transpose(mixed, permutation=[0, 2, 1, 3]), x.shape), width)

    def feed_forward(self, x: MLOperand) -> MLOperand:
        return self.linear(self.b.gelu(self.linear(x, 4 * int(x.shape[2]))), int(x.shape[2]))

    def save(self, y: MLOperand, path: Path) -> None:
        self.b.build({"y": y}).export(path)


def minilm(path: Path, small: bool) -> Inputs:
    layers, width, length, vocabulary = (1, 96, 16, 500) if small else (6, 384, 128, 30522)
    n = _Network()
    ids, seen = (n.b.input(name, ["batch", length], "int64") for name in ("input_ids", "attention_mask"))
    x = n.norm(n.b.gather(n.weight(vocabulary, width, deviation=1), ids) + n.weight(length, width, deviation=1))
    mask = (1 - n.b.cast(n.b.reshape(seen, ["batch", 1, 1, length]), "float32")) * float(np.finfo(np.float32).min)
    for _ in range(layers):
        x = n.norm(x + n.attention(x, 12, mask))
        x = n.norm(x + n.feed_forward(x))
    n.save(x, path)
    is_text = np.arange(length)[None] < 0.8 * length
    return {"input_ids": n.random.integers(0, vocabulary, (1, length)), "attention_mask": is_text.astype(np.int64)}


def resnet50(path: Path, small: bool) -> Inputs:
    stages, width, side = ((1, 1), 8, 32) if small else ((3, 4, 6, 3), 64, 224)
    n = _Network()
    b = n.b
    x = b.relu(n.conv(b.input("pixel_values", ["batch", 3, side, side]), width, (7, 7), 2))
    x = b.max_pool2d(x, window_dimensions=[3, 3], padding=[1] * 4, strides=[2, 2])
    for stage, blocks in enumerate(stages):
        for block in range(blocks):
            inner, stride = width << stage, 2 if stage and not block else 1
            y = b.relu(n.conv(b.relu(n.conv(x, inner, (1, 1))), inner, (3, 3), stride))
            x = b.relu(n.conv(y, 4 * inner, (1, 1)) + (x if block else n.conv(x, 4 * inner, (1, 1), stride)))
    n.save(n.linear(b.reshape(b.average_pool2d(x), x.shape[:2]), 1000), path)
    return {"pixel_values": n.noise(1, 3, side, side)}


def whisper_encoder(path: Path, small: bool) -> Inputs:
    layers, width, frames = (1, 48, 40) if small else (4, 384, 3000)
    n = _Network()
    b = n.b
    x = b.reshape(b.input("input_features", ["batch", 80, frames]), ["batch", 80, 1, frames])
    x = b.gelu(n.conv(b.gelu(n.conv(x, width, (1, 3))), width, (1, 3), 2))
    x = b.transpose(b.reshape(x, ["batch", width, frames // 2]), permutation=[0, 2, 1])
    x = x + n.weight(frames // 2, width, deviation=1)
    for _ in range(layers):
        x = x + n.attention(n.norm(x), 6)
        x = x + n.feed_forward(n.norm(x))
    n.save(n.norm(x), path)
    return {"input_features": n.noise(1, 80, frames)}


def smollm2(folder: Path, small: bool) -> None:
    """As transformers saves it."""
    layers, head, inner, vocabulary = (2, 16, 96, 512) if small else (30, 64, 1536, 49152)
    width, keys, noise = 9 * head, 3 * head, _Network().noise
    config = {
        "model_type": "llama", "architectures": ["LlamaForCausalLM"], "vocab_size": vocabulary, "hidden_size": width,
        "intermediate_size": inner, "num_hidden_layers": layers, "num_attention_heads": 9, "num_key_value_heads": 3,
        "max_position_embeddings": 8192, "rms_norm_eps": 1e-5, "rope_theta": 1e5, "tie_word_embeddings": True,
    }  # fmt: skip
    layer = {
        "input_layernorm": (width,), "post_attention_layernorm": (width,), "self_attn.q_proj": (width, width),
        "self_attn.k_proj": (keys, width), "self_attn.v_proj": (keys, width), "self_attn.o_proj": (width, width),
        "mlp.gate_proj": (inner, width), "mlp.up_proj": (inner, width), "mlp.down_proj": (width, inner),
    }  # fmt: skip
    shapes = {f"layers.{index}.{name}": shape for index in range(layers) for name, shape in layer.items()}
    shapes |= {"embed_tokens": (vocabulary, width), "norm": (width,)}
    tensors = {
        f"model.{name}.weight": noise(*shape, deviation=0.02) + (len(shape) == 1) for name, shape in shapes.items()
    }
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
