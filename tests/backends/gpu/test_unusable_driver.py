"""Wine lists a Direct3D 12 adapter on which WebGPU cannot start, as an outdated driver would."""

import pytest

import webnn_native as webnn

from .conftest import UNDER_WINE

pytestmark = pytest.mark.skipif(not UNDER_WINE, reason="needs Wine's Direct3D 12")


def test_without_fallback_the_context_is_refused():
    with pytest.raises(webnn.NotSupportedError, match="a trial on the GPU failed"):
        webnn.create_context(backend="tflite", device="gpu", fallback=False)


def test_with_fallback_the_cpu_takes_over_and_says_so():
    with pytest.warns(webnn.FallbackWarning, match="a trial on the GPU failed"):
        context = webnn.create_context(backend="tflite", device="gpu")
    assert context.device == "cpu"
