"""`Decoder`, against ONNX Runtime on the same files."""

import functools
import itertools

import numpy as np
import pytest

import webnn_native as webnn
from webnn_native.backends.litert import packed
from webnn_native.decoding.roles import SCORED

from ..helpers import needs
from ..importers.onnx.models import floats, save
from . import models
from .models import assert_close, assert_greedy, baseline_logits, copies_its_cache, engine_of, prompt

AUDIO = {"encoder_hidden_states": floats(1, 7, 64)}
FORMS = {
    "written out": (models.written_out, None),
    "sliding window": (functools.partial(models.written_out, window=True), None),
    "hidden by a mild number": (functools.partial(models.written_out, scores="Where(hides, mild, {})"), None),
    "standard attention": (models.with_standard_attention, None),
    "genai": (models.from_genai, None),
    "genai with a window": (functools.partial(models.from_genai, window=6), None),
    "with an encoder": (models.with_encoder, AUDIO),
    "merged": (models.merged, AUDIO),
}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return models.written_out(tmp_path_factory.mktemp("decoder"))


@pytest.fixture(scope="module")
def model(path):
    return webnn.load(path, needs("onnxruntime", threads=1))


@pytest.mark.parametrize(
    ("backend", "form"), [*itertools.product(["onnxruntime", "tflite", "openvino"], FORMS), ("reference", "genai")]
)
def test_greedy_tokens_and_logits(backend, tmp_path, form):
    make, inputs = FORMS[form]
    path, ids = make(tmp_path), prompt(11)
    decoder = webnn.Decoder(webnn.load(path, needs(backend, threads=1, fallback=False)), max_length=40)
    tokens = list(decoder.generate(ids, max_new_tokens=8, inputs=inputs))
    assert_greedy(path, ids, tokens, inputs)
    assert not copies_its_cache(decoder)
    assert {record.backend for record in decoder.placement} == {backend, None}

    decoder.reset(5)
    assert_close(decoder.feed([3, 4, 5]), baseline_logits(path, [*ids[:5], 3, 4, 5], inputs)[-1])
    decoder.reset()
    assert list(decoder.generate(ids, max_new_tokens=8)) == tokens


@pytest.mark.parametrize("backend", ["onnxruntime", "tflite"])
def test_a_long_text_needs_few_builds_and_little_capacity(path, backend):
    decoder, ids = webnn.Decoder(webnn.load(path, needs(backend, threads=1)), max_length=100_000), prompt(250)
    assert_greedy(path, ids, list(decoder.generate(ids, max_new_tokens=20)))
    assert engine_of(decoder)._cache.capacity <= 512
    assert len(engine_of(decoder).step.compiled._by_shape._entries) <= 4


def test_xnnpack_reads_the_cache_where_it_lies(path, monkeypatch):
    monkeypatch.setattr(packed, "LEAST_BYTES", 0)
    decoder = webnn.Decoder(webnn.load(path, needs("tflite")), max_length=300)
    decoder.feed([1])
    shared = engine_of(decoder).program(1).executable._shared
    assert all(shared[f"cache {index}"][1] is not None for index in range(len(models.SLOTS)))


def test_logits_are_computed_for_one_token(model):
    step = engine_of(webnn.Decoder(model, max_length=8)).step
    assert [node.outputs[0].shape for node in step.graph.nodes if node.op == "matmul"][-1] == (
        1,
        SCORED,
        models.VOCABULARY,
    )


def test_attention_that_is_not_recognised_runs_as_it_is_written(tmp_path):
    path = models.written_out(tmp_path, scores="Sum({0}, {0}, mask)")
    decoder, ids = webnn.Decoder(webnn.load(path, needs("onnxruntime")), max_length=20), prompt(6)
    assert_greedy(path, ids, list(decoder.generate(ids, max_new_tokens=5)))
    decoder.reset(3)
    assert_close(decoder.feed([9]), baseline_logits(path, [*ids[:3], 9])[-1])
    assert copies_its_cache(decoder)


def test_fastest_settles_on_one_backend(path):
    decoder, ids = webnn.Decoder(webnn.load(path, needs("fastest", threads=1)), max_length=300), prompt(5)
    assert_greedy(path, ids, list(decoder.generate(ids, max_new_tokens=5)))
    assert len({record.backend for record in decoder.placement} - {None}) == 1


@pytest.mark.parametrize("backend", ["onnxruntime", "tflite"])
@pytest.mark.parametrize("precision", ["float16", "bfloat16", "int8", "int4"])
def test_lower_precisions(path, backend, precision):
    ids = prompt(5)
    decoder = webnn.Decoder(webnn.load(path, needs(backend, precision=precision, threads=1)), max_length=8)
    decoder.feed(ids[:4])
    found, exact = decoder.feed(ids[4:]), baseline_logits(path, ids)[-1]
    assert np.linalg.norm(found - exact) < (0.6 if precision == "int4" else 0.1) * np.linalg.norm(exact)


