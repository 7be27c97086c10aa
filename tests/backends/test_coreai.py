"""Core AI, on the CPU runtime in Apple's package. `pytest -k coreai` runs the tests of all backends on it too."""

import asyncio
import gc
import platform
import types

import numpy as np
import pytest

import webnn_native as webnn
from webnn_native.formats.coreai.library import runtime
from webnn_native.formats.coreai.lowerings import LOWERINGS
from webnn_native.formats.coreai.table import CORE_AI_TARGET

from ..decoding import models
from ..export.baselines import baseline
from ..export.test_dynamic_dimensions import REFERENCE, encoder, tokens
from ..helpers import assert_same, build, in_new_process, needs, noise, run

pytest.importorskip("coreai")


@pytest.fixture
def context():
    return needs("coreai", fallback=False)


def test_the_table_and_the_lowerings_agree():
    assert CORE_AI_TARGET.kernels.keys() - {"_cached_attention"} == LOWERINGS.keys()


@pytest.mark.parametrize("data_type", ["int64", "float32"])
def test_steps_are_not_merged(context, data_type):
    def there_and_back(b, x):
        return b.cast(b.cast(x, "int64" if data_type == "float32" else "float32"), data_type)

    def write(b, x):
        return b.concat(
            [x / 2 * 2, x * 3 / 2, x + 2**30 - 2**30, there_and_back(b, x * 2**26 + 1), there_and_back(b, x / 2)], 0
        )

    x = np.array([-3, 5, 100], data_type)
    assert_same(run(context, write, x), run(REFERENCE, write, x))


@pytest.mark.parametrize(
    ("other", "new_shape"),
    [(["length"], lambda batch, length: [1, length]), (["length", "batch"], lambda batch, length: [batch, length])],
)
def test_a_reshape_stays_before_its_sum(context, other, new_shape):
    b = webnn.MLGraphBuilder(context)
    x = b.input("x", ["batch", "length"])
    graph = b.build({"y": x + b.reshape(b.input("z", other), new_shape(*x.shape)) * 2})
    for sizes in ({"batch": 3, "length": 2}, {"batch": 1, "length": 4}):
        feeds = {"x": noise(*sizes.values()), "z": noise(*map(sizes.get, other), seed=1)}
        assert_same(context.compute(graph, feeds)["y"], feeds["x"] + feeds["z"].reshape(new_shape(**sizes)) * 2)


def test_indices_of_any_rank_are_scattered(context):
    found = run(
        context, lambda b, *given: b.scatter_nd(*given), np.zeros(3, np.int32), [[[2]], [[0]]], np.int32([[5], [7]])
    )
    assert_same(found, [7, 0, 5])


def test_int64_is_exact(context):
    assert_same(run(context, lambda b, x: x * x + 1, np.array([2**31 + 1])), [(2**31 + 1) ** 2 + 1])


def test_one_executable_serves_each_size_with_fused_forms(context):
    graph, reference = encoder(context), encoder()
    for feeds in (tokens(1, 1), tokens(3, 7)):
        np.testing.assert_allclose(
            context.compute(graph, feeds)["y"], REFERENCE.compute(reference, feeds)["y"], atol=1e-4
        )
    assert "attention" in str(graph.placement) and "each shape" not in str(graph.placement)


def test_an_asset_has_apples_composite_operators(tmp_path):
    encoder().export(tmp_path / "m.aimodel")
    stored = b"".join(file.read_bytes() for file in (tmp_path / "m.aimodel").iterdir())
    assert b"scaled_dot_product_attention" in stored and b"layer_norm" in stored and b".py" not in stored


@pytest.mark.parametrize(
    ("precision", "share", "allowed"), [("float16", 0.52, 5e-3), ("int8", 0.28, 0.02), ("int4", 0.22, 0.15)]
)
def test_lower_precisions(tmp_path, precision, share, allowed):
    """Apple's CPU runtime adds up a float16 matmul in float16."""
    weight, x = noise(512, 256), noise(3, 512)
    context = needs("coreai", precision=precision, fallback=False)
    graph, feeds = build(context, lambda b, x: x @ weight, x)
    graph.export(path := tmp_path / "m.aimodel")
    assert sum(file.stat().st_size for file in path.iterdir()) < share * weight.nbytes
    for found in (context.compute(graph, feeds)["y"], baseline(path, feeds)["y"]):
        assert 0 < np.linalg.norm(found - x @ weight) / np.linalg.norm(x @ weight) < allowed
    assert graph.placement[0].data_type == precision


