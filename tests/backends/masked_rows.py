"""Graphs on left-padded sequences, whose first queries see no key. Each takes `X`, `VISIBLE` and a filler."""

import numpy as np

from ..helpers import noise

FILLERS = [-np.inf, float(np.finfo(np.float32).min), -1e9]
X = noise(2, 2, 6, 16)
VISIBLE = (np.tri(6) * (np.arange(6) >= np.reshape([0, 2], (2, 1, 1, 1)))).astype(np.float32)


def _scores(b, x):
    return x @ b.transpose(x, permutation=[0, 1, 3, 2]) * 0.25


def _hidden(b, x, visible, filler):
    return b.where(b.greater(visible, b.constant(0.0)), x, b.constant(filler))


def _masked(b, x, visible, filler):
    return _scores(b, x) + _hidden(b, b.constant(0.0), visible, filler)


def _without_nan(b, x):
    return b.where(b.is_nan(x), b.constant(0.0), x)


def _hidden_twice(b, x, *mask):
    return b.softmax(_hidden(b, _hidden(b, _scores(b, x), *mask), *mask), 3) @ x


MASKED = {
    "attention": lambda b, x, *mask: b.softmax(_masked(b, x, *mask), 3) @ x,
    "guarded attention": lambda b, x, *mask: _without_nan(b, b.softmax(_masked(b, x, *mask), 3)) @ x,
    "guarded softmax": lambda b, *given: _without_nan(b, b.softmax(_masked(b, *given), 3)),
    "hidden twice": _hidden_twice,
    "maximum": lambda b, *given: b.reduce_max(_masked(b, *given), axes=[3]),
    "minimum": lambda b, *given: b.reduce_min(-_masked(b, *given), axes=[3]),
    "pool": lambda b, *given: b.max_pool2d(_masked(b, *given), window_dimensions=[2, 2]),
    "log of the sum": lambda b, *given: b.reduce_log_sum_exp(_masked(b, *given), axes=[3]),
    "gate": lambda b, *given: b.sigmoid(_masked(b, *given)),
}
