"""Providers named in `backend_options`. The WebGPU plug-in stands in for a vendor's."""

import functools

import numpy as np
import pytest

import webnn_native as webnn
from webnn_native.backends.onnxruntime import backend as runtime
from webnn_native.backends.onnxruntime.probed_table import probed_target

from .graphs import assert_as_reference, built, noise, small_network

pytest.importorskip("onnxruntime")


def _context(device=None, fallback=False, **options):
    return webnn.create_context(backend="onnxruntime", device=device, fallback=fallback, backend_options=options)


@pytest.mark.parametrize("name", ["CPU", "cpu", "CPUExecutionProvider"])
def test_a_built_in_provider_by_name(name):
    graph = assert_as_reference(_context(provider=name), small_network, x=noise(1, 3, 8, 8))
    assert {record.device for record in graph.placement} == {"cpu"}


@pytest.mark.parametrize("fallback", [False, True])
def test_a_missing_provider_is_never_replaced_by_the_cpu(fallback):
    with pytest.raises(webnn.NotSupportedError, match=r"Abacus is not in .*CPUExecutionProvider"):
        _context("gpu", fallback, provider="Abacus")


def test_a_library_that_does_not_load(tmp_path):
    (tmp_path / "empty.so").touch()
    for name in ("empty.so", "absent.so"):
        with pytest.raises(webnn.NotSupportedError, match=f"cannot load the provider library .*{name}"):
            _context(provider_library=tmp_path / name)


@pytest.mark.parametrize("options", [{"provider": 3}, {"provider_library": 3}, {"provider_options": "a=b"}, {"ep": ""}])
def test_options_of_the_wrong_kind(options):
    with pytest.raises(TypeError, match=next(iter(options))):
        _context(**options)


def test_an_npu_needs_a_provider():
    with pytest.raises(webnn.NotSupportedError, match="vendor's provider"):
        _context("npu")


def test_a_provider_from_a_library(webgpu_library):
    context = _context(provider_library=webgpu_library, provider_options={"preferredLayout": "NCHW"})
    graph = assert_as_reference(context, small_network, x=noise(1, 3, 8, 8))
    assert {record.device for record in graph.placement} == {"gpu"}
    with pytest.raises(webnn.NotSupportedError, match="runs on the GPU"):
        _context("npu", provider_library=webgpu_library)
    with pytest.raises(webnn.NotSupportedError, match="preferred"):
        _context("gpu", provider_library=webgpu_library, provider_options={"preferredLayout": "sideways"})


@pytest.fixture
def unknown_provider(webgpu_library, monkeypatch):
    """WebGPU, treated as a provider that has no table. Returns the graphs that have been tried on it."""
    tried = []

    def table_of(backend, provider):
        return probed_target(lambda graph: (tried.append(graph), provider.compile(graph, backend.settings)))

    monkeypatch.setattr(runtime.OnnxRuntimeBackend, "_provider_target", table_of)
    return functools.partial(_context, "gpu", provider_library=webgpu_library), tried


def test_what_an_unknown_provider_lacks_is_decomposed(unknown_provider):
    make_context, tried = unknown_provider
    graph = assert_as_reference(make_context(), lambda b, x: b.softsign(b.softsign(b.softsign(x))), x=noise(5))
    assert {(record.device, record.reason) for record in graph.placement} == {("gpu", "decomposed into abs, add, div")}
    assert sum(graph.nodes[0].op == "softsign" for graph in tried) == 1


def test_or_else_falls_back_alone(unknown_provider):
    make_context, _ = unknown_provider

    def write(b, x):
        return b.neg(b.round_even(b.abs(x)))

    with pytest.warns(webnn.FallbackWarning, match="round_even"):
        graph = assert_as_reference(make_context(fallback=True), write, x=noise(5) * 9)
    assert [record.device for record in graph.placement] == ["gpu", "cpu", "gpu"]
    with pytest.raises(webnn.NotSupportedError, match="round_even"):
        built(make_context(), write, x=np.zeros(5, np.float32))
