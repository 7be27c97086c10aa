"""Sampling, and the guesses of speculation."""

import numpy as np
import pytest

from webnn_native.decoding.sampling import Sampler
from webnn_native.generate.speculation import Drafter


def probabilities(logits, temperature, top_k, top_p, min_p):
    """The filters by their definitions."""
    weights = np.exp((logits.astype(float) - logits.max()) / temperature)
    order = np.argsort(-weights, kind="stable")
    weights[order[top_k or len(order) :]] = 0
    weights[order[(np.cumsum(weights[order]) - weights[order]) >= top_p * weights.sum()]] = 0
    weights[weights < min_p] = 0
    return weights / weights.sum()


@pytest.mark.parametrize("size", [7, 700, 50_001])
def test_a_draw_is_the_quantile_of_the_filtered_distribution(size):
    random = np.random.default_rng(size)
    for seed in range(60):
        logits = np.where(random.random(size) < 0.9, random.standard_normal(size) * 4, -np.inf).astype(np.float32)
        choices = [0.3, 1.0, 1.7], [None, 1, 5, 600], [1.0, 0.9, 0.2], [0.0, 0.1]
        temperature, top_k, top_p, min_p = (values[random.integers(len(values))] for values in choices)
        wanted = probabilities(logits, temperature, top_k, top_p, min_p)
        token = Sampler(temperature, top_k, top_p, seed, min_p).choose(logits)
        share = np.random.default_rng(seed).random()
        assert wanted[token] > 0
        assert wanted[:token].sum() - 1e-4 <= share <= wanted[: token + 1].sum() + 1e-4


@pytest.mark.parametrize("temperature", [1e-300, 1e300])
def test_an_extreme_temperature_never_takes_a_masked_token(temperature):
    sampler, logits = Sampler(temperature, 3, 0.99, 0), np.float32([-np.inf, 1, -np.inf, 2, -np.inf])
    assert {sampler.choose(logits) for _ in range(50)} == ({3} if temperature < 1 else {1, 3})


def cost_of(prompt, text):
    """For each token, in steps of one token, where a step with guesses takes three."""
    ids, whole, cost = [*prompt], [*prompt, *text], 0
    drafter = Drafter(ids)
    while len(ids) < len(whole):
        guesses, right = drafter.guess(len(whole) - len(ids) - 1) if cost else [], 0
        if guesses:
            right = next((n for n, guess in enumerate(guesses) if guess != whole[len(ids) + n]), len(guesses))
            drafter.record(right)
        ids += whole[len(ids) : len(ids) + right + 1]
        cost += 3 if guesses else 1
    return cost / len(text)


def test_a_copy_of_the_prompt_is_cheap_even_with_edits():
    prompt = list(range(300))
    assert cost_of(prompt, prompt) < 0.25
    assert cost_of(prompt, [-token if token % 20 == 19 else token for token in prompt]) < 0.55


@pytest.mark.parametrize("phrase", range(1, 24))
def test_it_backs_off_where_guesses_miss(phrase):
    """The text quotes phrases of one length, so a guess that waits for that length is always wrong."""
    starts = np.random.default_rng(phrase).integers(0, 900, 500 // (phrase + 1))
    text = [token for n, start in enumerate(starts) for token in [*range(start, start + phrase), -1 - n]]
    assert cost_of(range(1000), text) <= 1.03
