"""No test can unplug a GPU, so the runtime's calls are made to fail with the words that it has for that."""

import pytest

import webnn_native as webnn

from .graphs import built, noise

_REMOVED = "DmlCommandRecorder.cpp(342): Exception(2) tid(1a4) 887A0005 The GPU device instance has been suspended."
_LOSSES = [
    RuntimeError(_REMOVED),
    UnicodeDecodeError("utf-8", "tid(1a4) 887A0006 Die GPU reagiert nicht, ungültig".encode("cp1252"), 44, 45, "bad"),
    RuntimeError("Failed to map a buffer: [Device] is lost."),
    RuntimeError("CUDA failure 719: unspecified launch failure ; GPU=0"),
]


@pytest.fixture
def failing(gpu_backend, monkeypatch):
    if gpu_backend == "tflite":
        pytest.skip("LiteRT does not tell why a run failed")
    import onnxruntime

    def make_fail(method, error):
        def fail(*arguments, **options):
            raise error

        monkeypatch.setattr(onnxruntime.capi._pybind_state.InferenceSession, method, fail)

    return make_fail


def _negation(context):
    return built(context, lambda b, x: b.neg(x), x=noise(3))


@pytest.mark.parametrize("error", _LOSSES, ids=["removed", "hung, in German", "webgpu", "cuda"])
def test_a_loss_in_a_run_loses_the_context(gpu, failing, error):
    graph = _negation(gpu)
    failing("run", error)
    with pytest.raises(webnn.WebNNError, match="device was lost"):
        gpu.compute(graph, {"x": noise(3)})
    assert "device was lost" in gpu.lost
    with pytest.raises(webnn.InvalidStateError):
        gpu.compute(graph, {"x": noise(3)})
    with pytest.raises(webnn.InvalidStateError):
        gpu.create_tensor([1], "float32")


def test_a_loss_in_a_build_loses_the_context(gpu, failing):
    failing("__init__", RuntimeError(_REMOVED))
    with pytest.raises(webnn.WebNNError, match="887A0005"):
        _negation(gpu)
    assert "887A0005" in gpu.lost


def test_another_failure_leaves_the_context_usable(gpu, failing, monkeypatch):
    graph = _negation(gpu)
    failing("run", RuntimeError("8007000E Not enough memory resources are available to complete this operation."))
    with pytest.raises(webnn.OperationError, match="Not enough memory"):
        gpu.compute(graph, {"x": noise(3)})
    monkeypatch.undo()
    assert gpu.lost is None
    assert (gpu.compute(graph, {"x": noise(3)})["y"] == -noise(3)).all()
