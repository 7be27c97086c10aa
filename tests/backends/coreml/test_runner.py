"""The real runner. Tests that take `mac` steer the simulation; those that take `core_ml` use Core ML on a Mac."""

import gc
import tempfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import webnn_native as webnn

from .simulation import ON_A_MAC, Mac, simulated


def on_core_ml(**options):
    return webnn.create_context(**{"backend": "coreml", "device": "cpu", "fallback": False} | options)


def build(context, make, **feeds):
    b = webnn.MLGraphBuilder(context)
    return b.build({"y": make(b, *(b.input(name, feed.shape, feed.dtype) for name, feed in feeds.items()))})


def run(context, make, **feeds):
    return context.compute(build(context, make, **feeds), feeds)["y"]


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


def test_without_a_cache_nothing_is_left_behind(mac, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    run(on_core_ml(), doubled, x=X)
    gc.collect()
    assert not list(tmp_path.iterdir())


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

    @pytest.mark.parametrize("edge", [-(2**31) - 1, -(2**31), 2**31 - 1, 2**31, 2**53 + 1])
    def test_int64_is_exact_or_an_error(self, edge):
        one, step = np.array([1]), 1 if edge > 0 else -1
        forms = {
            "input": (lambda b, x: b.tile(x, [2]), np.array([edge]), [edge] * 2, OverflowError),
            "constant": (lambda b, x: b.concat([x, b.constant([edge], "int64")], 0), one, [1, edge], None),
            "intermediate": (
                lambda b, x: b.clamp(x, min_value=0, max_value=1) * step + (edge - step),
                one,
                [edge],
                None,
            ),
        }
        for make, x, expected, error in forms.values():
            if -(2**31) <= edge < 2**31:
                assert run(on_core_ml(), make, x=x).tolist() == expected
                continue
            with pytest.raises(error or webnn.NotSupportedError, match="fit int32"):
                run(on_core_ml(), make, x=x)
            if error is None:
                with pytest.warns(webnn.FallbackWarning):
                    assert run(on_core_ml(fallback=True), make, x=x).tolist() == expected

    def test_indices_are_clamped(self):
        x, indices = np.array([10, 20, 30], np.float32), np.array([-1, 7, -9, 2**40])
        assert run(on_core_ml(), lambda b, x, i: b.gather(x, i), x=x, i=indices).tolist() == [30, 30, 10, 30]

    def test_integer_division_truncates(self):
        x, y = np.array([[7, -7, 7, -7, 5, -(2**31), 2**31 - 1], [2, 2, -2, -2, 0, 3, 1]], np.int32)
        assert run(on_core_ml(), lambda b, x, y: x / y, x=x, y=y).tolist() == [3, -3, -3, 3, 0, -715827882, 2**31 - 1]

    @pytest.mark.parametrize("data_type", ["int8", "uint8"])
    def test_a_cast_keeps_the_low_bits(self, data_type):
        x = np.array([-(2**31), -129, -128, -1, 127, 128, 255, 256, 2**31 - 1], np.int32)
        assert np.array_equal(run(on_core_ml(), lambda b, x: b.cast(x, data_type), x=x), x.astype(data_type))

    def test_rounding(self):
        x = np.array([-2.5, -1.5, -0.5, 0.5, 1.5, 2.5, 2.7, -2.7], np.float32)
        assert run(on_core_ml(), lambda b, x: b.round_even(x), x=x).tolist() == [-2, -2, 0, 0, 2, 2, 3, -3]
        assert run(on_core_ml(), lambda b, x: b.cast(x, "int32"), x=x).tolist() == [-2, -1, 0, 0, 1, 2, 2, -2]

    def test_an_integer_product_is_exact_past_float32(self):
        x = np.full((1, 2501), 127, np.int8)

        def product(b, x):
            return b._matmul_integer(x, b.reshape(x, [2501, 1]), b.constant(0, "int8"), b.constant(0, "int8"))

        assert run(on_core_ml(precision="float16"), product, x=x).item() == 2501 * 127**2

    def test_int32_is_dequantised_without_wrapping(self):
        x, zero = np.array([[2**31 - 1, 2**30 + 1], [-(2**31), 2**30]], np.int32)
        result = run(on_core_ml(), lambda b, x, z: b.dequantize_linear(x, b.constant([1.0, 1.0]), z), x=x, z=zero)
        assert result.tolist() == [2**32, 1]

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
