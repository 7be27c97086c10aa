"""Providers whose hardware is absent. A stand-in for the session keeps their makers' rules, and runs on the CPU."""

import concurrent.futures
import os
import sys
import threading
import types

import numpy as np
import pytest

import webnn_native as webnn
from webnn_native.backends import gpu
from webnn_native.backends.onnxruntime import memory, probed_table, providers, session, vendors
from webnn_native.cli import info
from webnn_native.errors import NotSupportedError
from webnn_native.ops.ir_builder import IRBuilder

from ...decoding.models import engine_of
from ...importers.checkpoint import files
from .graphs import assert_as_reference, built, noise, small_network

runtime = pytest.importorskip("onnxruntime")


class Machine:
    """`started` has the provider and options of each session that did start."""

    def __init__(self, monkeypatch):
        self.providers, self.started, self.has_cuda_libraries, self.is_preloaded = [], [], True, False
        self.on_run, self.rounds_inputs = lambda: None, False
        monkeypatch.setattr(runtime, "get_available_providers", lambda: [*self.providers, vendors.CPU])
        monkeypatch.setattr(runtime, "preload_dlls", self._preload)
        monkeypatch.setattr(session, "original_session_class", lambda: self._start)
        monkeypatch.setattr(providers, "has_nvidia_driver", lambda: True)
        monkeypatch.setattr(providers, "_accesses", {})

    def _preload(self):
        self.is_preloaded = self.has_cuda_libraries
        if not self.has_cuda_libraries:
            print("Failed to load libcublas.so.13: no such file")

    def _start(self, model, options, providers, **rest):
        if providers is None or providers == [vendors.CPU]:
            return runtime.InferenceSession(model, options, providers=providers, **rest)
        name, given = providers[0]
        if name == vendors.CUDA and not self.is_preloaded:
            raise RuntimeError("nodes are assigned to the CPU, but fallback to CPU EP has been explicitly disabled")
        if name == vendors.DIRECTML and given.get("disable_metacommands", "true") not in ("true", "True"):
            raise RuntimeError("The value for the key 'disable_metacommands' should be 'True' or 'False'")
        self.started.append((name, given))
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "0")
        real = runtime.InferenceSession(model, options, providers=[vendors.CPU], **rest)

        def run(names, feeds, *rest):
            self.on_run()
            if self.rounds_inputs:  # TF32 has as many digits as float16.
                feeds = {key: x.astype(np.float16).astype(x.dtype) for key, x in feeds.items()}
            return real.run(names, feeds, *rest)

        inner = types.SimpleNamespace(run=run, run_with_iobinding=real._sess.run_with_iobinding)
        return types.SimpleNamespace(_sess=inner, io_binding=real.io_binding)


@pytest.fixture
def machine(monkeypatch):
    caches = vendors.load_cuda_libraries, providers.why_not_cuda
    for cache in caches:
        cache.cache_clear()
    yield Machine(monkeypatch)
    for cache in caches:
        cache.cache_clear()


def _context(provider, device, precision=None, /, **options):
    given = {"provider": provider, "provider_options": options}
    return webnn.create_context(
        backend="onnxruntime", device=device, precision=precision, fallback=False, backend_options=given
    )


@pytest.mark.skipif(sys.platform != "linux", reason="Core ML or DirectML comes first")
def test_auto_finds_cuda_and_loads_its_libraries(machine):
    machine.providers = [vendors.CUDA]
    graph = assert_as_reference(webnn.create_context(), small_network, x=noise(1, 3, 8, 8))
    assert {record.device for record in graph.placement} == {"gpu"}
    assert machine.started[-1] == (vendors.CUDA, {"use_tf32": "0", "cudnn_conv_algo_search": "HEURISTIC"})


