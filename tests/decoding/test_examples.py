"""The example of transcription, on a tiny model. Its export needs PyTorch and the hub, and does not run here."""

import json
import re
import runpy
import sys
import wave
from pathlib import Path

import numpy as np
import pytest

from ..importers.onnx.models import baseline, floats, save
from . import models

EXAMPLES = Path(__file__).parent.parent.parent / "examples"


@pytest.fixture
def example(tokenizer, monkeypatch):
    pytest.importorskip("huggingface_hub")

    def load(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        return runpy.run_path(str(EXAMPLES / name))

    return load


def tokens_in(line):
    return [int(number) for number in re.findall(r"w(\d+)", line)]


def write_wav(path, sound, rate, width, channels):
    whole = np.round(np.repeat(sound, channels) * 2 ** (8 * width - 1)).astype("<i8") + (128 if width == 1 else 0)
    with wave.open(str(path), "wb") as file:
        file.setparams((channels, width, rate, 0, "NONE", ""))
        file.writeframes(whole.view(np.uint8).reshape(-1, 8)[:, :width].tobytes())
    return path


def tone(rate):
    return np.sin(2 * np.pi * 440 * np.arange(rate) / rate) / 2


@pytest.mark.parametrize(("rate", "width", "channels"), [(16000, 2, 1), (8000, 1, 1), (44100, 3, 2), (48000, 4, 2)])
def test_sound_is_the_same_however_it_was_stored(example, tmp_path, rate, width, channels):
    path = write_wav(tmp_path / "tone.wav", tone(rate), rate, width, channels)
    np.testing.assert_allclose(example("transcribe.py")["read_sound"](path), tone(16000), atol=0.01)


def test_transcribe(example, tmp_path, tokenizer, capsys):
    content, names = json.loads(tokenizer.read_text()), "endoftext startoftranscript en transcribe notimestamps"
    words = [*(f"w{token}" for token in range(45)), *(f"<|{name}|>" for name in names.split())]
    content["model"]["vocab"] = {word: token for token, word in enumerate(words)}
    tokenizer.write_text(json.dumps(content))
    decoder = models.merged(tmp_path).rename(tmp_path / "decoder_model_merged.onnx")
    text = "g (float[1, 80, 3000] input_features) => (float[1, 80, 64] y) { y = MatMul(input_features, w) }"
    encoder = save(tmp_path, text, w=floats(3000, 64) / 50).rename(tmp_path / "encoder_model.onnx")
    sound = write_wav(tmp_path / "tone.wav", tone(16000), 16000, 2, 1)

    script = example("transcribe.py", sound, "--folder", tmp_path)
    script["main"]()
    features = script["log_mel"](script["read_sound"](sound), 80).astype(np.float32)
    assert features[0, :, 50].argmax() == 11  # The band around 440 Hz.
    inputs = {"encoder_hidden_states": baseline(encoder, {"input_features": features})["y"]}
    tokens = tokens_in(capsys.readouterr().out)[:8]
    assert tokens
    assert (
        tokens == models.baseline_logits(decoder, [46, 47, 48, 49, *tokens], inputs)[3:-1, :46].argmax(axis=1).tolist()
    )
