"""How `optimize` measures a speedup, which `test_optimize.py` replaces."""

import time
from types import SimpleNamespace

import webnn_native as webnn
from webnn_native.optimizer.examples import Examples
from webnn_native.optimizer.trials import Trials

from ..helpers import needs
from .models import encoder


def taking(seconds):
    return SimpleNamespace(run=lambda _: time.sleep(seconds) or {})


def test_a_speedup_is_the_rivals_time_over_the_models():
    trials = Trials(webnn.load(encoder(), needs("reference")), Examples([{}]), None, None, 600, lambda _: None)
    quick, slow = taking(0.001), taking(0.05)
    faster, slower = trials.speed(quick, slow), trials.speed(slow, quick)
    assert faster.high > faster.ratio > max(faster.low, 1) and min(slower.high, 1) > slower.ratio > slower.low
