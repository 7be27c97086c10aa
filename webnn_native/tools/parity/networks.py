"""The suite's three small networks. They reach what single operators do not: fusions, layouts and changing shapes."""

import time
import warnings
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ...builder import MLGraphBuilder
from ...context import create_context
from ...errors import FallbackWarning
from ...graph import MLGraph
from ...ir.data_types import Array
from ...ops import MLOperand
from ...placement import Kind
from ..operator_timer import median_seconds
from ..targets import again_on
from .backends import BackendCheck
from .baseline import Baseline

_WIDTH, _HEADS, _VOCABULARY = 256, 4, 512
_SECONDS_TIMED = 0.3


class NetworkResult(NamedTuple):
    name: str
    status: str  # "ok", "wrong", "crashed", or "elsewhere" if nothing ran on the device.
    detail: str | None = None
    largest_error: float | None = None
    ran_on: Mapping[str, int] | None = None  # Operators by backend, device and type.
    build: float | None = None  # Seconds until the first answer.
    median: float | None = None


class _Layers:
    """Adds layers with seeded weights, scaled so that values keep their size."""

    def __init__(self, b: MLGraphBuilder) -> None:
        self.b, self.random = b, np.random.default_rng(0)

    def noise(self, *shape: int) -> Array:
        return self.random.standard_normal(shape, np.float32)

    def weight(self, *shape: int, terms: int) -> MLOperand:
        return self.b.constant(self.noise(*shape) / np.float32(terms**0.5))

    def convolution(self, x: MLOperand, channels: int, window: int, stride: int = 1, groups: int = 1) -> MLOperand:
        depth = int(x.shape[1]) // groups
        filter, bias = (
            self.weight(channels, depth, window, window, terms=depth * window**2),
            self.weight(channels, terms=100),
        )
        return self.b.conv2d(x, filter, bias=bias, padding=[window // 2] * 4, strides=[stride] * 2, groups=groups)

    def dense(self, x: MLOperand, width: int) -> MLOperand:
        return x @ self.weight(int(x.shape[-1]), width, terms=int(x.shape[-1])) + self.weight(width, terms=100)

    def normalized(self, x: MLOperand) -> MLOperand:
        return self.b.layer_normalization(
            x, scale=self.weight(_WIDTH, terms=100) + 1, bias=self.weight(_WIDTH, terms=100), axes=[2]
        )

    def block(self, x: MLOperand, extend: Callable[[str, MLOperand], MLOperand] = lambda name, new: new) -> MLOperand:
        """A transformer block. `extend` puts the cached keys or values before the new ones."""
        b, y, size = self.b, self.normalized(x), _WIDTH // _HEADS
        query, key, value = (
            b.transpose(b.reshape(self.dense(y, _WIDTH), (*x.shape[:2], _HEADS, size)), permutation=(0, 2, 1, 3))
            for _ in range(3)
        )
        scores = query @ b.transpose(extend("keys", key), permutation=(0, 1, 3, 2)) * size**-0.5
        attended = b.transpose(b.softmax(scores, 3) @ extend("values", value), permutation=(0, 2, 1, 3))
        x = x + self.dense(b.reshape(attended, x.shape), _WIDTH)
        return x + self.dense(b.gelu(self.dense(self.normalized(x), 4 * _WIDTH)), _WIDTH)


_Network = tuple[MLGraph, list[dict[str, Array]]]


def _convolutional(layers: _Layers) -> _Network:
    b = layers.b
    x = b.relu(layers.convolution(b.input("image", (1, 3, 96, 96)), 64, 3, stride=2))
    x = b.max_pool2d(x, window_dimensions=(2, 2), strides=(2, 2))
    for _ in range(2):
        y = b.clamp(layers.convolution(x, 64, 3, groups=64), min_value=0, max_value=6)
        x = b.relu(x + layers.convolution(b.relu(layers.convolution(y, 128, 1)), 64, 3))
    logits = layers.dense(b.reshape(b.average_pool2d(x), (1, 64)), 100)
    return b.build({"logits": logits}), [{"image": layers.noise(1, 3, 96, 96)}]


def _transformer(layers: _Layers) -> _Network:
    b = layers.b
    return b.build({"y": layers.block(b.input("x", (1, 64, _WIDTH)))}), [{"x": layers.noise(1, 64, _WIDTH)}]


def _decoder(layers: _Layers) -> _Network:
    """One step of a language model, at two lengths of its KV cache."""
    b, size, outputs = layers.b, _WIDTH // _HEADS, {}

    def extend(name: str, new: MLOperand) -> MLOperand:
        outputs[name] = b.concat([b.input(f"past_{name}", (1, _HEADS, "past", size)), new], 2)
        return outputs[name]

    x = b.gather(layers.weight(_VOCABULARY, _WIDTH, terms=1), b.input("token", (1, 1), "int64"))
    outputs["logits"] = layers.dense(layers.normalized(layers.block(x, extend)), _VOCABULARY)
    steps = [
        {
            "token": np.array([[past]], np.int64),
            **{f"past_{n}": layers.noise(1, _HEADS, past, size) for n in ("keys", "values")},
        }
        for past in (31, 32)
    ]
    return b.build(outputs), steps


NETWORKS = {"convolutional": _convolutional, "transformer": _transformer, "decoder": _decoder}


def check_network(name: str, backend: str, options: Mapping[str, Any]) -> NetworkResult:
    """`options` are those of `create_context`."""
    with (
        create_context(backend="reference") as exact,
        create_context(backend=backend, **options) as context,
        warnings.catch_warnings(action="ignore", category=FallbackWarning),
    ):
        graph, steps = NETWORKS[name](_Layers(MLGraphBuilder(exact)))
        checks = [BackendCheck(Baseline(graph, feeds, None, None), backend, options, False).run() for feeds in steps]
        if mismatch := next((found.mismatch for found in checks if found.mismatch), None):
            return NetworkResult(name, "wrong", " ".join(str(mismatch).split()))
        if skipped := next((found for found in checks if found.status != "ok"), None):
            return NetworkResult(name, "elsewhere", skipped.note)
        start = time.perf_counter()
        copy, run = again_on(graph, steps[-1], context)
        run()
        build, median = time.perf_counter() - start, median_seconds(run, _SECONDS_TIMED)
        sites, device = [site for _, site in copy.placement._sites if site.backend], context._candidates.first.device
    # A runtime that places operators by itself may not say where.
    there = any(site.kind is not Kind.FALLBACK and site.device in (device, None) for site in sites)
    moved = dict.fromkeys(site.reason for site in sites if site.kind is Kind.FALLBACK or site.device != device)
    ran_on = Counter(f"{site.backend} {site.device or 'unknown'} {site.data_type}" for site in sites)
    error = max(found.largest_error or 0 for found in checks)
    return NetworkResult(
        name, "ok" if there else "elsewhere", "; ".join(moved) or None, error, dict(ran_on), build, median
    )
