import functools

import pytest

import webnn_native as webnn


@functools.cache
def _reason_against(backend):
    try:
        webnn.create_context(backend=backend, device="gpu", fallback=False)
    except webnn.NotSupportedError as error:
        return str(error)
    return None


def needs_gpu(backend):
    if reason := _reason_against(backend):
        pytest.skip(reason)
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
def directml():
    return needs_gpu("directml")