@pytest.mark.skipif(session.is_old_release(), reason="it gets no attention with a cache")
@pytest.mark.parametrize(("precision", "error"), [("exact", 1e-5), ("float16", 0.02), ("int8", 0.06)])
def test_a_decoder_on_cuda(machine, monkeypatch, tmp_path, precision, error):
    machine.providers, machine.is_preloaded = [vendors.CUDA], True
    monkeypatch.setitem(vendors._TRAITS, vendors.CUDA, vendors.traits_of(vendors.CUDA)._replace(memory=None))
    path = files.write_folder(tmp_path / "model")
    decoder = webnn.Decoder(webnn.load(path, _context("CUDA", "gpu", precision)), max_length=40)
    decoder.feed(files.IDS[:20]), decoder.feed(files.IDS[20:-1])
    expected = files.last_logits(webnn.load(path, webnn.create_context(backend="reference")))
    np.testing.assert_allclose(decoder.feed(files.IDS[-1:]), expected, atol=error * np.abs(expected).max())
    assert engine_of(decoder).step.writer.name == "KERNEL"


@pytest.mark.skipif(session.is_old_release(), reason="it gets no attention with a cache")
@pytest.mark.parametrize("settings", [{}, {"model_type": "mistral", "sliding_window": 6}])
def test_cuda_scatters_into_a_float32_cache_that_is_its_own_input(machine, monkeypatch, tmp_path, settings):
    """Here the host stands in for its memory, which keeps the bindings real."""

    def copied(self, array, handle):  # From host to host the runtime would only borrow it.
        return memory.DeviceValue(
            runtime.OrtValue.ortvalue_from_numpy(array.copy()), array.dtype.name, self, self._access
        )

    monkeypatch.setattr(memory.ProviderMemory, "upload", copied)
    machine.providers, machine.is_preloaded = [vendors.CUDA], True
    monkeypatch.setitem(vendors._TRAITS, vendors.CUDA, vendors.traits_of(vendors.CUDA)._replace(memory="cpu"))
    path, results = files.write_folder(tmp_path / "model", **settings), []
    for context in webnn.create_context(backend="reference"), _context("CUDA", "gpu", enable_cuda_graph=False):
        decoder = webnn.Decoder(webnn.load(path, context), max_length=40)
        logits = [decoder.feed(ids).copy() for ids in (files.IDS[:20], [1], [2])]
        decoder.reset(11)
        results.append([*logits, *(decoder.feed(ids).copy() for ids in ([3, 4, 5], [6]))])
    np.testing.assert_allclose(*results, atol=1e-4)
    cache = engine_of(decoder)._cache.buffers(range(1)).values()
    handles = [buffer.on(buffer.device) for buffer in cache]
    decoder.feed([7])
    assert handles == [buffer.on(buffer.device) for buffer in cache]


@pytest.fixture
def tensorrt(machine, monkeypatch):
    machine.providers = [vendors.TENSORRT]
    monkeypatch.setattr(os, "environ", {key: value for key, value in os.environ.items() if key != vendors.TF32_SWITCH})
    return machine


@pytest.mark.parametrize(("precision", "switch"), [(None, "0"), ("float16", None)])
def test_tensorrt_has_tf32_only_with_permission(tensorrt, precision, switch):
    _context("TensorRT", "gpu", precision)
    assert os.environ.get(vendors.TF32_SWITCH) == switch


def test_tensorrt_is_refused_if_it_rounds_all_the_same(tensorrt):
    tensorrt.rounds_inputs = True
    with pytest.raises(webnn.NotSupportedError, match="NVIDIA_TF32_OVERRIDE=0"):
        _context("TensorRT", "gpu")
    _context("TensorRT", "gpu", "float16")


def test_cuda_serves_dynamic_dimensions_from_one_session(machine):
    machine.providers = [vendors.CUDA]
    b = webnn.MLGraphBuilder(context := _context("CUDA", "gpu"))
    x = b.input("x", ["rows", "columns"])
    graph = b.build({"y": b.reshape(b.neg(x), x.shape[::-1])})
    machine.started.clear()
    for given in noise(2, 3), noise(5, 4):
        np.testing.assert_array_equal(context.compute(graph, {"x": given})["y"], -given.reshape(given.shape[::-1]))
    assert not machine.started


def test_without_the_driver_cuda_is_not_even_tried(machine, monkeypatch):
    machine.providers = [vendors.CUDA]
    monkeypatch.setattr(providers, "has_nvidia_driver", lambda: False)
    webnn.create_context(backend="onnxruntime")
    assert not machine.is_preloaded
    machine.has_cuda_libraries = False
    with pytest.raises(webnn.NotSupportedError, match="driver is not installed"):
        _context("CUDA", "gpu")


