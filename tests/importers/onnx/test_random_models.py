"""A short run of the random models against ONNX Runtime."""

import pytest

from .random_models import check_seed


def test_random_models(context, tmp_path):
    pytest.importorskip("onnxruntime")
    assert sum(check_seed(seed, context, tmp_path) for seed in range(8)) > 20
