"""Which context a list of providers gives."""

import pytest

import webnn_native as webnn
from webnn_native import InferenceSession
from webnn_native.backends.openvino import library
from webnn_native.backends.openvino.backend import OpenVinoBackend

from ..backends.coreml.simulation import Mac, simulated
from ..helpers import require_installed
from .test_session import CPU, FEED, Y, assert_all_same


def place_of(path, provider, **options):
    first = InferenceSession(path, providers=[(provider, options)]).model._context._candidates.first
    return first.name, first.device


def test_providers_and_threads_choose_the_context(ort, path):
    require_installed("tflite")
    (options := ort.SessionOptions()).intra_op_num_threads = 3
    with pytest.warns(webnn.FallbackWarning, match="CUDAExecutionProvider is not available.*as on Xnnpack"):
        session = InferenceSession(path, options, [("CUDAExecutionProvider", {}), "XnnpackExecutionProvider"])
    first = session.model._context._candidates.first
    assert (first.name, first.settings.threads) == ("tflite", 3)
    assert session.get_providers() == ["XnnpackExecutionProvider", *CPU]
    session.set_providers(["AzureExecutionProvider", *CPU], [{}, {}])
    assert session.model._context._candidates.first.name == "onnxruntime" and session.get_providers() == CPU
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    with pytest.raises(webnn.NotSupportedError, match="CUDA"):
        InferenceSession(path, options, ["CUDAExecutionProvider"])


@pytest.mark.filterwarnings("ignore::webnn_native.FallbackWarning")
@pytest.mark.parametrize(
    ("providers", "options"),
    [
        (CPU[0], None),
        (CPU, []),
        (CPU, [None]),
        ([3], None),
        (set(CPU), None),
        (["Unknown"], None),
        ([("DmlExecutionProvider", {"device_id": None})], None),
    ],
)
def test_forms_that_baseline_forgives_run_on_the_cpu(path, providers, options):
    session = InferenceSession(path, [], providers, options)
    assert_all_same(session.run(["y"], FEED), [Y])
    assert (session._providers, session._provider_options) == (CPU, {CPU[0]: {}})


def test_they_are_not_forgiven_without_fallback(path):
    with pytest.raises(ValueError, match="provider"):
        InferenceSession(path, providers=[3], enable_fallback=False)


@pytest.mark.parametrize(
    ("units", "device"), [("CPUOnly", "cpu"), ("CPUAndGPU", "gpu"), ("CPUAndNeuralEngine", "npu"), ("ALL", "gpu")]
)
def test_core_ml_gets_the_units_that_are_named(path, units, device):
    pytest.importorskip("coremltools")
    with simulated(Mac()):
        assert place_of(path, "CoreMLExecutionProvider", MLComputeUnits=units) == ("coreml", device)


@pytest.mark.parametrize(
    ("device_type", "wanted"),
    [
        ("CPU_FP32", "CPU"),
        ("NPU", "NPU"),
        ("GPU", "GPU.0"),
        ("GPU.1", "GPU.1"),
        ("AUTO:CPU,NPU", "CPU"),
        ("HETERO:GPU.1,NPU", "GPU.1"),
        ("AUTO:GPU.2,NPU", "NPU"),
    ],
)
def test_openvino_gets_the_device_that_is_named(path, monkeypatch, device_type, wanted):
    require_installed("openvino")

    def find_device(device, preference):  # A machine with an integrated GPU, a discrete one and an NPU.
        return device.upper() if device != "gpu" else "GPU.0" if preference == "low-power" else "GPU.1"

    monkeypatch.setattr(library, "find_device", find_device)
    monkeypatch.setattr(OpenVinoBackend, "missing", classmethod(lambda *_: None))
    session = InferenceSession(path, providers=[("OpenVINOExecutionProvider", {"device_type": device_type})])
    first = session.model._context._candidates.first
    assert (first.name, find_device(first.device, first.settings.power_preference)) == ("openvino", wanted)
