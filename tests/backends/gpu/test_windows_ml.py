"""The providers that Windows manages. Stand-ins take the place of its catalogue and of their libraries."""

import enum
import sys
import types
from pathlib import Path

import pytest

import webnn_native as webnn
from webnn_native.backends.onnxruntime import providers, session, vendors, windows_ml
from webnn_native.cli import main

from .graphs import assert_as_reference, built, noise, small_network

runtime = pytest.importorskip("onnxruntime")
State = enum.IntEnum("State", ["Ready", "NotReady", "NotPresent"], start=0)
Certification = enum.IntEnum("Certification", ["Unknown", "Certified", "Uncertified"], start=0)


class Entry:
    """`fault` is the step that fails: "ready", "load", "start" or "answer"."""

    def __init__(self, name, devices, state=State.NotReady, fault=None, certification=Certification.Certified):
        self.name, self.devices, self.fault = name + vendors.SUFFIX, devices.split(), fault
        self.ready_state, self.certification, self.downloads = state, certification, 0

    @property
    def library_path(self):
        return str(Path(self.name + ".dll").resolve()) if self.ready_state is State.Ready else ""

    def ensure_ready(self):
        if self.fault == "ready":
            raise OSError("0x80073CF9")
        self.downloads += self.ready_state is State.NotPresent
        self.ready_state = State.Ready


class Windows:
    def __init__(self, monkeypatch):
        self.entries, self.records, self.started, self._chosen = [], [], [], {}
        self.module = types.SimpleNamespace(EpCatalog=lambda: types.SimpleNamespace(find_all_providers=self._all))
        monkeypatch.setitem(sys.modules, "windowsml", self.module)
        monkeypatch.setattr(runtime, "register_execution_provider_library", self._register)
        monkeypatch.setattr(runtime, "unregister_execution_provider_library", lambda name: None)
        monkeypatch.setattr(runtime, "get_ep_devices", lambda: self.records)
        monkeypatch.setattr(runtime.SessionOptions, "add_provider_for_devices", lambda *given: self._choose(*given))
        monkeypatch.setattr(session, "original_session_class", lambda: self._start)
        monkeypatch.setattr(providers, "has_nvidia_driver", lambda: False)
        monkeypatch.setattr(providers, "why_no_gpu", lambda: "there is no other GPU")

    def _all(self):
        return self.entries

    def _register(self, name, library):
        (entry,) = (entry for entry in self.entries if entry.library_path == library)
        if entry.fault == "load":
            raise RuntimeError(f'Error loading "{library}" (Error 193: "%1 ist keine zulässige Win32-Anwendung.")')
        for kind in entry.devices:
            device = types.SimpleNamespace(type=types.SimpleNamespace(name=kind.upper()))
            own = {"ep_name": name, "ep_metadata": {"library_path": library}, "ep_options": {}}
            self.records.append(types.SimpleNamespace(device=device, entry=entry, **own))

    def _choose(self, options, records, given):
        self._chosen[id(options)] = records[0]

    def _start(self, model, options, providers, **rest):
        if providers is not None:
            return runtime.InferenceSession(model, options, providers=providers, **rest)
        record = self._chosen.pop(id(options))
        if record.entry.fault == "start":
            raise RuntimeError("the driver is too old")
        self.started.append((record.ep_name.removesuffix(vendors.SUFFIX), record.device.type.name))
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "0")
        real, shift = runtime.InferenceSession(model, options, providers=[vendors.CPU], **rest), record.entry.fault
        run = real._sess.run if shift != "answer" else lambda *given: [y + 9 for y in real._sess.run(*given)]
        return types.SimpleNamespace(_sess=types.SimpleNamespace(run=run))


@pytest.fixture
def windows(monkeypatch):
    windows_ml.catalog.cache_clear()
    yield Windows(monkeypatch)
    windows_ml.catalog.cache_clear()


def _context(device="npu", **options):
    return webnn.create_context(backend="onnxruntime", device=device, fallback=False, **options)


@pytest.mark.parametrize("device", ["npu", "gpu"])
def test_the_first_that_has_the_device_and_starts_is_used(windows, device):
    windows.entries = [
        absent := Entry("VitisAI", "npu", State.NotPresent),
        Entry("Other", "npu gpu", certification=Certification.Uncertified),
        Entry("QNN", "npu gpu", fault="start"),
        Entry("OpenVINO", "cpu gpu npu"),
    ]
    graph = assert_as_reference(_context(device), small_network, x=noise(1, 3, 8, 8))
    assert {record.device for record in graph.placement} == {device}
    assert set(windows.started) == {("OpenVINO", device.upper())} and not absent.downloads


def test_one_can_be_named(windows):
    windows.entries = [Entry("OpenVINO", "npu"), Entry("QNN", "npu"), Entry("VitisAI", "npu", State.NotPresent)]
    _context(backend_options={"provider": "QNN"})
    assert set(windows.started) == {("QNN", "NPU")}
    with pytest.raises(webnn.NotSupportedError, match="VitisAI: not downloaded"):
        _context(backend_options={"provider": "VitisAI"})


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        (None, "no provider for this machine"),
        (Entry("QNN", "npu", State.NotPresent), "not downloaded; get it with: webnn-native info --download-providers"),
        (Entry("QNN", "npu", fault="ready"), r"could not make it ready \(0x80073CF9"),
        (Entry("QNN", "npu", fault="load"), "built for another processor than this Python"),
        (Entry("QNN", "npu", fault="start"), "the driver is too old"),
        (Entry("QNN", ""), "it found no device"),
        (Entry("MIGraphX", "gpu"), "MIGraphX: ready for the GPU"),
    ],
)
def test_each_outcome_is_explained(windows, entry, message):
    windows.entries = [entry] if entry else []
    with pytest.raises(webnn.NotSupportedError, match=message):
        _context()
    assert not (entry and entry.downloads)


def test_a_catalogue_that_does_not_open(windows):
    def fail():
        raise OSError("0x80040154")

    windows.module.EpCatalog = fail
    with pytest.raises(webnn.NotSupportedError, match="needs Windows 11 24H2"):
        _context()


def test_auto_checks_the_first_answer(windows):
    windows.entries, x = [Entry("OpenVINO", "npu", fault="answer")], noise(4)
    context = webnn.create_context(device="npu")
    graph = built(context, lambda b, x: b.abs(x), x=x)
    with pytest.warns(webnn.FallbackWarning, match="gave another answer"):
        assert (context.compute(graph, {"x": x})["y"] == abs(x)).all()
    assert graph.placement[0].device == "cpu"


def test_info_downloads_only_when_asked(windows, capsys):
    windows.entries = [entry := Entry("OpenVINO", "gpu npu", State.NotPresent)]
    assert main(["info"]) == 0 and not entry.downloads
    assert "Windows ML: OpenVINO: not downloaded; get it with" in capsys.readouterr().out
    assert main(["info", "--download-providers"]) == 0 and entry.downloads == 1
    assert "Windows ML: OpenVINO: ready for the GPU and NPU" in capsys.readouterr().out


def test_a_download_that_fails_says_which(windows, capsys):
    windows.entries = [Entry("QNN", "npu", State.NotPresent, "ready"), other := Entry("Other", "gpu", State.NotPresent)]
    assert main(["info", "--download-providers"]) != 0 and other.downloads == 1
    assert "could not install QNNExecutionProvider: 0x80073CF9" in capsys.readouterr().err
