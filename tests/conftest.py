import pytest
from hypothesis import settings

import webnn_native as webnn
from webnn_native.compile import tracing
from webnn_native.passes.analysis.verifier import verify

from .helpers import require_installed

tracing.observers.append(verify)

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=60)
settings.register_profile("long", database=None, deadline=None, max_examples=5000)
settings.load_profile("seeded")


@pytest.fixture(params=["reference", "onnxruntime", "tflite"])
def backend(request):
    """The name of each CPU backend. Those that are not installed are skipped."""
    require_installed(request.param)
    return request.param


@pytest.fixture
def context(backend):
    with webnn.create_context(backend=backend, device="cpu", threads=2, fallback=False) as made:
        yield made
