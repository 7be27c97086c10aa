"""Each rewrite for speed: that it is made, that it gives the reference's answer, and that a near miss is left alone."""

import math
import re

import numpy as np
import pytest

from ..helpers import assert_as_reference, lowered_ops, needs, noise


@pytest.fixture(params=["onnxruntime", "tflite"])
def tuned(request):
    return needs(request.param, fallback=False)


def fusions(graph):
    """The patterns that were recognised, whether or not the runtime has one kernel for them."""
    found = (re.match(r"(?:fused into|rewritten as a part of) (\w+)", record.reason) for record in graph.placement)
    return {match[1] for match in found if match}


def mean(b, x):
    return b.reduce_mean(x, axes=[len(x.shape) - 1], keep_dimensions=True)


def layer_norm(b, x):
    centered = x - mean(b, x)
    return centered / b.sqrt(mean(b, b.pow(centered, b.constant(2.0))) + 1e-5) * noise(8) + noise(8, seed=1)


def rotary(b, x, angles=None):
    angles = np.tile(noise(5, 4), 2) if angles is None else angles
    first, second = b.split(x, 2, axis=3)
    return x * np.cos(angles) + b.concat([-second, first], 3) * np.sin(angles)


WRITTEN_OUT = [
    ("gelu", lambda b, x: x * (b.erf(x / math.sqrt(2)) + 1) * 0.5),
    ("gelu", lambda b, x: (0.5 * x) * (1 + b.erf(math.sqrt(0.5) * x))),
    ("gelu_tanh", lambda b, x: 0.5 * x * (1 + b.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * (x * x * x))))),
    ("swish", lambda b, x: b.sigmoid(x) * x),
    ("layer_normalization", layer_norm),
    ("rms_norm", lambda b, x: noise(8) * (x * b.reciprocal(b.sqrt(mean(b, x * x) + 1e-6)))),
    ("rotary", rotary),
    ("rotary", lambda b, x: rotary(b, x, noise(5, 8))),
    (None, lambda b, x: x * (b.erf(x / 1.5) + 1) * 0.5),
    (None, lambda b, x: b.sigmoid(x + 1) * x),
    (None, lambda b, x: noise(8) * (x / b.sqrt(b.reduce_mean(x * x, axes=[2], keep_dimensions=True) + 1e-6))),
]


@pytest.mark.parametrize(("name", "write"), WRITTEN_OUT)
def test_written_out_operators(tuned, name, write):
    assert fusions(assert_as_reference(tuned, write, noise(2, 3, 5, 8) * 2)) == ({name} if name else set())


def scores(b, q, k):
    return q @ b.transpose(k, permutation=[0, 1, 3, 2])


def repeated(b, x):
    batch, heads, *rest = x.shape
    return b.reshape(
        b.expand(b.reshape(x, [batch, heads, 1, *rest]), [batch, heads, 3, *rest]), [batch, heads * 3, *rest]
    )


CAUSAL = np.tril(np.ones((5, 7), np.uint8), 2)
ATTENTIONS = {
    "plain": lambda b, q, k, v: b.softmax(scores(b, q, k) / 3, 3) @ v,
    "scaled operands": lambda b, q, k, v: b.softmax(scores(b, q * 0.5, k) * 0.7, 3) @ v,
    "infinite mask": lambda b, q, k, v: b.softmax(scores(b, q, k) + np.where(CAUSAL, 0, -np.inf), 3) @ v,
    "a mask for each sequence": lambda b, q, k, v: b.softmax(scores(b, q, k) + noise(2, 1, 1, 7), 3) @ v,
    "a bias for each head": lambda b, q, k, v: b.softmax(scores(b, q, k) * 0.3 + noise(6, 5, 7), 3) @ v,
    "the batch and the heads merged for the mask": lambda b, q, k, v: (
        b.reshape(b.softmax(b.reshape(scores(b, q, k), [12, 5, 7]) + noise(12, 1, 7), 2), [2, 6, 5, 7]) @ v
    ),
    "chosen": lambda b, q, k, v: (
        b.softmax(b.where(b.constant(CAUSAL), scores(b, q, k), b.constant(np.finfo(np.float32).min)), 3) @ v
    ),
}


@pytest.mark.parametrize("form", ATTENTIONS)
def test_attention(tuned, form):
    graph = assert_as_reference(tuned, ATTENTIONS[form], noise(2, 6, 5, 8), noise(2, 6, 7, 8), noise(2, 6, 7, 4))
    assert fusions(graph) == {"attention"}


@pytest.mark.parametrize("form", ATTENTIONS)
def test_repeated_heads_are_not_copied(tuned, form):
    def write(b, q, k, v):
        return ATTENTIONS[form](b, q, repeated(b, k), repeated(b, v))

    graph = assert_as_reference(tuned, write, noise(2, 6, 5, 8), noise(2, 2, 7, 8), noise(2, 2, 7, 8, seed=1))
    assert "expand" not in lowered_ops(graph)


@pytest.mark.parametrize("by_the_mask", [False, True])
def test_a_row_that_is_masked_whole_stays_zero(tuned, by_the_mask):
    def write(b, q, k, mask):
        weights = b.softmax(scores(b, q, k) + mask, 3)
        hidden = b.equal(b.reduce_max(mask, axes=[1], keep_dimensions=True), b.constant(-np.inf))
        return b.where(hidden if by_the_mask else b.is_nan(weights), b.constant(0.0), weights) @ k

    mask = np.where(np.tril(np.ones((5, 7)), -1), 0, -np.inf).astype(np.float32)
    assert fusions(assert_as_reference(tuned, write, noise(2, 6, 5, 8), noise(2, 6, 7, 8), mask)) == {"attention"}


def test_weights_that_are_also_read_are_not_fused_away(tuned):
    def write(b, q, k):
        weights = b.softmax(scores(b, q, k), 3)
        return weights @ k + b.reduce_max(weights, axes=[3], keep_dimensions=True)

    assert not fusions(assert_as_reference(tuned, write, noise(2, 6, 5, 8), noise(2, 6, 7, 8)))


def test_transposes_and_reshapes_cancel(tuned):
    def write(b, x):
        turned = b.reshape(b.transpose(x, permutation=[2, 0, 1]), [4, 1, 2, 3])
        return b.abs(b.reshape(b.transpose(b.relu(turned), permutation=[1, 2, 3, 0]), [2, 3, 4]))

    assert lowered_ops(assert_as_reference(tuned, write, noise(2, 3, 4))) == ["relu", "abs"]


def test_placement_says_fused_only_where_the_runtime_has_the_kernel(tuned):
    graph = assert_as_reference(tuned, ATTENTIONS["plain"], noise(2, 6, 5, 8), noise(2, 6, 7, 8), noise(2, 6, 7, 8))
    last = graph.placement[-1]
    expected = {"onnxruntime": "fused into attention", "tflite": "rewritten as a part of attention, which runs as"}
    assert last.reason.startswith(expected[last.backend])
