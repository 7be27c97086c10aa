"""A tiny Llama with a tokenizer of bytes, and a plain loop to compare with."""

import codecs
import json

import numpy as np
from safetensors.numpy import load_file, save_file

import webnn_native as webnn
from webnn_native.generate.tokenizer import _BYTE_OF, find_tokenizer

START, END, TURN = SPECIALS = ["<s>", "</s>", "<|turn|>"]
MERGES = ["t h", "th e", "Ġ the", '" :', "Ã ©"]
TOKENS = [*sorted(_BYTE_OF, key=_BYTE_OF.get), *(merge.replace(" ", "") for merge in MERGES), *SPECIALS]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|turn|>{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant:{% endif %}"
)
GGUF_KEYS = {
    "general.architecture": "llama",
    "tokenizer.ggml.model": "gpt2",
    "tokenizer.ggml.pre": "llama-bpe",
    "tokenizer.ggml.tokens": TOKENS,
    "tokenizer.ggml.token_type": [3 if token in SPECIALS else 1 for token in TOKENS],
    "tokenizer.ggml.merges": MERGES,
    "tokenizer.ggml.bos_token_id": TOKENS.index(START),
    "tokenizer.ggml.eos_token_id": TOKENS.index(END),
    "tokenizer.chat_template": TEMPLATE,
}
LENGTH = 200


def write_json(path, content):
    path.write_text(json.dumps(content))


def save_tokenizer(folder):
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False) | {"special": True}
    as_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
    single = [{"SpecialToken": {"id": START, "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    start = {START: {"id": START, "ids": [TOKENS.index(START)], "tokens": [START]}}
    content = {
        "version": "1.0",
        "added_tokens": [{"id": TOKENS.index(token), "content": token, **flags} for token in SPECIALS],
        "pre_tokenizer": as_bytes,
        "post_processor": {
            "type": "TemplateProcessing",
            "single": single,
            "pair": [*single, {"Sequence": {"id": "B", "type_id": 1}}],
            "special_tokens": start,
        },
        "decoder": as_bytes,
        "model": {"type": "BPE", "vocab": {text: token for token, text in enumerate(TOKENS)}, "merges": MERGES},
    }
    write_json(folder / "tokenizer.json", content)
    write_json(folder / "tokenizer_config.json", {"bos_token": START, "eos_token": END, "chat_template": TEMPLATE})


def save_checkpoint(folder, attention=0.3, length=LENGTH):
    """With weak `attention`, a token mostly decides the next, and a greedy text goes round in a circle for ever."""
    random, width, vocabulary = np.random.default_rng(0), 32, len(TOKENS) + 4
    shapes = {"model.embed_tokens": (vocabulary, width), "lm_head": (vocabulary, width)}
    layer = ["mlp.gate_proj", "mlp.up_proj", "mlp.down_proj", *(f"self_attn.{name}_proj" for name in "qkvo")]
    shapes |= {f"model.layers.0.{name}": (width, width) for name in layer}
    weights = {name: random.standard_normal(shape, np.float32) * 0.3 for name, shape in shapes.items()}
    weights["model.layers.0.self_attn.o_proj"] *= attention
    weights["lm_head"][TOKENS.index(END)] *= attention > 0.01
    for name in ("norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"):
        weights[f"model.{name}"] = np.ones(width, np.float32)
    folder.mkdir(exist_ok=True)
    save_file({f"{name}.weight": weight for name, weight in weights.items()}, folder / "model.safetensors")
    sizes = {"hidden_size": width, "intermediate_size": width, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = {"model_type": "llama", "vocab_size": vocabulary, "max_position_embeddings": length, **sizes}
    write_json(folder / "config.json", config)
    save_tokenizer(folder)
    return folder


def save_gguf(path, keys, checkpoint=None):
    """Without a `checkpoint` it has no tensors."""
    import gguf

    writer = gguf.GGUFWriter(path, keys["general.architecture"])
    for key, value in keys.items():
        if key != "general.architecture":
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 1)
    for name, weight in load_file(checkpoint / "model.safetensors").items() if checkpoint else ():
        if "q_proj" in name or "k_proj" in name:  # GGUF rotates neighbouring channels.
            weight = weight.reshape(2, 2, 8, 32).swapaxes(1, 2).reshape(32, 32)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), weight)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def load(folder, backend="auto"):
    return webnn.load(folder, webnn.create_context(backend=backend, device="cpu", threads=1))


def logits_after(model, ids):
    """From one run over the whole text, with no cache."""
    ids, empty = np.array([ids]), np.zeros((1, 2, 0, 16), np.float32)
    inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "position_ids": np.arange(ids.size)[None]}
    return model.run(inputs | {name: empty for name in model.inputs if name not in inputs})["logits"][0, -1]


def greedy_ids(model, text, count, penalty=1.0):
    ids, new = find_tokenizer(model).encode(text), []
    for _ in range(count):
        logits, seen = logits_after(model, ids + new).copy(), ids + new
        logits[seen] = np.where(logits[seen] < 0, logits[seen] * penalty, logits[seen] / penalty)
        if (token := int(logits.argmax())) == TOKENS.index(END):
            break
        new.append(token)
    return new


def text_of(ids):
    """Without a last character that is cut short."""
    spelled = "".join(TOKENS[token] for token in ids if token < len(TOKENS) - len(SPECIALS))
    return codecs.getincrementaldecoder("utf-8")("replace").decode(bytes(map(_BYTE_OF.get, spelled)))
