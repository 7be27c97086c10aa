"""Wine lists a Direct3D 12 adapter on which WebGPU cannot start, as an outdated driver would."""

import pytest

import webnn_native as webnn

from .conftest import UNDER_WINE
from .graphs import assert_as_reference, noise, small_network

pytestmark = pytest.mark.skipif(not UNDER_WINE, reason="needs Wine's Direct3D 12")


def test_without_fallback_the_context_is_refused():
    with pytest.raises(webnn.NotSupportedError, match="a trial on the GPU failed"):
        webnn.create_context(backend="tflite", device="gpu", fallback=False)


def test_with_fallback_the_cpu_takes_over_and_says_so():
    context = webnn.create_context(backend="tflite", device="gpu")
    with pytest.warns(webnn.FallbackWarning, match="a trial on the GPU failed"):
        graph = assert_as_reference(context, small_network, x=noise(1, 3, 8, 8))
    assert {record.device for record in graph.placement} == {"cpu"}