def test_missing_cuda_libraries_are_named(machine, capsys):
    machine.providers, machine.has_cuda_libraries = [vendors.CUDA], False
    with pytest.raises(webnn.NotSupportedError, match=r"libcublas.*onnxruntime-gpu\[cuda,cudnn\]"):
        _context("cuda", "gpu")
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize(("provider", "overlap"), [("CUDA", True), ("Dml", False)])
def test_runs_overlap_unless_the_sessions_share_a_queue(machine, provider, overlap):
    machine.providers = [vendors.full_name(provider)]
    context = _context(provider, "gpu")
    graphs = [built(context, lambda b, x: b.neg(x), x=noise(3)) for _ in range(2)]
    both_inside = threading.Barrier(2, timeout=60 if overlap else 0.2)
    machine.on_run = both_inside.wait
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        runs = [pool.submit(context.compute, graph, {"x": noise(3)}) for graph in graphs]
    assert [run.exception() is None for run in runs] == [overlap] * 2


@pytest.mark.parametrize(
    ("device", "given", "passed", "data_type"),
    [
        ("cpu", {}, ("CPU", "FP32"), "float32"),
        ("gpu", {}, ("GPU", "FP32"), "float32"),
        ("npu", {}, ("NPU", "FP16"), "float16"),
        ("gpu", {"device_type": "GPU.1", "precision": "FP16"}, ("GPU.1", "FP16"), "float16"),
    ],
)
def test_openvino_runs_where_and_how_the_placement_says(machine, device, given, passed, data_type):
    machine.providers = [vendors.OPENVINO]
    (record,) = built(_context("OpenVINO", device, **given), lambda b, x: b.neg(x), x=noise(3)).placement
    assert (record.device, record.data_type) == (device, data_type)
    assert machine.started[-1][1] == dict(zip(("device_type", "precision"), passed))


def test_openvino_is_refused_where_the_placement_would_be_false(machine):
    machine.providers = [vendors.OPENVINO]
    with pytest.raises(webnn.NotSupportedError, match="runs on the CPU"):
        _context("OpenVINO", "gpu", device_type="CPU")
    with pytest.raises(webnn.NotSupportedError, match="only in float16"):
        _context("OpenVINO", "npu", "exact")


@pytest.mark.parametrize(("provider", "text"), [("Dml", "true"), ("CUDA", "1")])
def test_a_boolean_option_is_spelt_as_the_provider_reads_it(machine, provider, text):
    machine.providers = [vendors.full_name(provider)]
    _context(provider, "gpu", disable_metacommands=True)
    assert machine.started[-1][1]["disable_metacommands"] == text


def test_directml_itself_takes_a_boolean(directml):
    assert_as_reference(_context("Dml", "gpu", device_id=0, disable_metacommands=True), lambda b, x: -x, x=noise(3))


@pytest.mark.parametrize(("given", "device"), [({}, "npu"), ({"backend_type": "gpu"}, "gpu")])
def test_qnn_is_a_plug_in_that_takes_the_name_it_is_registered_under(monkeypatch, tmp_path, given, device):
    library, records, chosen = tmp_path / "onnxruntime_providers_qnn.dll", [], []

    def register(name, path):
        for kind in ("GPU", "NPU", "CPU"):
            hardware = types.SimpleNamespace(type=types.SimpleNamespace(name=kind))
            records.append(types.SimpleNamespace(ep_name=name, ep_metadata={"library_path": path}, device=hardware))

    monkeypatch.setitem(sys.modules, "onnxruntime_qnn", types.SimpleNamespace(get_library_path=lambda: library))
    monkeypatch.setattr(runtime, "register_execution_provider_library", register)
    monkeypatch.setattr(runtime, "get_ep_devices", lambda: records)
    monkeypatch.setattr(providers, "_start", lambda name, options, record, _: chosen.append((options, record)))
    context = _context("QNN", None, **given)
    options, record = chosen[-1]
    assert (record.ep_name, record.device.type.name.lower()) == (vendors.QNN, device)
    assert options["backend_type"] == given.get("backend_type", "htp")
    assert options["offload_graph_io_quantization"] == "0" and not context._candidates.first.proven


