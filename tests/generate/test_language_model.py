"""`LanguageModel`, against one plain run for each token."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

import webnn_native as webnn
from webnn_native.decoding.sequences import Sequences
from webnn_native.generate.tokenizer import find_tokenizer

from ..decoding import models as exported
from . import models

QUESTION = [{"role": "user", "content": "Why?"}]


@pytest.mark.parametrize("penalty", [1.0, 1.6])
def test_greedy_text(chat, model, penalty):
    wanted = models.text_of(models.greedy_ids(model, "the café", 20, penalty))
    assert len(wanted) > 10
    assert chat.generate("the café", max_new_tokens=20, repetition_penalty=penalty) == wanted
    assert "".join(chat.stream("the café", max_new_tokens=20, repetition_penalty=penalty)) == wanted
    assert chat.model is model
    assert list(chat.placement)


def test_messages_go_through_the_template_with_one_start_token(chat, model):
    text = "<s><|turn|>user: Why?</s><|turn|>assistant:"
    assert chat.generate(QUESTION, max_new_tokens=9) == models.text_of(models.greedy_ids(model, text, 9))
    for prompt in (QUESTION, text):
        assert chat._encode(prompt, "").count(models.TOKENS.index(models.START)) == 1


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("generation_config.json", lambda end: {"eos_token_id": [999, end]}),
        ("genai_config.json", lambda end: {"model": {"eos_token_id": end}}),
        ("special_tokens_map.json", lambda end: {"eos_token": {"content": models.TOKENS[end]}}),
        ("tokenizer_config.json", lambda end: {"eos_token": models.TOKENS[end]}),
    ],
)
def test_any_file_may_name_an_end_token(model, folder, name, content):
    ids = models.greedy_ids(model, "abc", 12)
    models.write_json(folder / name, content(ids[5]))
    text = webnn.LanguageModel(model, tokenizer=folder).generate("abc", max_new_tokens=12)
    assert text.rstrip("\ufffd") == models.text_of(ids[: ids.index(ids[5])]).rstrip("\ufffd")


def test_sampling_comes_from_the_generation_config(chat, model, folder):
    def generate(settings, **options):
        models.write_json(folder / "generation_config.json", settings)
        return webnn.LanguageModel(model, tokenizer=folder).generate("abc", max_new_tokens=12, seed=1, **options)

    settings, greedy = {"temperature": 1.5, "top_k": 9, "repetition_penalty": 1.0}, generate({})
    sampled = chat.generate("abc", max_new_tokens=12, seed=1, **settings)
    assert generate(settings | {"do_sample": True}) == sampled != greedy
    assert generate(settings) == generate(settings | {"do_sample": True}, temperature=0) == greedy
    assert generate(settings, temperature=1.5) == sampled
    with pytest.raises(webnn.OperationError, match=r"generation_config\.json: top_p"):
        generate({"top_p": "high"})


def test_lengths(chat, model):
    assert chat.generate("a", max_new_tokens=0) == ""
    assert chat.generate_batch([]) == []
    assert webnn.LanguageModel(model, max_length=9).generate("abc") == chat.generate("abc", max_new_tokens=5)
    for prompt in ("x" * models.LENGTH, "x" * 10**7):
        with pytest.raises(ValueError, match=f"the prompt is too long.* max_length is {models.LENGTH}"):
            chat.stream(prompt)
    with pytest.raises(ValueError, match="prompt 1 is too long"):
        chat.generate_batch(["a", "x" * 300])


@pytest.mark.parametrize(
    ("prompt", "options", "error", "message"),
    [
        ([1, 2], {}, TypeError, "list of messages"),
        (QUESTION[0], {}, TypeError, "list of messages"),
        ([{"role": "user"}], {}, TypeError, "a role and a content"),
        ([{"role": "user", "content": [{"type": "image"}]}], {}, TypeError, "must have a text"),
        ([{"role": "user", "content": "", "file": open}], {}, TypeError, "only what JSON can"),
        ([], {}, ValueError, "no messages"),
        ("a", {"max_tokens": 1}, TypeError, "no option 'max_tokens'"),
        ("a", {"max_new_tokens": -1}, ValueError, "max_new_tokens"),
        ("a", {"stop": [2]}, TypeError, "stop must be"),
        ("a", {"stop": ""}, ValueError, "stop string"),
        ("a", {"temperature": float("nan")}, ValueError, "temperature"),
        ("a", {"min_p": 2}, ValueError, "min_p"),
        ("a", {"repetition_penalty": 0}, ValueError, "repetition_penalty"),
        ("a", {"seed": 1.5}, TypeError, "seed"),
    ],
)
def test_a_bad_call_is_refused_before_the_first_piece(chat, prompt, options, error, message):
    with pytest.raises(error, match=message):
        chat.stream(prompt, **options)


def test_a_shared_prefix_is_not_computed_again(chat, steps):
    for prompt in ("x" * 50 + "abc", "x" * 50 + "de", "x" * 50):
        chat.generate(prompt, max_new_tokens=1)
    assert steps == [[54], [2], [1]]


def test_the_rows_of_a_batch_compute_a_shared_prefix_once(chat, steps):
    prompts = ["x" * 90 + ending for ending in ("ab", "cde", "ab", "")]
    texts = chat.generate_batch(prompts, max_new_tokens=9)
    assert steps[:3] == [[93], [3], [1, 1, 1, 1]]
    assert texts == [chat.generate(prompt, max_new_tokens=9) for prompt in prompts]


def test_streams_that_take_turns_compute_their_prompts_twice_at_most(chat, steps):
    streams = [chat.stream(letter * 40, max_new_tokens=20, speculate=False) for letter in "ab"]
    assert len(list(zip(*streams))) > 5
    assert sum(step != [1] for step in steps) == 3


def test_a_finished_sequence_gives_its_place_to_the_next(chat, steps):
    prompts = [f"{number} " + "x" * (models.LENGTH - 8 - 9 * (number % 2)) for number in range(10, 34)]
    texts = chat.generate_batch(prompts, speculate=False)
    assert max(map(len, steps)) == 16
    assert [len(step) for step in steps].count(16) == 6  # Twice the steps that a short answer has after its first.
    assert texts == [chat.generate(prompt) for prompt in prompts]


@pytest.mark.parametrize("options", [{}, {"temperature": 0.05, "seed": 3}])
def test_speculation_saves_steps_and_changes_no_text(tmp_path, steps, options):
    chat = webnn.LanguageModel(models.load(models.save_checkpoint(tmp_path, attention=0.001)))
    plain = chat.generate("abc", max_new_tokens=190, speculate=False, **options)
    assert len(steps) == 190
    assert chat.generate("abc", max_new_tokens=190, **options) == plain
    assert len(steps) - 190 < 120


def random_call(rng):
    prompt = rng.choice(["", "the " * 9, "abcabcabcabcab"]) + rng.choice(["a", "é", "xyz"])
    options = {"max_new_tokens": rng.choice([1, 7, 45]), "repetition_penalty": rng.choice([None, None, 1.2])}
    options |= rng.choice([{}, {}, {"temperature": 0.3, "seed": 1}, {"top_p": 0.5, "top_k": 20, "seed": 2}])
    return rng.choice([prompt, [{"role": "user", "content": prompt}]]), options


def test_any_order_of_calls_gives_the_texts_of_plain_runs(tmp_path, monkeypatch):
    model = models.load(models.save_checkpoint(tmp_path, attention=0.03))
    chat, plain, rng, streams = webnn.LanguageModel(model), webnn.LanguageModel(model), random.Random(0), []

    def alone(prompt, options):
        plain._single.sequences.truncate(0, 0)
        return plain.generate(prompt, **options, speculate=False)

    def interrupted(self, *arguments, feed=Sequences._feed):
        logits = feed(self, *arguments)
        if rng.random() < 0.3:
            raise KeyboardInterrupt
        return logits

    for _ in range(150):
        (prompt, options), action = random_call(rng), rng.choice(["text", "stream", "resume", "batch", "interrupt"])
        wanted = alone(prompt, options)
        if action in ("text", "stream") and wanted and rng.random() < 0.5:
            stop = wanted[(start := rng.randrange(len(wanted))) : start + 3]
            options, wanted = options | {"stop": [stop, stop[:2] + "never"]}, wanted[: wanted.index(stop)]
        if action == "text":
            assert chat.generate(prompt, **options) == wanted
        elif action == "stream":
            streams.append([chat.stream(prompt, **options), wanted])
        elif action == "batch":
            prompts = [random_call(rng)[0] for _ in range(rng.choice([1, 2, 3]))]
            assert chat.generate_batch(prompts, **options) == [alone(one, options) for one in prompts]
        elif action == "interrupt":
            with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
                patch.setattr(Sequences, "_feed", interrupted)
                while True:
                    chat.generate_batch([prompt] * rng.choice([1, 2]), **options)
        for _ in range(rng.randrange(9) if streams else 0):
            entry = rng.choice(streams[-3:])  # Older ones are abandoned.
            piece = next(entry[0], None)
            assert not entry[1] if piece is None else piece and entry[1].startswith(piece)
            entry[1] = entry[1].removeprefix(piece or "")


def test_threads(chat):
    prompts = [f"{number} the" for number in range(12)]
    wanted = [chat.generate(prompt, max_new_tokens=15) for prompt in prompts]
    ways = [chat.generate, chat.stream, lambda prompt, **options: chat.generate_batch([prompt, "a"], **options)[0]]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda n: "".join(ways[n % 3](prompts[n], max_new_tokens=15)), range(12))) == wanted


@pytest.mark.parametrize("name", ["tflite", "onnxruntime"])
def test_batches_and_speculation_on_other_backends(tmp_path, name):
    pytest.importorskip({"tflite": "ai_edge_litert"}.get(name, name))
    folder = models.save_checkpoint(tmp_path, attention=0.001)
    chat, prompts = webnn.LanguageModel(folder, webnn.create_context(backend=name, threads=1)), ["abc", "abc the", "é"]
    wanted = [chat.generate(prompt, max_new_tokens=70, speculate=False) for prompt in prompts]
    assert chat.generate_batch(prompts, max_new_tokens=70) == wanted
    assert [chat.generate(prompt, max_new_tokens=70) for prompt in prompts] == wanted


@pytest.mark.parametrize("file", ["model.safetensors", "config.json", "onnx/model.onnx"])
def test_a_models_name_stands_for_its_tokenizer(model, folder, file, tmp_path):
    assert find_tokenizer(model, folder / file).encode("the café") == find_tokenizer(model, folder).encode("the café")
    with pytest.raises(webnn.OperationError, match=r"no tokenizer\.json beside"):
        find_tokenizer(model, tmp_path / "a" / "b" / file)


def test_an_exported_model_with_a_tokenizer_from_elsewhere(tmp_path, folder):
    (tmp_path / "apart").mkdir()
    path = exported.from_genai(tmp_path / "apart")
    with pytest.raises(TypeError, match="name one with tokenizer="):
        webnn.LanguageModel(path)
    chat = webnn.LanguageModel(path.read_bytes(), tokenizer=folder / "tokenizer.json")
    assert find_tokenizer(chat.model, folder).size > exported.VOCABULARY
    with pytest.raises(ValueError, match="another model's tokenizer"):
        chat.generate("the")


def test_after_its_context_is_destroyed(folder):
    with webnn.create_context(threads=1) as context:
        chat = webnn.LanguageModel(folder, context)
    with pytest.raises(webnn.InvalidStateError):
        chat.generate("a")