@pytest.mark.parametrize("make", [models.written_out, models.from_genai])
def test_a_float16_model(tmp_path, make):
    path, ids = make(tmp_path), prompt(9)
    decoder = webnn.Decoder(webnn.load(models.in_float16(path), needs("onnxruntime")), max_length=100)
    assert_greedy(path, ids, list(decoder.generate(ids, max_new_tokens=12)))
    assert not copies_its_cache(decoder)


def test_an_optimised_model(path, model):
    cache = {f"past_key_values.{slot}": floats(1, 2, 5, 16) for slot in models.SLOTS}
    fast = webnn.optimize(model, [{"input_ids": [[3]], **cache}], max_error=1, backends=["tflite"], precisions=["int8"])
    decoder, ids = webnn.Decoder(fast, max_length=8), prompt(5)
    found, exact = decoder.feed(ids), baseline_logits(path, ids)[-1]
    assert np.linalg.norm(found - exact) < 0.1 * np.linalg.norm(exact)
    assert not copies_its_cache(decoder)
    assert ("tflite", "int8") in {(record.backend, record.data_type) for record in decoder.placement}


def test_plain_runs_of_group_query_attention_build_once(tmp_path):
    model = webnn.load(models.from_genai(tmp_path), needs("onnxruntime"))
    cache = {f"past_key_values.{slot}": np.zeros((1, 2, 0, 16), np.float32) for slot in models.SLOTS}
    for total in (1, 2, 3):
        results = model.run({"input_ids": [[7]], "attention_mask": [[1] * total], **cache})
        cache = {name: results[name.replace("past_key_values", "present")] for name in cache}
        assert not any("built for each shape" in record.reason for record in model.placement)
    assert_close(results["logits"][0, 0], baseline_logits(tmp_path / "model.onnx", [7] * 3)[-1])


def test_a_batch_of_prompts_after_a_past(tmp_path):
    """ONNX Runtime refuses this, so each sequence is compared by itself."""
    path, ids = models.from_genai(tmp_path), np.reshape(prompt(8), (2, 4))
    model = webnn.load(path, needs("onnxruntime"))
    cache = {f"past_key_values.{slot}": np.zeros((2, 2, 0, 16), np.float32) for slot in models.SLOTS}
    for end in (2, 4):
        results = model.run({"input_ids": ids[:, end - 2 : end], "attention_mask": np.ones((2, end), int), **cache})
        cache = {name: results[name.replace("past_key_values", "present")] for name in cache}
    for row, found in zip(ids, results["logits"]):
        assert_close(found, baseline_logits(path, row)[2:])


def test_a_cache_with_other_names(tmp_path):
    path = models.written_out(tmp_path, past="old", present="fresh")
    model, ids = webnn.load(path, needs("onnxruntime")), prompt(4)
    with pytest.raises(TypeError, match=r"could not place the inputs \['old.0.key'"):
        webnn.Decoder(model, max_length=9)
    with pytest.raises(TypeError, match=r"cache names the outputs \['nowhere'\]"):
        webnn.Decoder(model, max_length=9, cache={"old.0.key": "nowhere"})
    decoder = webnn.Decoder(model, max_length=9, cache={f"old.{slot}": f"fresh.{slot}" for slot in models.SLOTS})
    assert_greedy(path, ids, list(decoder.generate(ids, max_new_tokens=3)))


def test_a_model_that_is_no_decoder(tmp_path):
    model = webnn.load(save(tmp_path, "g (float[2] pixels) => (float[2] y) { y = Relu(pixels) }"))
    with pytest.raises(TypeError, match=r"not a decoder.*pixels"):
        webnn.Decoder(model, max_length=4)


@pytest.mark.parametrize("make", [models.with_encoder, models.merged])
def test_inputs_hold_until_they_are_replaced(tmp_path, make):
    path, audio = make(tmp_path), floats(1, 4, 64)
    decoder = webnn.Decoder(webnn.load(path, needs("onnxruntime")), max_length=9)
    with pytest.raises(TypeError, match="encoder_hidden_states"):
        decoder.feed([1])
    decoder.feed([1], AUDIO)
    decoder.reset()
    mine = audio.copy()
    decoder.feed([1], {"encoder_hidden_states": mine})
    mine[:] = 0
    for wrong in ({"encoder_hidden_states": floats(1, 4, 63)}, {"input_ids": [[1]]}):
        with pytest.raises(TypeError, match=next(iter(wrong))):
            decoder.feed([2], wrong)
    assert_close(decoder.feed([2]), baseline_logits(path, [1, 2], {"encoder_hidden_states": audio})[-1])


def test_the_encoder_s_cache_in_place_of_its_output(tmp_path):
    def by_head(x):
        return x.reshape(1, 7, 2, 16).swapaxes(1, 2)

    path, audio = models.merged(tmp_path), AUDIO["encoder_hidden_states"]
    cache = {
        f"past_key_values.{n}.encoder.{kind}": by_head(audio @ models.CONSTANTS[f"w{kind[0]}{n}"])
        for n in range(models.LAYERS)
        for kind in ("key", "value")
    }
    decoder = webnn.Decoder(webnn.load(path, needs("onnxruntime")), max_length=9)
    assert_close(decoder.feed([1, 2], cache), baseline_logits(path, [1, 2], AUDIO)[-1])


