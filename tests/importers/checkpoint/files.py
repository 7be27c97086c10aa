"""A small Llama with random weights, as transformers saves it and as llama.cpp's converter writes it."""

import json

import gguf
import numpy as np

WIDTH, HEADS, KEY_HEADS, LAYERS, INNER, VOCABULARY = 64, 4, 2, 2, 96, 80
HEAD_WIDTH = WIDTH // HEADS
CONFIG = {
    "model_type": "llama", "architectures": ["LlamaForCausalLM"], "vocab_size": VOCABULARY, "hidden_size": WIDTH,
    "intermediate_size": INNER, "num_hidden_layers": LAYERS, "num_attention_heads": HEADS,
    "num_key_value_heads": KEY_HEADS, "max_position_embeddings": 256, "rms_norm_eps": 1e-5, "rope_theta": 1000.0,
    "tie_word_embeddings": True,
}  # fmt: skip
IDS = np.random.default_rng(0).integers(0, VOCABULARY, 30).tolist()


def weights():
    keys = KEY_HEADS * HEAD_WIDTH
    layer = {
        "input_layernorm": (WIDTH,), "post_attention_layernorm": (WIDTH,), "self_attn.q_proj": (WIDTH, WIDTH),
        "self_attn.k_proj": (keys, WIDTH), "self_attn.v_proj": (keys, WIDTH), "self_attn.o_proj": (WIDTH, WIDTH),
        "mlp.gate_proj": (INNER, WIDTH), "mlp.up_proj": (INNER, WIDTH), "mlp.down_proj": (WIDTH, INNER),
    }  # fmt: skip
    shapes = {"embed_tokens": (VOCABULARY, WIDTH), "norm": (WIDTH,)}
    shapes |= {f"layers.{index}.{name}": shape for index in range(LAYERS) for name, shape in layer.items()}
    random = np.random.default_rng(0)
    return {
        f"model.{name}.weight": random.normal(len(shape) == 1, 0.15, shape).astype(np.float32)
        for name, shape in shapes.items()
    }


def write_safetensors(path, tensors):
    header, end = {}, 0
    for name, array in tensors.items():
        header[name] = {"dtype": "F32", "shape": array.shape, "data_offsets": [end, end := end + array.nbytes]}
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + b"".join(a.tobytes() for a in tensors.values()))


def write_folder(folder, tensors=None, shards=1, **settings):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CONFIG | settings))
    tensors = weights() if tensors is None else tensors
    places = {
        name: f"part-{n % shards}.safetensors" if shards > 1 else "model.safetensors" for n, name in enumerate(tensors)
    }
    for file in set(places.values()):
        write_safetensors(folder / file, {name: tensors[name] for name in tensors if places[name] == file})
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return folder


def rounded(tensors, kind):
    kind = gguf.GGMLQuantizationType[kind]
    return {name: gguf.dequantize(gguf.quantize(a, kind), kind) if a.ndim == 2 else a for name, a in tensors.items()}


def write_gguf(path, kind="F32", architecture="llama", more=lambda writer: None, **splitting):
    writer = gguf.GGUFWriter(path, architecture, **splitting)
    writer.add_context_length(256)
    writer.add_embedding_length(WIDTH)
    writer.add_block_count(LAYERS)
    writer.add_feed_forward_length(INNER)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(KEY_HEADS)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_rope_freq_base(1000.0)
    more(writer)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, LAYERS)
    for name, array in weights().items():
        if "q_proj" in name or "k_proj" in name:
            array = array.reshape(-1, 2, HEAD_WIDTH // 2, WIDTH).swapaxes(1, 2).reshape(array.shape)
        stored_as = gguf.GGMLQuantizationType[kind if array.ndim == 2 else "F32"]
        writer.add_tensor(names.get_name(name, [".weight"]), gguf.quantize(array, stored_as), raw_dtype=stored_as)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def inputs_for(model, ids):
    ids = np.atleast_2d(ids)
    pasts = {
        name: np.zeros((len(ids), found.shape[1], 0, found.shape[3]), np.float32)
        for name, found in model.inputs.items()
        if name.startswith("past")
    }
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "position_ids": np.indices(ids.shape)[1], **pasts}


def last_logits(model, ids=IDS):
    return model.run(inputs_for(model, ids))["logits"][0, -1]
