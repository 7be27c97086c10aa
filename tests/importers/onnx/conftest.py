import warnings

import pytest

import webnn_native as webnn

from .models import assert_matches_baseline, one_node


@pytest.fixture
def context(backend):
    """With fallback, as users have it: what a backend lacks is tested elsewhere."""
    with warnings.catch_warnings(), webnn.create_context(backend=backend, device="cpu", threads=1) as made:
        warnings.simplefilter("ignore", webnn.FallbackWarning)
        yield made


@pytest.fixture
def reference():
    return webnn.create_context(backend="reference")


@pytest.fixture
def check(context, tmp_path):
    """Compare a model of one node with ONNX Runtime."""

    def compare(op, inputs, atol=2e-5, **options):
        return assert_matches_baseline(context, *one_node(tmp_path, op, inputs, **options), atol=atol)

    return compare
