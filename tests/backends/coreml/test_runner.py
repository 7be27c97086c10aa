"""The real runner. Tests that take `mac` steer the simulation; those that take `core_ml` use Core ML on a Mac."""

import gc
import tempfile
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import webnn_native as webnn

from .running import build, on_core_ml, run
from .simulation import ON_A_MAC, Mac, simulated


def doubled(b, x):
    return b.add(x, x, label="twice")


X = np.array([[1, -2], [3, 4]], np.float32)


@pytest.mark.skipif(ON_A_MAC, reason="this is macOS")
def test_off_macos_the_error_points_to_export():
    with pytest.raises(webnn.NotSupportedError, match=r"needs macOS.*export"):
        webnn.create_context(backend="coreml")


@pytest.mark.usefixtures("coremltools")
def test_an_old_macos_and_a_missing_device_are_named():
    with simulated(Mac(release="13.6")), pytest.raises(webnn.NotSupportedError, match=r"this is 13\.6"):
        on_core_ml()
    with simulated(Mac(devices=("cpu", "gpu"))), pytest.raises(webnn.NotSupportedError, match="no Neural Engine"):
        on_core_ml(device="npu")


@pytest.mark.parametrize(
    ("options", "units", "device", "data_type"),
    [
        ({"device": "cpu"}, "CPU_ONLY", "cpu", "float32"),
        ({"device": None, "accelerated": False}, "CPU_ONLY", "cpu", "float32"),
        ({"device": None}, "CPU_AND_GPU", "gpu", "float32"),
        ({"device": "gpu", "precision": "float16"}, "CPU_AND_GPU", "gpu", "float16"),
        ({"device": None, "power_preference": "low-power"}, "CPU_AND_NE", "npu", "float16"),
        ({"device": "npu", "precision": "exact"}, "CPU_AND_NE", "cpu", "float32"),
    ],
)
def test_compute_units_and_placement(mac, options, units, device, data_type):
    context = on_core_ml(**options)
    graph = build(context, lambda b, x: b.relu(doubled(b, x)), x=X)
    assert context.compute(graph, {"x": X})["y"].tolist() == [[2, 0], [6, 8]]
    assert mac.compute_units == [units]
    assert [(r.backend, r.device, r.data_type) for r in graph.placement] == [("coreml", device, data_type)] * 2
    assert ("chose the CPU" in graph.placement[0].reason) == (options.get("precision") == "exact")


@pytest.mark.usefixtures("coremltools")
def test_without_a_compute_plan_the_device_is_unknown():
    with simulated(Mac(release="14.2")):
        assert build(on_core_ml(device="gpu"), doubled, x=X).placement[0].device is None


@pytest.mark.parametrize("step", ["compile", "load", "predict"])
def test_a_failure_is_an_error(mac, step):
    mac.fails_to = step
    with pytest.raises(webnn.OperationError, match=f"Core ML.*told to fail to {step}"):
        run(on_core_ml(), doubled, x=X)


def test_auto_takes_the_next_backend_when_compiling_fails(mac):
    mac.fails_to = "compile"
    context = webnn.create_context()
    with pytest.warns(webnn.FallbackWarning, match="told to fail"):
        graph = build(context, doubled, x=X)
    assert graph.placement[0].backend != "coreml"
    assert np.array_equal(context.compute(graph, {"x": X})["y"], 2 * X)


def test_auto_checks_the_first_answer(mac):
    context = webnn.create_context()
    good, bad = (build(context, doubled, x=X) for _ in range(2))
    assert np.array_equal(context.compute(good, {"x": X})["y"], 2 * X)
    mac.tamper = lambda results: {name: array + 1 for name, array in results.items()}
    with pytest.warns(webnn.FallbackWarning, match="another answer"):
        assert np.array_equal(context.compute(bad, {"x": X})["y"], 2 * X)
    assert np.array_equal(context.compute(bad, {"x": X})["y"], 2 * X)
    assert (good.placement[0].backend, bad.placement[0].device) == ("coreml", "cpu")


def test_the_cache_is_by_content_and_precision(mac, tmp_path):
    def shifted(by, **options):
        context = on_core_ml(device="gpu", cache_dir=tmp_path, **options)
        graph = build(context, lambda b, x: x + np.full((2, 2), by), x=X)
        assert graph.placement[0].device == "gpu"
        return context.compute(graph, {"x": X})["y"][0, 0], mac.compilations

    assert [shifted(1), shifted(1), shifted(2), shifted(2, precision="float16")] == [(2, 1), (2, 1), (3, 2), (3, 3)]