def test_length_counts_what_was_given(path, model):
    decoder, ids = webnn.Decoder(model, max_length=9), prompt(4)
    tokens = decoder.generate(ids, max_new_tokens=100)
    given = [next(tokens), next(tokens)]
    assert decoder.length == 6
    assert_close(decoder.feed([5]), baseline_logits(path, [*ids, *given, 5])[-1])
    assert_greedy(path, [*ids, *given, 5], list(decoder.generate([], max_new_tokens=100)))
    assert decoder.length == 9

    decoder.reset()
    assert list(decoder.generate(ids, max_new_tokens=5, stop=given[:1])) == []
    assert decoder.length == 4


@pytest.mark.parametrize(
    ("ids", "error"),
    [
        ([1] * 7, ValueError),
        ([1, 50], IndexError),
        ([-1], IndexError),
        ([1.5], TypeError),
        ([[1], [2]], TypeError),
        ("a", TypeError),
    ],
)
def test_a_refused_feed_changes_nothing(path, model, ids, error):
    decoder = webnn.Decoder(model, max_length=8)
    decoder.feed(np.array([[1, 2]], np.uint8))
    with pytest.raises(error):
        decoder.feed(ids)
    assert decoder.length == 2
    assert_close(decoder.feed([3]), baseline_logits(path, [1, 2, 3])[-1])


@pytest.mark.parametrize("make", [models.written_out, models.from_genai])
def test_a_position_that_the_model_lacks(tmp_path, make):
    decoder = webnn.Decoder(webnn.load(make(tmp_path), needs("onnxruntime")), max_length=10**9)
    with pytest.raises(IndexError, match=f"{models.POSITIONS} rows"):
        decoder.feed([1] * (models.POSITIONS + 1))
    assert decoder.length == 0


def test_decoders_share_a_build_and_not_a_cache(path, model):
    first, second = webnn.Decoder(model, max_length=20), webnn.Decoder(model, max_length=30)
    assert engine_of(first).step is engine_of(second).step
    pairs = list(zip(first.generate([1, 2], max_new_tokens=5), second.generate([3], max_new_tokens=5)))
    assert_greedy(path, [1, 2], [token for token, _ in pairs])
    assert_greedy(path, [3], [token for _, token in pairs])


def test_a_destroyed_model(path):
    with webnn.load(path) as model:
        decoder = webnn.Decoder(model, max_length=4)
    with pytest.raises(webnn.InvalidStateError):
        decoder.feed([1])


def sampled(model, count=200, **options):
    """From logits under which the first three tokens have the chances 0.5, 0.3 and 0.2."""
    logits = np.concatenate([np.log([0.5, 0.3, 0.2]), np.full(models.VOCABULARY - 3, -np.inf)])
    decoder = webnn.Decoder(model, max_length=300)
    return list(decoder.generate([1], max_new_tokens=count, adjust=lambda _: logits, **options))


@pytest.mark.parametrize(
    ("options", "chances"),
    [
        ({}, [1, 0, 0]),
        ({"temperature": 1}, [0.5, 0.3, 0.2]),
        ({"temperature": 0.5}, [25 / 38, 9 / 38, 4 / 38]),
        ({"temperature": 1, "top_k": 2}, [5 / 8, 3 / 8, 0]),
        ({"temperature": 1, "top_p": 0.6}, [5 / 8, 3 / 8, 0]),
        ({"temperature": 1, "top_p": 0.4}, [1, 0, 0]),
    ],
    ids=str,
)
def test_sampling(model, options, chances):
    shares = np.bincount(sampled(model, seed=0, **options), minlength=3) / 200
    np.testing.assert_allclose(shares, chances, atol=0.09)
    assert (shares > 0).tolist() == [chance > 0 for chance in chances]


def test_a_seed_repeats_its_tokens(model):
    first, again, other = (sampled(model, 20, temperature=1, seed=seed) for seed in (1, 1, 2))
    assert first == again != other


def test_adjust_may_work_in_place(model):
    def favour_seven(logits):
        logits[7] = 1e9

    decoder = webnn.Decoder(model, max_length=9)
    assert list(decoder.generate([1], max_new_tokens=2, adjust=favour_seven)) == [7, 7]


@pytest.mark.parametrize("options", [{"temperature": -1}, {"top_k": 0}, {"top_p": 0}, {"max_new_tokens": -1}], ids=str)
def test_bad_options_are_refused_before_anything_is_fed(model, options):
    decoder = webnn.Decoder(model, max_length=9)
    with pytest.raises(ValueError, match=next(iter(options))):
        decoder.generate([1], **{"max_new_tokens": 2, **options})
    assert decoder.length == 0
