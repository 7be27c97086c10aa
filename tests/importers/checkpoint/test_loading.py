import json
import pickle
import tempfile

import numpy as np
import pytest

import webnn_native as webnn
from webnn_native.backends.onnxruntime import lent_weights
from webnn_native.passes.optimize.precision import quantized_files

from ...decoding.models import assert_close, copies_its_cache
from ...helpers import needs
from . import files
from .files import IDS, inputs_for, last_logits, weights, write_folder, write_gguf


def plain_llama(tensors, ids, divisors=1):
    """The last logits, written out in float64."""

    def weight(name):
        return tensors[f"model.{name}.weight"].astype(np.float64)

    def normed(x, name):
        return x / np.sqrt((x * x).mean(1, keepdims=True) + 1e-5) * weight(name)

    def heads(x, name, turns=True):
        x = (x @ weight(name).T).reshape(len(ids), -1, files.HEAD_WIDTH).swapaxes(0, 1)
        turned = (x[..., :8] + 1j * x[..., 8:]) * np.exp(
            1j * np.outer(range(len(ids)), 1000 ** -(np.arange(8) / 8) / divisors)
        )
        return np.repeat(np.dstack([turned.real, turned.imag]) if turns else x, files.HEADS // len(x), 0)

    x = weight("embed_tokens")[ids]
    for layer in (f"layers.{index}" for index in range(files.LAYERS)):
        y = normed(x, f"{layer}.input_layernorm")
        q, k, v = (heads(y, f"{layer}.self_attn.{part}_proj", part != "v") for part in "qkv")
        shares = np.tril(np.exp(q @ k.swapaxes(1, 2) / 4))
        x = x + np.hstack(list(shares / shares.sum(2, keepdims=True) @ v)) @ weight(f"{layer}.self_attn.o_proj").T
        y = normed(x, f"{layer}.post_attention_layernorm")
        gate, up = (y @ weight(f"{layer}.mlp.{part}_proj").T for part in ("gate", "up"))
        x = x + (gate / (1 + np.exp(-gate)) * up) @ weight(f"{layer}.mlp.down_proj").T
    return normed(x, "norm")[-1] @ weight("embed_tokens").T


EXPECTED = plain_llama(weights(), IDS)


@pytest.fixture
def folder(tmp_path):
    return write_folder(tmp_path / "llama")


@pytest.mark.parametrize("kind", ["folder", "Q4_0", "Q8_0"])
def test_runs_and_decodes_on_each_backend(backend, tmp_path, kind):
    path = write_folder(tmp_path) if kind == "folder" else write_gguf(tmp_path / "m.gguf", kind)
    expected = EXPECTED if kind == "folder" else plain_llama(files.rounded(weights(), kind), IDS)
    model = webnn.load(path, webnn.create_context(backend=backend, device="cpu", fallback=False))
    assert_close(last_logits(model), expected)
    decoder = webnn.Decoder(model, max_length=40)
    decoder.feed(IDS[:-1])
    assert_close(decoder.feed(IDS[-1:]), expected)
    assert not copies_its_cache(decoder)


@pytest.mark.parametrize("kind", ["F32", "F16", "BF16", "Q4_1", "Q5_0", "Q5_1"])
def test_other_gguf_types(tmp_path, kind):
    model = webnn.load(write_gguf(tmp_path / "no suffix", kind))
    assert_close(last_logits(model), plain_llama(files.rounded(weights(), kind), IDS))


def test_a_padded_batch_with_a_past(folder):
    model = webnn.load(folder)
    inputs = inputs_for(model, [IDS[:-1], [0] * 20 + IDS[:9]])
    inputs["attention_mask"][1, :20] = 0
    inputs["position_ids"] = np.maximum(inputs["attention_mask"].cumsum(1) - 1, 0)
    pasts = {name.replace("present", "past_key_values"): a for name, a in model.run(inputs).items() if name != "logits"}
    mask = np.pad(inputs["attention_mask"], [(0, 0), (0, 1)], constant_values=1)
    step = {"input_ids": [[IDS[-1]], [IDS[9]]], "attention_mask": mask, "position_ids": [[29], [9]], **pasts}
    assert_close(model.run(step)["logits"][:, 0], np.stack([EXPECTED, plain_llama(weights(), IDS[:10])]))


def test_shards_and_split_files(tmp_path):
    assert_close(last_logits(webnn.load(write_folder(tmp_path, shards=3))), EXPECTED)
    write_gguf(tmp_path / "m.gguf", split_max_tensors=8)
    assert_close(last_logits(webnn.load(tmp_path / "m-00002-of-00003.gguf")), EXPECTED)
    with pytest.raises(webnn.OperationError, match="one of 3 files"):
        webnn.load((tmp_path / "m-00001-of-00003.gguf").rename(tmp_path / "renamed.gguf"))


def test_a_gguf_file_s_divisors_of_frequencies(tmp_path):
    divisors = np.linspace(1, 8, 8, dtype=np.float32)
    path = write_gguf(tmp_path / "m.gguf", more=lambda writer: writer.add_tensor("rope_freqs.weight", divisors))
    assert_close(last_logits(webnn.load(path)), plain_llama(weights(), IDS, divisors))


@pytest.mark.parametrize("kind", ["folder", "Q4_0"])
def test_saved_exported_and_pickled(tmp_path, kind):
    model = webnn.load(write_folder(tmp_path) if kind == "folder" else write_gguf(tmp_path / "m.gguf", kind))
    expected = last_logits(model)
    model.save(tmp_path / "saved.onnx")
    model.build({"batch_size": 1}).export(tmp_path / "exported.onnx")
    for other in (*map(webnn.load, tmp_path.glob("*.onnx")), pickle.loads(pickle.dumps(model))):
        assert_close(last_logits(other), expected)
        assert_close((decoder := webnn.Decoder(other, max_length=40)).feed(IDS), expected)
        assert not copies_its_cache(decoder)


def test_what_a_path_stands_for(folder, tmp_path):
    (tmp_path / "export/onnx").mkdir(parents=True)
    for path in (folder / "other.onnx", tmp_path / "export/onnx/model.onnx"):
        webnn.load(folder, outputs=["last_hidden_state"]).save(path)
    for path in (folder, folder / "config.json", folder / "model.safetensors"):
        assert "logits" in webnn.load(path).outputs
    assert list(webnn.load(tmp_path / "export").outputs) == ["last_hidden_state"]
    with pytest.raises(webnn.OperationError, match=r"no config\.json"):
        webnn.load(tmp_path)


def test_a_config_as_windows_saves_it(folder):
    (folder / "config.json").write_text(json.dumps(files.CONFIG, indent=1), "utf-8-sig", newline="\r\n")
    assert_close(last_logits(webnn.load(folder)), EXPECTED)


@pytest.mark.parametrize(
    "settings",
    [
        {"model_type": "mamba"},
        {"architectures": ["LlamaForSequenceClassification"]},
        {"hidden_act": "xielu"},
        {"quantization_config": {"quant_method": "gptq"}},
        {"rope_scaling": {"type": "mrope"}},
        {"sliding_window": 4},
        {"attn_logit_softcapping": 30.0},
        {"text_config": {"final_logit_softcapping": 30.0}, "model_type": "gemma3"},
        {"rope_scaling": {"rope_type": "yarn", "truncate": False}, "model_type": "gemma3_text"},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_a_setting_that_is_not_implemented_is_named(tmp_path, settings):
    with pytest.raises(webnn.NotSupportedError, match=next(iter(settings))):
        webnn.load(write_folder(tmp_path, **settings))


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"architecture": "falcon"}, "falcon"),
        ({"more": lambda writer: writer.add_expert_count(8)}, "llama.expert_count"),
        ({"more": lambda writer: writer.add_causal_attention(False)}, "llama.attention.causal"),
        ({"more": lambda writer: writer.add_tensor("blk.0.ffn_gate_inp.weight", np.ones(4, "f"))}, "ffn_gate_inp"),
    ],
)
def test_a_key_or_a_tensor_that_is_not_implemented_is_named(tmp_path, options, name):
    with pytest.raises(webnn.NotSupportedError, match=name):
        webnn.load(write_gguf(tmp_path / "m.gguf", **options))


