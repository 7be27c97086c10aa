"""`skip_padding=True`."""

import pickle

import numpy as np
import pytest

import webnn_native as webnn
from webnn_native.compile.model import CompiledModel
from webnn_native.tools.accuracy import Example, accuracy

from .helpers import needs
from .importers.onnx.models import baseline, floats, save

ENCODER = """g (int64[b, s] input_ids, int64[b, s] attention_mask) => (float[b, s, 32] hidden, float[b, 32] pooled) {{
    x = Gather(table, input_ids) keep = Cast<to=1>(attention_mask)
    off = Sub(keep, one) big = Mul(off, {masking}) bias = Unsqueeze(big, second)
    q = MatMul(x, w) k = Transpose<perm=[0, 2, 1]>(x) raw = MatMul(q, k) scores = Add(raw, bias) p = Softmax(scores)
    mixed = MatMul(p, x) hidden = MatMul(mixed, w) {pooling} }}"""
FIRST = "pooled = Gather<axis=1>(hidden, zero)"
UNSAFE = {
    "a mask that leaks": ("one", FIRST),
    "a mean over all positions": ("large", "pooled = ReduceMean<keepdims=0>(hidden, second)"),
    "a use of the length": (
        "large",
        "a = Gather<axis=1>(hidden, zero) n = Shape<start=1>(keep) f = Cast<to=1>(n) pooled = Div(a, f)",
    ),
    "rows that see one another": ("large", "a = Gather<axis=1>(hidden, zero) pooled = CumSum(a, zero)"),
}


def encoder(folder, masking="large", pooling=FIRST, vocabulary=50):
    numbers = {"one": np.float32(1), "large": np.float32(1e9), "second": [1], "zero": 0}
    text = ENCODER.format(masking=masking, pooling=pooling)
    return save(folder, text, table=floats(vocabulary, 32) / 2, w=floats(32, 32) / 4, **numbers)


def batch(lengths=(40, 3, 5, 4, 39, 12), seed=0):
    mask = np.arange(max(lengths)) < np.array(lengths)[:, None]
    return {"input_ids": np.random.default_rng(seed).integers(1, 50, mask.shape) * mask, "attention_mask": 1 * mask}


def assert_skipped(found, path, feeds):
    expected = baseline(path, feeds)
    np.testing.assert_allclose(found["hidden"], expected["hidden"] * feeds["attention_mask"][..., None], atol=2e-5)
    np.testing.assert_allclose(found["pooled"], expected["pooled"], atol=2e-5)


@pytest.fixture
def positions(monkeypatch):
    """How many each run has computed."""
    counts, run = [], CompiledModel.run
    monkeypatch.setattr(CompiledModel, "run", lambda m, x: counts.append(np.size(x["input_ids"])) or run(m, x))
    return counts


@pytest.mark.parametrize("compiles_for_each_shape", [False, True])
def test_hidden_positions_are_zeros_and_cost_little(backend, tmp_path, positions, compiles_for_each_shape):
    context = needs(backend, skip_padding=True)
    context._candidates.first.takes_dynamic_dimensions &= not compiles_for_each_shape
    model = webnn.load(path := encoder(tmp_path), context)
    model.run(batch())
    positions.clear()
    assert_skipped(model.run(feeds := batch(seed=1)), path, feeds)
    assert sum(positions) <= 0.6 * feeds["input_ids"].size


def test_holes_and_padding_on_the_left(tmp_path):
    model, feeds = webnn.load(path := encoder(tmp_path), needs("reference", skip_padding=True)), batch()
    feeds["attention_mask"][0, 5:9] = feeds["attention_mask"][4, 1:20] = 0
    for given in (feeds, {name: array[:, ::-1] for name, array in batch().items()}, batch([7]), batch([7, 7])):
        assert_skipped(model.run(given), path, {name: array.copy() for name, array in given.items()})


@pytest.mark.parametrize("fault", UNSAFE)
@pytest.mark.parametrize("precision", ["exact", "int8"])
def test_a_model_that_reads_its_padding_runs_whole(tmp_path, fault, precision):
    path = encoder(tmp_path, *UNSAFE[fault])
    skipping, whole = (webnn.load(path, needs("tflite", precision=precision, skip_padding=on)) for on in (True, False))
    for feeds in (batch(), batch(seed=1)):
        np.testing.assert_equal(skipping.run(feeds), whole.run(feeds))


