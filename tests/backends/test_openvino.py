"""What is particular to OpenVINO: the kernels that graphs reach, its precision switches, its holes and its devices."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import webnn_native as webnn
from webnn_native.backends.openvino import kernel_caches, library, precision, request

from ..helpers import assert_as_reference, assert_same, build, floats, needs, noise, run


class WatchedCore:
    """The real core. It also poses as the `devices` that it is given, and then compiles for the CPU."""

    def __init__(self, core):
        self._core, self.devices, self.refuses = core, {}, None
        self.compiled, self.calls = [], []

    def get_property(self, device, name):
        if name == "AVAILABLE_DEVICES":
            return [known.partition(".")[2] for known in self.devices if known.startswith(device)]
        if device == "CPU":
            return self._core.get_property(device, name)
        full_name, kind = self.devices[device]
        return {"FULL_DEVICE_NAME": full_name, "DEVICE_TYPE": SimpleNamespace(name=kind)}[name]

    def compile_model(self, model, device, config):
        if any(node.get_type_name() == self.refuses for node in model.get_ops()):
            raise RuntimeError(f"{self.refuses} is not implemented")
        self.calls.append((device, config))
        self.compiled.append(self._core.compile_model(model, "CPU", config))
        return self.compiled[-1]

    def import_model(self, *arguments):
        return self._core.import_model(*arguments)

    def kernels(self):
        """How many of each kind the last model runs. A subgraph is a kernel that OpenVINO generates."""
        facts = [node.get_rt_info() for node in self.compiled[-1].get_runtime_model().get_ops()]
        return Counter(found["layerType"].astype(str) for found in facts)

    def weight_types(self):
        nodes = self.compiled[-1].get_runtime_model().get_ops()
        products = [n for n in nodes if n.get_rt_info()["layerType"].astype(str) in ("Convolution", "FullyConnected")]
        return {node.input(1).get_element_type().get_type_name() for node in products}


@pytest.fixture
def core(monkeypatch):
    needs("openvino")
    watched = WatchedCore(kernel_caches.core_for("cpu"))  # Whose first call compiles a model of its own.
    monkeypatch.setattr(library, "core", lambda: watched)
    return watched


@pytest.fixture
def strict(core):
    return needs("openvino", fallback=False)


def transformer(context):
    """Written out, as an exporter writes it."""
    b = webnn.MLGraphBuilder(context)
    x = b.input("x", ["batch", "length", 64])
    batch, length, _ = x.shape
    x = x / b.sqrt(b.reduce_mean(x * x, axes=[2], keep_dimensions=True) + 1e-5) * noise(64)
    q, k, v = (b.reshape(x @ (noise(64, 64, seed=seed) / 8), [batch, length, 4, 16]) for seed in range(3))
    q, k, v = (b.transpose(h, permutation=p) for h, p in zip((q, k, v), ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])))
    mixed = b.reshape(b.transpose(b.softmax(q @ k * 0.25, 3) @ v, permutation=[0, 2, 1, 3]), [batch, length, 64])
    return b.build({"y": b.gelu(b.layer_normalization(mixed + x, axes=[2]) @ (noise(64, 32) / 8) + noise(32))})


def test_one_build_serves_every_shape_with_attention_and_norms_fused(core, strict):
    reference = webnn.create_context(backend="reference")
    graph, expected = transformer(strict), transformer(reference)
    for x in (noise(1, 5, 64), noise(3, 17, 64)):
        found = strict.compute(graph, {"x": x})["y"]
        np.testing.assert_allclose(found, reference.compute(expected, {"x": x})["y"], atol=1e-4)
    kernels = core.kernels()
    assert len(core.compiled) == 1
    assert (kernels["RMS"], kernels["MVN"], kernels["FullyConnected"]) == (1, 1, 4)
    assert kernels["Softmax"] == kernels["MatMul"] == 0


def test_convolutions_in_one_dimension_stay_in_one_layout(core, strict):
    b = webnn.MLGraphBuilder(strict)
    x = b.input("x", ["batch", 16, 20])
    for seed in range(2):
        kernel = b.constant(noise(16, 16, 1, 3, seed=seed))
        image = b.conv2d(b.reshape(x, [x.shape[0], 16, 1, 20]), kernel, padding=[0, 0, 1, 1])
        x = b.gelu(b.reshape(image, x.shape))
    b.build({"y": x})
    assert core.kernels()["Reorder"] <= 2 == core.kernels()["Convolution"]


@pytest.mark.parametrize("options", [{}, {"direction": "both", "layout": "rzn", "reset_after": False}])
def test_a_recurrent_layer_is_one_kernel(core, strict, options):
    count = 2 if options else 1

    def write(b, x):
        gates = (b.constant(noise(count, 3 * 5, size)) for size in (4, 5))
        biases = {role: b.constant(noise(count, 15, seed=len(role))) for role in ("bias", "recurrent_bias")}
        return b.gru(x, *gates, 6, 5, **biases, return_sequence=True, **options)[1]

    assert_as_reference(strict, write, noise(6, 2, 4))
    assert core.kernels()["RNNSeq"] == count


def product(b, x):
    return x @ (noise(64, 32) / 8)


@pytest.mark.parametrize("name", [None, "exact", "float16"])
def test_no_narrow_arithmetic_is_left_on(core, name):
    build(needs("openvino", precision=name), product, noise(2, 64))
    types = [core.compiled[-1].get_property(key) for key in ("INFERENCE_PRECISION_HINT", "KV_CACHE_PRECISION")]
    assert [found.get_type_name() for found in types] == ["f32", "f32"]
    assert core.compiled[-1].get_property("DYNAMIC_QUANTIZATION_GROUP_SIZE") == 0


@pytest.mark.parametrize(("name", "stored", "error"), [("int8", "i8", 0.02), ("int4", "i4", 0.15)])
def test_integer_weights_stay_small_and_rows_stay_apart(core, name, stored, error):
    context, x = needs("openvino", precision=name), noise(3, 64)
    graph, _ = build(context, product, x)
    found, beside_outliers = (context.compute(graph, {"x0": x * scales})["y"] for scales in (1, [[1], [1], [900]]))
    assert 0 < np.linalg.norm(found - product(None, x)) < error * np.linalg.norm(found)
    assert_same(found[0], beside_outliers[0])
    assert (core.weight_types(), graph.placement[0].data_type) == ({stored}, name)
    assert core.compiled[-1].get_property("DYNAMIC_QUANTIZATION_GROUP_SIZE") > 0


def test_dequantised_weights_alone_allow_no_quantised_activations(core, strict):
    def write(b, x):
        parameters = b.constant(np.full((1, 32), 0.01)), b.constant(np.zeros((1, 32), np.int8))
        return x @ b.dequantize_linear(b.constant((noise(64, 32) * 30).astype(np.int8)), *parameters)

    assert_as_reference(strict, write, noise(3, 64))
    assert core.weight_types() == {"i8"}


def test_bfloat16_only_where_the_processor_has_it(core):
    graph, _ = build(needs("openvino", precision="bfloat16"), lambda b, x: product(b, b.tanh(x)), noise(2, 64))
    asked, shown = ("bf16", "bfloat16") if precision.has_bfloat16() else ("f32", "float32")
    assert core.calls[-1][1]["INFERENCE_PRECISION_HINT"] == asked
    assert {record.data_type for record in graph.placement} == {shown}


def test_a_report_of_bfloat16_is_not_enough(monkeypatch):
    needs("openvino")
    real = library.core()
    if np._core._multiarray_umath.__cpu_features__["AVX512F"]:
        pytest.skip("this processor has AVX-512")
    boasting = SimpleNamespace(get_property=lambda *_: ["FP32", "BF16"], compile_model=real.compile_model)
    monkeypatch.setattr(library, "core", lambda: boasting)
    assert not precision.has_bfloat16.__wrapped__()


def test_a_processor_with_bfloat16_is_asked_for_it_only_with_permission(core, monkeypatch):
    monkeypatch.setattr(precision, "has_bfloat16", lambda: True)
    for name, hint in (("bfloat16", "bf16"), ("exact", "f32"), ("int8", "f32")):
        found = run(needs("openvino", precision=name), product, noise(2, 64))
        np.testing.assert_allclose(found, product(None, noise(2, 64)), atol=0.05)
        assert core.calls[-1][1]["INFERENCE_PRECISION_HINT"] == hint


@pytest.mark.parametrize("weight", [64, 127])
def test_static_quantisation_reaches_int8_unless_that_would_saturate(core, strict, weight):
    def write(b, x):
        one, zeros = b.constant(np.ones((1, 1, 1, 1))), np.zeros((1, 1, 1, 1), np.uint8)
        steps = b.quantize_linear(x, one, b.constant(zeros)), b.constant(np.full((16, 32, 3, 3), weight, np.int8))
        return b.conv2d(*(b.dequantize_linear(q, one, b.constant(zeros, q.data_type)) for q in steps))

    in_int8 = weight <= 64 or not precision.saturates()
    graph, feeds = build(strict, write, np.full((1, 32, 4, 4), 255, np.float32))
    assert_same(strict.compute(graph, feeds)["y"], np.full((1, 16, 2, 2), 255 * weight * 32 * 9))
    assert core.weight_types() == {"i8" if in_int8 else "f32"}
    assert graph.placement[-1].data_type == ("int8" if in_int8 else "float32")


def test_every_float16_and_every_tie_between_two(strict):
    values = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    ties = np.append((values[:-1] + values[1:]) / 2, floats([65520, 1e30]))
    x = np.concatenate([values, -ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)])
    with np.errstate(over="ignore"):
        assert_same(run(strict, lambda b, x: b.cast(b.cast(x, "float16"), "float32"), x), x.astype(np.float16))


def test_division_is_exact(strict):
    random = np.random.default_rng(0)
    a, divisor = (random.integers(-(2**31), 2**31, 20000) >> random.integers(0, 31, 20000) | 1 for _ in range(2))
    a[::2] = (a - np.fmod(a, divisor) - np.sign(a))[::2]  # Just short of a whole quotient, which a float rounds up to.
    assert_same(run(strict, lambda b, x, y: x / y, *np.int32([a, divisor])), (a - np.fmod(a, divisor)) // divisor)
    assert_same(run(strict, lambda b, x: b.floor(x / 41), floats([41, 123])), [1, 3])


@pytest.mark.parametrize(
    "write",
    [
        lambda b, x: b.reciprocal(b.reduce_mean(x * x, axes=[3], keep_dimensions=True)),
        lambda b, x: b.layer_normalization(x, axes=[3]) * np.full([1] * 5, 0.5) * 2,
        lambda b, x: b.where(is_large := b.greater(x, b.constant(1.0)), is_large, b.constant(np.uint8([3, 4, 5, 6]))),
        lambda b, x: b.identity(x),
        lambda b, x: b.reduce_mean(x, axes=[1, 2]) / 0.11,
        lambda b, x: b.softplus(x * 40),
        lambda b, x: b.conv2d(x * x, b.constant(noise(1, 3, 1, 1)), padding=[1] * 4, strides=[2, 2]),
    ],
)
def test_forms_that_its_optimiser_gets_wrong(strict, write):
    assert_as_reference(strict, write, noise(2, 3, 5, 4))


def test_a_difference_is_taken_before_it_is_scaled(strict):
    def dequantized(b, x):
        return b.dequantize_linear(x, b.constant([0.01]), b.constant([17], "uint8"))

    assert_same(run(strict, lambda b, x: (x - 1e7) * 0.1, floats([1e7, 1e7 + 1])), [0, 0.1])
    assert_same(run(strict, dequantized, np.uint8([17, 18])), [0, 0.01])


def test_large_integers_stay_exact_beside_logic(strict):
    b = webnn.MLGraphBuilder(strict)
    x, y, flags = (b.input(name, ["n"], type) for name, type in (("x", "int32"), ("y", "int32"), ("flags", "uint8")))
    graph = b.build({"chosen": b.where(b.logical_not(flags), x, y), "same": b.logical_and(b.equal(x, y), flags)})
    found = strict.compute(graph, {"x": [2**30 + 1] * 2, "y": [2**30 + 2] * 2, "flags": [0, 1]})
    assert (found["chosen"].tolist(), found["same"].tolist()) == ([2**30 + 1, 2**30 + 2], [0, 0])


def test_an_int64_past_int32_falls_back(core):
    context = needs("openvino")
    graph, feeds = build(context, lambda b, x: b.clamp(x, min_value=3), np.int64([1, 5]))
    with pytest.warns(webnn.FallbackWarning, match="does not fit int32"):
        assert_same(context.compute(graph, {"x0": [2**40, 1]})["y"], [2**40, 3])
    assert graph.placement[0].backend != "openvino"
    assert_same(context.compute(graph, feeds)["y"], [3, 5])
    assert graph.placement[0].backend == "openvino"


def test_so_does_one_that_no_operator_is_left_to_read(core):
    context = needs("openvino")
    graph, _ = build(context, lambda b, x: b.reverse(x), np.int64([1]))
    with pytest.warns(webnn.FallbackWarning, match="does not fit int32"):
        assert_same(context.compute(graph, {"x0": [2**40]})["y"], [2**40])


def test_a_cached_model_is_not_compiled_again(core, tmp_path):
    contexts = [needs("openvino", cache_dir=tmp_path) for _ in range(2)]
    first, second = (context.compute(transformer(context), {"x": noise(2, 7, 64)})["y"] for context in contexts)
    assert_same(first, second)
    assert len(core.compiled) == 1


def test_dispatch_binds_each_tensor_once_and_in_its_own_memory(strict, monkeypatch):
    graph, _ = build(strict, product, noise(2, 64))
    x, y = (strict.create_tensor([2, size], "float32", readable=True, writable=True) for size in (64, 32))
    wrapped = []
    monkeypatch.setattr(request, "tensor_over", lambda array: wrapped.append(array) or library.tensor_over(array))
    for seed in range(3):
        strict.write_tensor(x, noise(2, 64, seed=seed))
        strict.dispatch(graph, {"x0": x}, {"y": y})
        np.testing.assert_allclose(strict.read_tensor(y), product(None, noise(2, 64, seed=seed)), atol=1e-5)
    assert len(wrapped) == 2
    assert_same(wrapped[1], strict.read_tensor(y))


def test_threads_each_get_their_own_answer_from_read_only_inputs(strict):
    graph, inputs = transformer(strict), [noise(1, length, 64) for length in range(1, 9)] * 3
    for x in inputs:
        x.flags.writeable = False
    with ThreadPoolExecutor(4) as pool:
        for x, found in zip(inputs, pool.map(lambda x: strict.compute(graph, {"x": x}), inputs)):
            assert_same(found["y"], strict.compute(graph, {"x": x})["y"])


def test_its_own_properties_are_passed_on_and_checked(core):
    build(needs("openvino", backend_options={"config": {"PERF_COUNT": True}}), product, noise(2, 64))
    assert core.compiled[-1].get_property("PERF_COUNT")
    with pytest.raises(TypeError, match="config must be a dict"):
        needs("openvino", backend_options={"config": "fast"})
    with pytest.raises(webnn.OperationError, match="NO_SUCH"):
        build(needs("openvino", backend_options={"config": {"NO_SUCH": 1}}), product, noise(2, 64))


@pytest.mark.parametrize(("power", "chosen"), [("default", "GPU.2"), ("low-power", "GPU.0")])
def test_the_choice_among_gpus(core, power, chosen):
    core.devices = {"GPU.1": ("NVIDIA", "DISCRETE")}
    with pytest.raises(webnn.NotSupportedError, match="no Intel GPU"):
        webnn.create_context(backend="openvino", device="gpu", fallback=False)
    core.devices |= {"GPU.0": ("Intel(R) Graphics", "INTEGRATED"), "GPU.2": ("Intel(R) Arc", "DISCRETE")}
    assert_as_reference(webnn.create_context(backend="openvino", power_preference=power), product, noise(2, 64))
    assert (core.calls[-1][0], core.calls[-1][1]["INFERENCE_PRECISION_HINT"]) == (chosen, "f32")


def test_auto_takes_an_npu_and_falls_back_from_what_it_refuses(core):
    core.devices, core.refuses = {"NPU": ("Intel(R) AI Boost", "INTEGRATED")}, "Sin"
    context = webnn.create_context(device="npu", fallback=False)
    (record,) = assert_as_reference(context, product, noise(2, 64), atol=0.05).placement
    assert (record.backend, record.device, record.data_type) == ("openvino", "npu", "float16")
    with pytest.warns(webnn.FallbackWarning, match="Sin is not implemented"):
        assert_as_reference(webnn.create_context(device="npu"), lambda b, x: b.sin(x), noise(4))
    with pytest.raises(webnn.NotSupportedError, match="computes in float16"):
        webnn.create_context(backend="openvino", device="npu", precision="exact", fallback=False)
