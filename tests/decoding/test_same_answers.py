"""However a text is fed, its logits are those of one plain run over it."""

import functools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import webnn_native as webnn
from webnn_native.decoding.sequences import Sequences

from ..helpers import require_installed
from . import models
from .models import assert_close, baseline_logits, copies_its_cache, prompt

REWRITTEN = [models.written_out, functools.partial(models.from_genai, window=4), models.with_long_rope]
AS_WRITTEN = [models.with_prefix, models.with_running_sum]
SLOTS, MAX_LENGTH = 3, 60

SLOT, IDS = st.integers(0, SLOTS - 1), st.lists(st.integers(0, models.VOCABULARY - 1), min_size=1, max_size=7)
FEEDS = st.tuples(st.sampled_from(["last", "every", "interrupted"]), st.dictionaries(SLOT, IDS, min_size=1))
STEPS = st.lists(FEEDS | st.tuples(st.just("truncate"), st.tuples(SLOT, st.integers(0, 9))), min_size=2, max_size=8)


@pytest.fixture(scope="module", params=["onnxruntime", "tflite"])
def context(request):
    require_installed(request.param)
    return webnn.create_context(backend=request.param, device="cpu", threads=1)


@pytest.fixture(scope="module", params=REWRITTEN + AS_WRITTEN)
def loaded(request, context, tmp_path_factory):
    path = request.param(tmp_path_factory.mktemp("decoder"))
    return path, webnn.load(path, context), request.param in AS_WRITTEN


def feed_until_interrupted(sequences, new):
    """The interrupt comes once the runtime has written into the cache."""

    def interrupting(original):
        def method(*arguments):
            original(*arguments)
            raise KeyboardInterrupt

        return method

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        for kind in {type(engine) for engine in sequences._engines}:
            patch.setattr(kind, "feed", interrupting(kind.feed))
        sequences.feed(new)


@pytest.mark.filterwarnings("ignore:.*(rebuil|built)")
@settings(max_examples=max(settings().max_examples // 20, 5))
@given(steps=STEPS)
def test_random_steps(loaded, steps):
    path, model, is_as_written = loaded
    sequences, texts = Sequences(model, max_length=MAX_LENGTH, count=SLOTS), [[] for _ in range(SLOTS)]
    for kind, new in steps:
        if kind == "truncate":
            sequences.truncate(*new)
            del texts[new[0]][new[1] :]
        elif kind == "interrupted":
            feed_until_interrupted(sequences, new)
        else:
            for slot, rows in sequences.feed(new, every=kind == "every").items():
                texts[slot] += new[slot]
                assert len(rows) == (len(new[slot]) if kind == "every" else 1)
                for length, row in enumerate(rows, len(texts[slot]) - len(rows) + 1):
                    assert_close(row, baseline_logits(path, texts[slot][:length])[-1])
        assert [list(sequences.tokens(slot)) for slot in range(SLOTS)] == texts
    sequences.feed({0: [1]})
    assert copies_its_cache(sequences) == is_as_written


def test_a_model_that_mixes_its_tokens_gets_a_prompt_whole(tmp_path):
    path = models.mixing_tokens(tmp_path)
    decoder = webnn.Decoder(webnn.load(path), max_length=300)
    assert_close(decoder.feed(prompt(290)), baseline_logits(path, prompt(290))[-1])
    assert copies_its_cache(decoder)
