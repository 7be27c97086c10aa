import json
from pathlib import Path

import numpy as np
import onnx
import pytest

import webnn_native as webnn

from ..generate.models import save_checkpoint
from ..helpers import noise
from ..optimizer.models import sound_encoder


@pytest.fixture
def optimize(command):
    onnx.save(sound_encoder(), "sound.onnx")
    Path("examples").mkdir()
    np.savez("examples/0.npz", x=noise(1, 8, 33))
    np.save("examples/1.npy", -noise(1, 8, 33))
    Path("examples/._0.npz").write_bytes(b"\0\5\26\7")
    return lambda line: command(f"optimize sound.onnx {line} --precision int8 --backend reference")


def test_it_writes_the_model_and_the_report(optimize):
    status, printed = optimize("fast.onnx --examples examples --max-error 0.04 --json report.json")
    report = json.loads(Path("report.json").read_text())
    assert status == 0 and "on 1 unseen of 2 examples" in printed and 0 < report["error"] <= 0.04
    fast = webnn.load("fast.onnx", webnn.create_context(backend="reference"))
    fast.run({"x": noise(1, 8, 33)})
    assert "int8" in {record.data_type for record in fast.placement}


def test_text_files_are_a_language_models_examples(command):
    (folder := Path("llama")).mkdir()
    save_checkpoint(folder)
    Path("texts").mkdir()
    Path("texts/story.txt").write_text("the cat sat on the mat, and then on the hat " * 3, "utf-8-sig")
    status, printed = command("optimize llama fast.onnx --examples texts --precision int8 --backend reference")
    assert status == 0 and "KL divergence" in printed and webnn.load("fast.onnx").optimization.error > 0


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("fast.onnx --examples nowhere", "--examples nowhere"),
        ("fast.onnx --examples .", "in.npz does not fit the model"),
        ("fast.onnx --examples examples --max-error 0", "max_error must be a positive"),
        ("fast.tflite --examples examples", "ends in .onnx"),
        ("sound.onnx --examples examples", "is read as an input"),
        ("fast.onnx --examples examples --json examples/0.npz", "is read as an input"),
    ],
)
def test_bad_usage_writes_nothing(optimize, line, message):
    status, printed = optimize(line)
    assert status == 2 and message in printed and not Path("fast.onnx").exists()