@pytest.mark.parametrize("name", ["../llama/model.safetensors", "{folder}/model.safetensors", "..\\x", "C:x"])
def test_an_index_names_no_file_outside_its_folder(folder, tmp_path, name):
    other = write_folder(tmp_path / "other", shards=2)
    places = dict.fromkeys(weights(), name.format(folder=folder))
    (other / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    with pytest.raises(webnn.OperationError, match="not a file in its folder"):
        webnn.load(other)


def test_an_id_that_the_model_lacks(tmp_path):
    for path in (write_folder(tmp_path), write_gguf(tmp_path / "m.gguf", "Q4_0")):
        with pytest.raises(IndexError):
            last_logits(webnn.load(path), [files.VOCABULARY])


@pytest.mark.parametrize("has_room", [True, False])
def test_converted_weights_go_through_a_file_if_there_is_room(folder, monkeypatch, has_room):
    monkeypatch.setattr(lent_weights, "_MOST_COMPUTED_BYTES_IN_MEMORY", 20_000)
    monkeypatch.setattr(tempfile, "tempdir", str(folder if has_room else folder / "missing"))
    assert_close(last_logits(webnn.load(folder, needs("onnxruntime"))), EXPECTED)


def test_blocks_that_are_unpacked_at_each_run_are_not_taken_for_one_another(tmp_path, monkeypatch):
    """Each is computed when it is read, and so may lie where the one before did."""
    monkeypatch.setattr(quantized_files, "MAX_UNPACKED_BYTES", 0)
    model = webnn.load(write_gguf(tmp_path / "m.gguf", "Q4_0"), needs("tflite"))
    assert_close(last_logits(model), plain_llama(files.rounded(weights(), "Q4_0"), IDS))