def test_qnn_itself():
    """Without a Snapdragon, its library for the NPU is a simulator on the CPU."""
    pytest.importorskip("onnxruntime_qnn")
    graph = built(context := _context("QNN", None), small_network, x=(x := noise(1, 3, 8, 8)))
    reference = webnn.create_context(backend="reference")
    expected = reference.compute(built(reference, small_network, x=x), {"x": x})["y"]
    np.testing.assert_allclose(context.compute(graph, {"x": x})["y"], expected, atol=0.05)


def test_info_gives_the_install_commands(monkeypatch):
    assert not info._clashes({"onnxruntime": "1.32.0", "onnxruntime-qnn": "2.7.0"})
    assert "pip uninstall" in info._clashes({"onnxruntime": "1.23.0", "onnxruntime-qnn": "1.23.0"})[0]
    monkeypatch.setattr(info, "has_nvidia_driver", lambda: True)
    monkeypatch.setattr(info.platform, "processor", lambda: "ARMv8 (64-bit) Family 8, Qualcomm Technologies Inc")
    cuda, qnn = info._providers_to_install({"onnxruntime": "1.32.0"})
    assert cuda.endswith('pip install "onnxruntime-gpu[cuda,cudnn]"') and qnn.endswith("pip install onnxruntime-qnn")


@pytest.mark.parametrize(
    ("op", "unlike"),
    [
        ("conv2d", {"padding": [1, 1, 1, 1]}),
        ("conv2d", {"dilations": [2, 2]}),
        ("conv2d", {"strides": [2, 2]}),
        ("lstm", {"activations": ["relu", "relu", "relu"]}),
    ],
)
def test_one_trial_decides_only_for_nodes_that_are_alike(op, unlike):
    def node(options):
        b = IRBuilder()
        if op == "conv2d":
            result = b.conv2d(b.input("x", [1, 1, 8, 8]), b.constant(noise(1, 1, 3, 3)), **options)
        else:
            result = b.lstm(b.input("x", [1, 1, 1]), *[b.constant(noise(1, 4, 1))] * 2, 1, 1, **options)[0]
        return b.finish({"y": result}).nodes[0]

    def compile(graph):
        tried.append(graph)
        if len(tried) > 1:
            raise NotSupportedError

    tried = []
    support = probed_table.probed_target(compile).kernels[op]
    assert [support.covers(node(options)) for options in ({}, {}, unlike)] == [True, True, False]


@pytest.mark.parametrize(
    ("system", "processor", "vendor", "proven"),
    [
        ("linux", "x86_64", 0x10DE, True),
        ("linux", "x86_64", 0x1002, False),
        ("linux", "aarch64", 0x14E4, False),
        ("darwin", "arm64", 0, False),
        ("win32", "AMD64", 0x10DE, False),
    ],
)
def test_webgpu_is_trusted_only_where_it_has_run(monkeypatch, system, processor, vendor, proven):
    monkeypatch.setattr(gpu, "sys", types.SimpleNamespace(platform=system))
    monkeypatch.setattr(gpu.platform, "machine", lambda: processor)
    monkeypatch.setattr(gpu, "_gpus", lambda: [gpu.Gpu(vendor, False)])
    assert gpu.webgpu_is_proven() == proven


def test_windows_is_asked_for_direct3d_and_not_for_vulkan(monkeypatch):
    monkeypatch.setattr(gpu, "sys", types.SimpleNamespace(platform="win32"))
    monkeypatch.setattr(gpu, "_vulkan_gpus", list)
    monkeypatch.delenv(gpu.ALLOW_SOFTWARE, raising=False)
    monkeypatch.setattr(gpu, "_direct3d_gpus", lambda: [gpu.Gpu(0x5143, False), gpu.Gpu(0x1414, True)])
    assert gpu.why_no_gpu() is None
    monkeypatch.setattr(gpu, "_direct3d_gpus", lambda: [gpu.Gpu(0x1414, True)])
    assert "only Direct3D 12 device is a software one" in gpu.why_no_gpu()


def test_direct3d_lists_the_adapter_that_directml_uses(directml):
    backend = webnn.create_context(backend=directml)._candidates.first
    assert gpu.why_no_gpu() is None and gpu.only_software_gpu() == backend.is_software