@pytest.mark.parametrize("make", [models.written_out, models.from_genai])
def test_a_decoder_keeps_its_cache_as_state(context, tmp_path, make):
    path, ids = make(tmp_path), models.prompt(12)
    decoder, exact = (webnn.Decoder(webnn.load(path, each), max_length=100) for each in (context, REFERENCE))
    for part in (ids[:9], ids[9:10], ids[10:]):
        np.testing.assert_allclose(decoder.feed(part), exact.feed(part), atol=1e-4)
    cache = models.engine_of(decoder)._cache.buffers(range(1)).values()
    assert all(buffer.device is not None and buffer.host_memory() is None for buffer in cache)
    decoder.reset(4)
    models.assert_greedy(path, ids[:4], list(decoder.generate([], max_new_tokens=3)), None)


def test_it_runs_inside_an_event_loop_and_keeps_no_result(context):
    graph, feeds = build(context, lambda b, x: -x, noise(3))

    def results_alive():
        gc.collect()
        return sum(type(found) is dict and "y0" in found for found in gc.get_objects())

    async def computed():
        return [context.compute(graph, feeds)["y"] for _ in range(20)][-1]

    before = results_alive()
    assert_same(asyncio.run(computed()), -feeds["x0"])
    assert results_alive() <= before + 1


def test_a_program_is_quiet_and_exits_cleanly():
    code = """
        import os, numpy as np, webnn_native as webnn
        os.dup2(1, 2)
        context = webnn.create_context(backend="coreai", device="cpu")
        b = webnn.MLGraphBuilder(context)
        context.compute(b.build({"y": -b.input("x", [1])}), {"x": np.ones(1, np.float32)})
    """
    assert in_new_process(code) == ""


@pytest.mark.skipif(platform.system() == "Darwin", reason="the system's runtime is the real one")
class TestOffMacOS:
    def test_auto_and_fastest_leave_it_alone(self):
        for policy in ("auto", "fastest"):
            assert "coreai" not in {chain[0].name for chain in webnn.create_context(backend=policy)._candidates.chains}
        with pytest.raises(webnn.NotSupportedError, match="needs macOS 27"):
            webnn.create_context(backend="coreai", device="npu", fallback=False)

    @pytest.fixture
    def asked(self, monkeypatch, tmp_path):
        """As macOS 27 looks from Python, over the CPU runtime. Gives the compute unit that each load asks for."""
        from coreai.authoring import AIModelAsset

        asked, load = [], runtime.AIModel.load

        def specialized(path, options):
            asked.append(options)
            (compiled := tmp_path / f"{len(asked)}.aimodelx").mkdir()
            AIModelAsset.load(path)._write_odix(compiled)
            return load(compiled)

        kinds = types.SimpleNamespace(
            gpu=lambda: "GPU", neural_engine=lambda: "ANE", available_kinds=lambda: ["GPU", "ANE"]
        )
        options = types.SimpleNamespace(
            is_supported=lambda: True, cpu_only=lambda: "CPU", from_preferred_compute_unit_kind=str
        )
        monkeypatch.setattr(platform, "mac_ver", lambda: ("27.0", ("", "", ""), "arm64"))
        monkeypatch.setattr("platformdirs.user_cache_path", lambda *names, **options: tmp_path / "cache")
        for name, stand_in in (("ComputeUnitKind", kinds), ("SpecializationOptions", options)):
            monkeypatch.setitem(vars(runtime), name, stand_in)
        monkeypatch.setitem(vars(runtime), "AIModel", types.SimpleNamespace(load=specialized))
        return asked

    @pytest.mark.parametrize(
        ("device", "unit", "claimed"), [("cpu", "CPU", "cpu"), ("gpu", "GPU", None), ("npu", "ANE", None)]
    )
    def test_the_device_chooses_the_compute_unit(self, asked, device, unit, claimed):
        graph, _ = build(webnn.create_context(backend="coreai", device=device), lambda b, x: b.relu(x), noise(3))
        assert (asked, graph.placement[0].device) == ([unit], claimed)

    def test_auto_prefers_it_and_checks_its_first_answer(self, asked, monkeypatch):
        monkeypatch.setitem(LOWERINGS, "relu", LOWERINGS["identity"])
        context = webnn.create_context()
        graph, feeds = build(context, lambda b, x: b.relu(x), np.array([-1, 1], np.float32))
        assert graph.placement[0].backend == "coreai"
        with pytest.warns(webnn.FallbackWarning, match="coreai on the GPU.*another answer"):
            assert_same(context.compute(graph, feeds)["y"], [0, 1])

    def test_a_decoder_on_the_neural_engine_has_a_few_fixed_shapes(self, asked, tmp_path):
        path, ids = models.from_genai(tmp_path), models.prompt(19)
        context = webnn.create_context(backend="coreai", device="npu", fallback=False)
        found, exact = (
            webnn.Decoder(webnn.load(path, each), max_length=100).feed(ids) for each in (context, REFERENCE)
        )
        assert np.linalg.norm(found - exact) / np.linalg.norm(exact) < 0.02
        assert len(asked) == 2
