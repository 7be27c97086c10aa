"""Write a BERT sentence encoder with the builder, on weights from a .safetensors file, and compare some texts."""

import argparse
import json
from pathlib import Path

import numpy as np
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer

import webnn_native as webnn


def build_encoder(context: webnn.MLContext, weights_file: Path, config: dict) -> webnn.MLGraph:
    """From the tokens of a text of any length to its embedding, of norm 1."""
    b = webnn.MLGraphBuilder(context)
    weights = webnn.load_weights(weights_file)  # Handles: the file is mapped, not read.
    width, heads = config["hidden_size"], config["num_attention_heads"]

    def weight(name):
        return b.constant(weights[name])

    def dense(x, name):
        return b.gemm(x, weight(f"{name}.weight"), c=weight(f"{name}.bias"), b_transpose=True, label=name)

    def norm(x, name):
        scale, bias = weight(f"{name}.LayerNorm.weight"), weight(f"{name}.LayerNorm.bias")
        return b.layer_normalization(x, scale=scale, bias=bias, axes=[1], epsilon=config["layer_norm_eps"])

    def by_head(x, permutation):
        return b.transpose(b.reshape(x, [length, heads, width // heads]), permutation=permutation)

    ids = b.input("ids", ["length"], "int32")
    (length,) = ids.shape
    x = b.gather(weight("embeddings.word_embeddings.weight"), ids)
    x += b.slice(weight("embeddings.position_embeddings.weight"), [0, 0], [length, width])
    x += b.slice(weight("embeddings.token_type_embeddings.weight"), [0, 0], [1, width])
    x = norm(x, "embeddings")
    for index in range(config["num_hidden_layers"]):
        layer = f"encoder.layer.{index}"
        query, key, value = (dense(x, f"{layer}.attention.self.{role}") for role in ("query", "key", "value"))
        scores = by_head(query, [1, 0, 2]) @ by_head(key, [1, 2, 0]) / (width // heads) ** 0.5
        mixed = b.softmax(scores, 2) @ by_head(value, [1, 0, 2])
        mixed = b.reshape(b.transpose(mixed, permutation=[1, 0, 2]), [length, width])
        x = norm(x + dense(mixed, f"{layer}.attention.output.dense"), f"{layer}.attention.output")
        hidden = b.gelu(dense(x, f"{layer}.intermediate.dense"))
        x = norm(x + dense(hidden, f"{layer}.output.dense"), f"{layer}.output")
    mean = b.reduce_mean(x, axes=[0])
    return b.build({"embedding": mean / b.reduce_l2(mean)})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("query")
    parser.add_argument("texts", nargs="+", help="what to compare the query with")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2", help="a folder or a hub name")
    parser.add_argument("--backend", default="auto")
    args = parser.parse_args()

    files = ["config.json", "model.safetensors", "tokenizer.json"]
    folder = Path(args.model if Path(args.model).is_dir() else snapshot_download(args.model, allow_patterns=files))
    config = json.loads((folder / "config.json").read_bytes())
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    if hasattr(tokenizer, "compile"):  # From tokenizers 1.0 on.
        tokenizer = tokenizer.compile()
    context = webnn.create_context(backend=args.backend)
    graph = build_encoder(context, folder / "model.safetensors", config)

    def embed(text):
        encoded = tokenizer.encode(text)
        ids = np.compress(encoded.attention_mask, encoded.ids)[: config["max_position_embeddings"]]
        return context.compute(graph, {"ids": ids})["embedding"]

    query = embed(args.query)
    for similarity, text in sorted(((query @ embed(text), text) for text in args.texts), reverse=True):
        print(f"{similarity:6.3f}  {text}")


if __name__ == "__main__":
    main()
