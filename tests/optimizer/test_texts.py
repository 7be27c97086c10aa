"""Plain texts as the examples, for a checkpoint and for an encoder."""

import pickle

import numpy as np
import pytest

import webnn_native as webnn

from ..generate.models import logits_after, save_checkpoint, save_tokenizer
from ..helpers import needs
from ..test_padding import encoder
from .test_optimize import speeds  # noqa: F401

TEXTS = [" ".join(np.random.default_rng(seed).choice(["the", "cat", "sat", "on", "a", "mat"], 30)) for seed in range(6)]


@pytest.fixture
def model(tmp_path):
    save_checkpoint(tmp_path)
    return webnn.load(tmp_path, needs("tflite"))


def test_a_checkpoint_is_optimised_on_texts_and_still_generates(model, tmp_path):
    fast = webnn.optimize(model, TEXTS, backends=["tflite"], precisions=["int4"], metric="kl", max_error=0.01)
    assert 0 < fast.optimization.error <= 0.01 and "int4" in fast.optimization._precisions.values()
    assert (fast.inputs, fast.outputs) == (model.inputs, model.outputs)
    fast.save(saved := tmp_path / "fast.onnx")
    ids = [9, 40, 41, 9, 77]
    exact, got = logits_after(model, ids), logits_after(fast, ids)
    assert 0 < np.linalg.norm(got - exact) < 0.3 * np.linalg.norm(exact)
    for again in (webnn.load(saved, needs("tflite")), pickle.loads(pickle.dumps(fast))):
        np.testing.assert_allclose(logits_after(again, ids), got, atol=1e-4)
        assert str(again.optimization) == str(fast.optimization)
    chat = webnn.LanguageModel(fast)  # It finds the checkpoint's tokenizer.
    chat.generate("the cat", max_new_tokens=2)
    assert "int4" in {record.data_type for record in chat.placement}


def test_an_encoder_takes_texts_with_a_named_tokenizer(tmp_path):
    (elsewhere := tmp_path / "a" / "b").mkdir(parents=True)
    save_tokenizer(elsewhere)
    model = webnn.load(encoder(tmp_path, vocabulary=1000), needs("tflite"), outputs=["hidden"])
    with pytest.raises(TypeError, match="tokenizer="):
        webnn.optimize(model, TEXTS)
    fast = webnn.optimize(model, TEXTS, tokenizer=elsewhere, backends=["tflite"], precisions=["int8"])
    assert 0 < fast.optimization.error <= 0.05


@pytest.mark.parametrize(
    ("examples", "message"),
    [("the cat", r"give \[example\]"), (["", " "], "texts are empty"), (["the", {}], "example 1 is of another kind")],
)
def test_texts_that_are_no_examples_are_refused(model, examples, message):
    with pytest.raises(TypeError, match=message):
        webnn.optimize(model, examples)
