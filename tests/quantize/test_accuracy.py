"""The error that `optimize` limits: nothing large in an output may hide damage to the rest."""

import math

import numpy as np
import pytest

from webnn_native.quantize.accuracy import Judge
from webnn_native.signature import MLOperandDescriptor

RANDOM = np.random.default_rng(0)
EXACT, NOISE = RANDOM.standard_normal((2, 16, 20, 64))


def verdict(got, exact, name="y", metric=None):
    judge = Judge({name: MLOperandDescriptor(("n", *np.shape(exact[0])[1:]), "float32")}, metric)
    for each in exact:
        judge.observe({name: np.asarray(each)})
    return judge.verdict(({name: np.asarray(a)}, {name: np.asarray(b)}) for a, b in zip(got, exact))


@pytest.mark.parametrize(
    "change",
    [
        lambda y: y,
        lambda y: y - 60,
        lambda y: y * np.geomspace(1e-4, 1e3, 64),
        lambda y: np.where(np.arange(64) == 0, np.finfo(np.float32).min, y),
        lambda y: np.where(np.tri(20, 64, 30), y, -np.inf),
    ],
)
def test_offsets_scales_and_masks_hide_nothing(change):
    assert 0.029 <= verdict(change(EXACT + 0.03 * NOISE), change(EXACT)).error < 0.036


@pytest.mark.parametrize("shape", [(16, 20, 64), (16, 1, 64, 20)])
def test_one_small_channel_that_is_lost_counts(shape):
    exact = np.moveaxis(EXACT * np.where(np.arange(64) == 5, 1e-3, 1), 2, 1 if len(shape) == 4 else 2).reshape(shape)
    assert (
        verdict(np.where(np.abs(exact).max(-2 if len(shape) == 3 else -1, keepdims=True) < 0.01, 0, exact), exact).error
        > 0.2
    )


def test_logits_are_judged_by_their_kl_divergence():
    exact, got = 3 * EXACT - 60, 3 * EXACT + 0.2 * NOISE - 60
    theirs, ours = (np.exp(y) / np.exp(y).sum(-1, keepdims=True) for y in (exact, got))
    kl = np.mean((theirs * np.log(theirs / ours)).sum(-1))
    found = verdict(got, exact, "logits")
    assert found.figures["logits"]["kl"] == pytest.approx(kl) and 1 < found.error / math.sqrt(kl / 8) < 1.1
    assert found.figures["logits"]["top1"] == pytest.approx(np.mean(got.argmax(-1) != exact.argmax(-1)))
    assert verdict(ours, theirs, metric="kl").figures["y"]["kl"] == pytest.approx(kl, rel=1e-3)


def test_fewer_examples_give_a_larger_bound():
    errors = [verdict(EXACT[:count] + 0.03 * NOISE[:count], EXACT[:count]).error for count in (1, 2, 16)]
    assert errors[0] > 0.06 > errors[1] > errors[2] > 0.03


def test_what_is_not_a_finite_float():
    assert verdict([[1, 2, 3, 4]] * 64, [[1, 2, 3, 9]] * 64).error == pytest.approx(0.25, rel=1e-3)
    assert verdict([[-math.inf, 0.0]], [[-math.inf, 0.0]]).error == 0
    for got, exact in (([math.nan], [1.0]), ([1.0], [math.nan]), ([1.0], [-1e9]), ([1, 2], [1])):
        assert verdict([got], [exact]).error == math.inf