@pytest.mark.parametrize("fault", UNSAFE)
def test_a_first_batch_of_one_row_with_little_padding_excuses_no_model(tmp_path, fault):
    path = encoder(tmp_path, *UNSAFE[fault])
    skipping, whole = (webnn.load(path, needs("tflite", precision="int8", skip_padding=on)) for on in (True, False))
    for lengths in ([38, 40], [23, 40]) if "length" in fault else ([20, 40],):
        skipping.run({name: array[:1] for name, array in batch(lengths).items()})
    np.testing.assert_equal(skipping.run(batch()), whole.run(batch()))


@pytest.mark.parametrize(("name", "length"), [("target", "t"), ("decoder_input_ids", "s")])
@pytest.mark.parametrize("lengths", [(40, 3, 5), (40, 39)])
def test_a_second_text_of_the_same_length_has_no_padding(tmp_path, name, length, lengths):
    text = f"""g (int64[b, s] input_ids, int64[b, s] attention_mask, int64[b, {length}] {name})
        => (float[b, {length}, 32] logits) {{
        x = Gather(table, input_ids) first = Gather<axis=1>(x, zero) y = Gather(table, {name})
        logits = Add(y, first)}}"""
    path, feeds = save(tmp_path, text, table=floats(50, 32), zero=[0]), batch(lengths)
    feeds[name] = np.full_like(feeds["input_ids"], 7)
    found = webnn.load(path, needs("reference", skip_padding=True)).run(feeds)
    np.testing.assert_allclose(found["logits"], baseline(path, feeds)["logits"], atol=1e-6)


@pytest.mark.parametrize("hidden", [0, -1e4])
def test_the_zeros_of_an_additive_mask_hide_nothing(tmp_path, hidden):
    text = "g (float[b, s] x, float[b, s] attention_mask) => (float[b, s] y) { z = Add(x, attention_mask) y = Exp(z) }"
    feeds = {"x": floats(2, 30), "attention_mask": np.float32(hidden) * (1 - batch([30, 4])["attention_mask"])}
    found = webnn.load(save(tmp_path, text), needs("reference", skip_padding=True)).run(feeds)
    np.testing.assert_allclose(found["y"], np.exp(feeds["x"] + feeds["attention_mask"]), rtol=1e-5)
    exact = {"y": found["y"][..., None]}
    assert accuracy([Example(feeds, exact, {"y": exact["y"] * 2})], {}).error > 0.5


def test_a_pickle_and_the_drop_in_skip_too(tmp_path):
    path = encoder(tmp_path)
    assert_skipped(
        pickle.loads(pickle.dumps(webnn.load(path, needs("auto", skip_padding=True)))).run(batch()), path, batch()
    )
    onnxruntime = pytest.importorskip("onnxruntime")
    with webnn.patch_onnxruntime(skip_padding=True):
        results = onnxruntime.InferenceSession(path).run(None, batch())
    assert_skipped(dict(zip(("hidden", "pooled"), results)), path, batch())


def test_the_tools_leave_hidden_positions_out(tmp_path):
    model, options = webnn.load(encoder(tmp_path), needs("tflite")), {"backends": ["tflite"], "device": "cpu"}
    report = webnn.parity(model, batch(), skip_padding=True, **options)
    assert report.ok, report
    assert webnn.bench(model, batch(), runs=1, skip_padding=True, **options).results[0].error < 1e-5


@pytest.mark.parametrize("skips", [False, True])
def test_optimize_keeps_skipping_or_says_what_it_would_gain(tmp_path, skips):
    model = webnn.load(encoder(tmp_path), needs("tflite", skip_padding=skips))
    fast = webnn.optimize(model, [batch(seed=seed) for seed in range(6)], precisions=["int8"], backends=["tflite"])
    assert fast.optimization._precisions and fast.run(batch())["hidden"][1, 3:].any() != skips
    assert ("57% of the examples' positions are padding" in str(fast.optimization)) != skips
