import collections
import ctypes
import functools
import importlib.util
import sys

import pytest

import webnn_native as webnn
from webnn_native.backends.gpu import software_allowed, why_no_gpu
from webnn_native.backends.onnxruntime import directml as dml
from webnn_native.backends.onnxruntime.binding import Binding
from webnn_native.backends.onnxruntime.memory import ProviderMemory
from webnn_native.backends.onnxruntime.session import import_runtime

from ...helpers import require_installed

UNDER_WINE = sys.platform == "win32" and hasattr(ctypes.windll.ntdll, "wine_get_version")


def needs_gpu(backend):
    """Skips only if the runtime or the device is absent. One that is there and does not work fails the test."""
    require_installed("onnxruntime" if backend == "directml" else backend)
    if backend == "directml":
        if sys.platform != "win32" or dml.DIRECTML not in import_runtime().get_available_providers():
            pytest.skip("onnxruntime-directml is not installed")
        if not any(software_allowed() or not adapter.is_software for adapter in dml._adapters()):
            pytest.skip("there is no Direct3D 12 adapter")
        return backend
    if backend == "onnxruntime" and importlib.util.find_spec("onnxruntime_ep_webgpu") is None:
        pytest.skip("onnxruntime-ep-webgpu is not installed")
    if reason := why_no_gpu():
        pytest.skip(reason)
    if UNDER_WINE:
        pytest.skip("WebGPU cannot make a device without shared fences, which Wine's Direct3D 12 lacks")
    return backend


@pytest.fixture(params=["directml", "onnxruntime", "tflite"])
def gpu_backend(request):
    """The name of each backend that has a GPU here. `.ci/vulkan` and `.ci/windows` provide software ones."""
    return needs_gpu(request.param)


@pytest.fixture
def gpu(gpu_backend):
    with webnn.create_context(backend=gpu_backend, device="gpu", fallback=False) as context:
        yield context


@pytest.fixture
def webgpu_library():
    needs_gpu("onnxruntime")
    return pytest.importorskip("onnxruntime_ep_webgpu").get_library_path()


@pytest.fixture
def webgpu():
    """Makes contexts on ONNX Runtime's WebGPU provider."""
    return functools.partial(webnn.create_context, backend=needs_gpu("onnxruntime"), device="gpu", fallback=False)


@pytest.fixture
def calls(monkeypatch):
    """Counts the copies to and from a provider's memory, and the replays."""
    counts = collections.Counter()
    for kind, name in (ProviderMemory, "upload"), (ProviderMemory, "download"), (Binding, "run_again"):
        real = getattr(kind, name)
        monkeypatch.setattr(kind, name, lambda *given, name=name, real=real: counts.update([name]) or real(*given))
    return counts


@pytest.fixture
def directml():
    return needs_gpu("directml")
