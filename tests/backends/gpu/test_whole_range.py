import numpy as np
import pytest

import webnn_native as webnn

from ...helpers import assert_as_reference, floats, noise, run
from ..masked_rows import FILLERS, MASKED, VISIBLE, X
from .conftest import UNDER_WINE

pytestmark = [
    pytest.mark.filterwarnings("ignore::webnn_native.FallbackWarning"),
    pytest.mark.skipif(UNDER_WINE, reason="Wine cannot compile element-wise shaders for these sizes"),
]


@pytest.fixture
def forgiving(gpu_backend):
    with webnn.create_context(backend=gpu_backend, device="gpu") as context:
        yield context


def _written_out(b, x):
    centered = x - b.reduce_mean(x, axes=[1, 2], keep_dimensions=True)
    variance = b.reduce_mean(b.pow(centered, b.constant(2.0)), axes=[1, 2], keep_dimensions=True)
    return centered / b.sqrt(variance + 1e-5) * noise(4, 16) + noise(4, 16)


@pytest.mark.parametrize("write", [lambda b, x: b.layer_normalization(x), _written_out])
def test_layer_normalization_far_from_zero(forgiving, write):
    assert_as_reference(forgiving, write, noise(8, 4, 16) + np.float32(1e4), atol=0.01)


def test_zero_to_a_negative_power(forgiving):
    result = run(forgiving, lambda b, *x: b.pow(*x), floats([0, 0, 2, 0]), floats([-2, -0.5, -1, 3]))
    np.testing.assert_allclose(result, [np.inf, np.inf, 0.5, 0], rtol=1e-6)


# Unguarded, the softmax of minus infinity is NaN, for which a GPU may give 0.
_DEFINED = [(case, FILLERS[1]) for case in MASKED] + [
    (case, -np.inf) for case in MASKED if case not in ("attention", "hidden twice")
]


@pytest.mark.parametrize(("case", "filler"), _DEFINED)
def test_a_row_that_is_masked_whole(forgiving, case, filler):
    assert_as_reference(forgiving, lambda *given: MASKED[case](*given, filler), X, VISIBLE)


@pytest.mark.parametrize("bounds", [{}, {"min_value": -1}, {"min_value": -1, "max_value": 2}])
def test_clamp_keeps_nan(webgpu, bounds):
    x = floats([np.nan, -np.inf, -3, 0.5, 3, np.inf])
    expected = np.clip(x, bounds.get("min_value", -np.inf), bounds.get("max_value", np.inf))
    np.testing.assert_array_equal(run(webgpu(), lambda b, x: b.clamp(x, **bounds), x), expected)
