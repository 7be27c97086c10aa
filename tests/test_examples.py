"""Each example, run as a script on a tiny model that is made on the spot."""

import json
import math
import os
import runpy
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest

import webnn_native as webnn

from .backends.test_plugin import install
from .importers.onnx.models import assert_same, baseline, floats, save

EXAMPLES = Path(__file__).parent.parent / "examples"
WORDS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"]


@pytest.fixture
def run(monkeypatch, capsys):
    def run_script(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        status = runpy.run_path(str(EXAMPLES / name))["main"]()
        assert not status, capsys.readouterr().err
        return capsys.readouterr().out

    return run_script


@pytest.fixture
def tokenizer(tmp_path):
    pytest.importorskip("tokenizers")
    pytest.importorskip("huggingface_hub")
    model = {"type": "WordLevel", "vocab": {word: index for index, word in enumerate(WORDS)}, "unk_token": "zero"}
    content = {"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "Whitespace"}, "model": model}
    (tmp_path / "tokenizer.json").write_text(json.dumps(content))
    return tmp_path / "tokenizer.json"


def save_checkpoint(folder, config, shapes):
    weights = {
        name: floats(*shape, seed=index) / (2 * math.prod(shape[1:]) ** 0.5)
        for index, (name, shape) in enumerate(shapes.items())
    }
    weights |= {
        name: np.abs(array) + 0.5 for name, array in weights.items() if "normalization" in name and "mean" not in name
    }
    pytest.importorskip("safetensors.numpy").save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return weights


def test_build_network(run, tokenizer, tmp_path):
    layer = "encoder.layer.0."
    dense = [f"attention.self.{role}" for role in ("query", "key", "value")]
    dense += ["attention.output.dense", "intermediate.dense", "output.dense"]
    norms = ["embeddings", layer + "attention.output", layer + "output"]
    shapes = {f"embeddings.{kind}_embeddings.weight": (11, 8) for kind in ("word", "position", "token_type")}
    shapes |= {f"{layer}{name}.{part}": shape for name in dense for part, shape in (("weight", (8, 8)), ("bias", (8,)))}
    shapes |= {f"{name}.LayerNorm.{part}": (8,) for name in norms for part in ("weight", "bias")}
    sizes = {"hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1, "max_position_embeddings": 11}
    w = save_checkpoint(tmp_path, sizes | {"layer_norm_eps": 1e-12}, shapes)

    def norm(x, name):
        standard = (x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True)
        return standard * w[f"{name}.LayerNorm.weight"] + w[f"{name}.LayerNorm.bias"]

    def project(x, index):
        return x @ w[f"{layer}{dense[index]}.weight"].T + w[f"{layer}{dense[index]}.bias"]

    def embed(text):
        ids = [WORDS.index(word) for word in text.split()]
        words, positions, kinds = (w[name] for name in list(shapes)[:3])
        x = norm(words[ids] + positions[: len(ids)] + kinds[0], norms[0])
        q, k, v = (project(x, index).reshape(-1, 2, 4) for index in range(3))
        scores = np.exp(np.einsum("qhd,khd->hqk", q, k) / 2)
        mixed = np.einsum("hqk,khd->qhd", scores / scores.sum(2, keepdims=True), v).reshape(-1, 8)
        x = norm(x + project(mixed, 3), norms[1])
        hidden = project(x, 4)
        x = norm(x + project(hidden * (1 + np.vectorize(math.erf)(hidden / 2**0.5)) / 2, 5), norms[2]).mean(0)
        return x / np.linalg.norm(x)

    texts = ["one two", "nine", "five four three two"]
    printed = run("build_network.py", texts[0], *texts, "--model", tmp_path)
    found = {text: float(score) for score, text in (line.split(maxsplit=1) for line in printed.splitlines())}
    assert found == pytest.approx({text: embed(texts[0]) @ embed(text) for text in texts}, abs=1e-3)


def test_classify_photo(run, tmp_path):
    pytest.importorskip("huggingface_hub")
    image = pytest.importorskip("PIL.Image")
    kernels = {"resnet.embedder.embedder": (4, 3, 7, 7)}
    for stage in range(2):
        block = f"resnet.encoder.stages.{stage}.layers.0"
        kernels |= {f"{block}.{name}": (4, 4, 1, 1) for name in ("layer.0", "layer.2", "shortcut")}
        kernels[f"{block}.layer.1"] = (4, 4, 3, 3)
    shapes = {f"{name}.convolution.weight": shape for name, shape in kernels.items()}
    parts = ("running_mean", "running_var", "weight", "bias")
    shapes |= {f"{name}.normalization.{part}": (4,) for name in kernels for part in parts}
    config = {"depths": [1, 1], "id2label": dict(enumerate(WORDS[:5]))}
    save_checkpoint(tmp_path, config, shapes | {"classifier.1.weight": (5, 4), "classifier.1.bias": (5,)})

    def classify(photo, **options):
        photo.save(tmp_path / "photo.png", **options)
        printed = run("classify_photo.py", tmp_path / "photo.png", "--model", tmp_path)
        return {label: float(chance[:-1]) for chance, label in map(str.split, printed.splitlines())}

    grey = (np.add.outer(np.arange(520), np.arange(700) // 3) % 256).astype(np.uint8)
    expected = classify(image.fromarray(grey).convert("RGB"))
    assert sum(expected.values()) == pytest.approx(100, abs=0.3)
    assert classify(image.fromarray(255 - grey // 4)) != expected
    (turned := image.Exif())[0x0112] = 6
    assert classify(image.fromarray(np.rot90(grey)), exif=turned) == expected
    assert classify(image.fromarray(grey.astype(np.uint16) * 257)) == expected


@pytest.fixture
def dense(tmp_path):
    text = "g (float[batch, 16] x) => (float[batch, 8] y) { h = MatMul(x, w) y = Tanh(h) }"
    return save(tmp_path, text, w=floats(16, 8))


def test_export_formats(run, dense, tmp_path):
    interpreter = pytest.importorskip("ai_edge_litert.interpreter")
    coremltools = pytest.importorskip("coremltools")
    run("export_formats.py", dense, tmp_path / "out", "--dim", "batch=2")
    feeds, stem = {"x": floats(2, 16)}, tmp_path / "out" / "model-exported"
    assert_same(baseline(f"{stem}.onnx", feeds), baseline(dense, feeds))
    assert_same(interpreter.Interpreter(f"{stem}.tflite").get_signature_runner()(**feeds), baseline(dense, feeds))
    description = coremltools.utils.load_spec(f"{stem}.mlpackage").description
    assert (description.input[0].name, description.output[0].name) == ("x", "y")


def test_dask_cluster(dense, tmp_path):
    pytest.importorskip("distributed")
    np.savez(tmp_path / "in.npz", x=floats(23, 16))
    options = ["--rows", "5", "--workers", "1", "--backend", "reference"]
    command = [sys.executable, EXAMPLES / "dask_cluster.py", dense, tmp_path / "in.npz", tmp_path / "out.npz", *options]
    scratch = {"DASK_TEMPORARY_DIRECTORY": str(tmp_path)}
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | scratch)
    assert done.returncode == 0, done.stderr
    np.testing.assert_allclose(np.load(tmp_path / "out.npz")["y"], np.tanh(floats(23, 16) @ floats(16, 8)), atol=1e-5)


@pytest.fixture
def tract(tmp_path, monkeypatch):
    """The plug-in, registered as its own pyproject.toml says."""
    pytest.importorskip("tract")
    project = tomllib.loads((EXAMPLES / "tract_plugin" / "pyproject.toml").read_text())["project"]
    install(tmp_path, **project["entry-points"]["webnn_native.backends"])
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLES / "tract_plugin")
    return webnn.create_context(backend="tract", device="cpu", threads=1, fallback=False)


def test_the_tract_plugin_runs_a_model(tract, dense):
    model, feeds = webnn.load_onnx(dense, tract), {"x": floats(3, 16)}
    assert_same(model.run(feeds), {"y": np.tanh(feeds["x"] @ floats(16, 8))})
    assert {(record.backend, record.device) for record in model.placement} == {("tract", "cpu")}


def test_the_tract_plugin_agrees_with_the_reference(tract):
    def compute(context):
        b = webnn.MLGraphBuilder(context)
        x = b.gelu(b.conv2d(b.input("x", [1, 3, 9, 9]), b.constant(floats(8, 3, 3, 3)), padding=[1] * 4))
        rows = b.reshape(b.max_pool2d(x, window_dimensions=[2, 2], strides=[2, 2]), [8, 16])
        y = b.softmax(b.gather(b.layer_normalization(rows), b.input("i", [3], "int32")), 1)
        return context.compute(b.build({"y": y}), {"x": floats(1, 3, 9, 9), "i": [-1, 99, 2]})

    assert_same(compute(tract), compute(webnn.create_context(backend="reference")))