def test_without_a_cache_dir_a_graph_keeps_its_path(mac, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    for _ in range(2):
        run(on_core_ml(), doubled, x=X)
        gc.collect()
    assert (mac.compilations, len(mac.loaded_paths), len(set(mac.loaded_paths))) == (1, 2, 1)
    assert not list(tmp_path.iterdir())


def test_the_plan_is_loaded_only_for_the_placement(mac):
    context = on_core_ml(device="gpu")
    graph = build(context, doubled, x=X)
    context.compute(graph, {"x": X})
    assert mac.plans == 0
    assert ([graph.placement[0].device for _ in range(2)], mac.plans) == (["gpu"] * 2, 1)


@pytest.mark.parametrize("data_type", ["float32", "float16", "int64"])
def test_inputs_outlive_core_mls_hold_on_them_and_no_more(mac, data_type):
    run(on_core_ml(), doubled, x=X.astype(data_type))
    fed = weakref.ref(mac.lingering[0])
    gc.collect()
    run(on_core_ml(), doubled, x=X)  # Each new input frees the arrays that nothing holds.
    mac.let_go_of_inputs()
    run(on_core_ml(), doubled, x=X)
    assert fed() is None


def test_builds_in_other_threads_leave_a_running_graph_alone(mac):
    context = on_core_ml(device="gpu")
    running = build(context, doubled, x=X)
    with ThreadPoolExecutor(3) as pool:
        building = [pool.submit(run, context, lambda b, x, n=n: x + n % 3, x=X) for n in range(6)]
        for _ in range(20):
            assert np.array_equal(context.compute(running, {"x": X})["y"], 2 * X)
    assert [future.result()[0, 0] for future in building] == [1, 2, 3] * 2


@pytest.mark.usefixtures("core_ml")
class TestAnswers:
    @pytest.mark.parametrize("data_type", ["float32", "float16", "int32", "int64", "int8", "uint8"])
    @pytest.mark.parametrize("shape", [(), (2, 3), (2, 1, 1, 1, 1, 1, 1, 3)])
    def test_types_and_ranks_cross_the_boundary(self, data_type, shape):
        context = on_core_ml()
        b = webnn.MLGraphBuilder(context)
        graph = b.build({"my output": b.max(b.input("1/x", shape, data_type), b.constant(2, data_type))})
        x = np.arange(np.prod(shape)).astype(data_type).reshape(shape)
        x.flags.writeable = False
        result = context.compute(graph, {"1/x": x})["my output"]
        np.testing.assert_array_equal(result, np.maximum(x, 2), strict=True)
        assert result.flags.carray

    def test_indices_are_clamped(self):
        x, indices = np.array([10, 20, 30], np.float32), np.array([-1, 7, -9, 2**40])
        assert run(on_core_ml(), lambda b, x, i: b.gather(x, i), x=x, i=indices).tolist() == [30, 30, 10, 30]

    def test_integer_division_truncates(self):
        x, y = np.array([[7, -7, 7, -7, 5, -4096, 4095], [2, 2, -2, -2, 0, 3, 1]], np.int32)
        assert run(on_core_ml(), lambda b, x, y: x / y, x=x, y=y).tolist() == [3, -3, -3, 3, 0, -1365, 4095]

    @pytest.mark.parametrize("data_type", ["int8", "uint8"])
    def test_a_cast_keeps_the_low_bits(self, data_type):
        x = np.array([-(2**24), -129, -128, -1, 127, 128, 255, 256, 2**24 - 1], np.int32)
        assert np.array_equal(run(on_core_ml(), lambda b, x: b.cast(x, data_type), x=x), x.astype(data_type))

    def test_rounding(self):
        x = np.array([-2.5, -1.5, -0.5, 0.5, 1.5, 2.5, 2.7, -2.7], np.float32)
        assert run(on_core_ml(), lambda b, x: b.round_even(x), x=x).tolist() == [-2, -2, 0, 0, 2, 2, 3, -3]
        assert run(on_core_ml(), lambda b, x: b.cast(x, "int32"), x=x).tolist() == [-2, -1, 0, 0, 1, 2, 2, -2]

    def test_int32_is_dequantised(self):
        x, zero = np.array([[2**24, 2**24 - 1], [-(2**24), 2**24]], np.int32)
        result = run(on_core_ml(), lambda b, x, z: b.dequantize_linear(x, b.constant([1.0, 1.0]), z), x=x, z=zero)
        assert result.tolist() == [2**25, -1]

    @pytest.mark.parametrize("precision", ["exact", "float16"])
    def test_float16_does_not_overflow_inside_an_operator(self, precision):
        x = np.array([[-800, 800]], np.float16)
        assert run(on_core_ml(precision=precision), lambda b, x: b.layer_normalization(x), x=x).tolist() == [[-1, 1]]

    def test_a_large_mask_survives_float16(self):
        def attend(b, mask):
            return b.softmax((1 - mask) * np.finfo(np.float32).min, 0)

        assert run(on_core_ml(precision="float16"), attend, mask=np.array([1, 1, 0], np.float32)).tolist() == [
            0.5,
            0.5,
            0,
        ]

    def test_each_shape_and_several_threads(self):
        context = on_core_ml()
        b = webnn.MLGraphBuilder(context)
        graph = b.build({"y": doubled(b, b.input("x", ["n"]))})
        feeds = [np.full(index % 3, index, np.float32) for index in range(12)]
        with ThreadPoolExecutor(4) as pool:
            results = list(pool.map(lambda x: context.compute(graph, {"x": x})["y"], feeds))
        assert all(map(np.array_equal, results, (2 * x for x in feeds)))
