"""bfloat16, int8 and int4: on each backend, in exported files, and in models that arrive quantised."""

import numpy as np
import onnx
import pytest
from onnx import helper

import webnn_native as webnn
from webnn_native.ir.weights import Weight
from webnn_native.passes.optimize.precision.integers import to_integers

from ..export.test_graph import baseline
from ..helpers import build, lowered_ops, needs, noise, require_installed, run, save_model


def error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def exact(function, *arrays):
    return run(needs("reference"), function, *arrays)


def types_of(graph, *ops):
    return {record.data_type for record in graph.placement if record.op in ops}


def layers(b, x):
    hidden = b.gelu(x @ noise(64, 96) + noise(96))
    flat = b.reshape(hidden, [hidden.shape[0] * hidden.shape[1], 96])
    return b.gemm(flat, b.constant(noise(40, 96)), c=b.constant(noise(40)), alpha=0.5, beta=2, b_transpose=True)


def convolution(b, x):
    filter = b.constant(noise(3, 3, 16, 24))
    return b.conv2d(x, filter, bias=b.constant(noise(24)), padding=[1, 1, 1, 1], filter_layout="hwio")


@pytest.fixture(params=["reference", "onnxruntime", "tflite"])
def quantizing(request):
    return lambda precision: needs(request.param, precision=precision, fallback=False)


@pytest.mark.parametrize(("precision", "least", "most"), [("int8", 1e-3, 0.02), ("int4", 0.02, 0.2)])
def test_products_are_lowered_and_say_so(quantizing, precision, least, most):
    context, x = quantizing(precision), noise(2, 5, 64)
    graph, feeds = build(context, layers, x)
    found = context.compute(graph, feeds)["y"]
    assert types_of(graph, "matmul", "gemm") == {precision} and types_of(graph, "gelu") == {"float32"}
    assert found.dtype == np.float32 and least < error(found, exact(layers, x)) < most
    assert error(found, run(needs("reference", precision=precision), layers, x)) < 0.02


@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_a_row_does_not_depend_on_its_batch(quantizing, precision):
    context, x = quantizing(precision), noise(1, 4, 64)
    batch = np.concatenate([x, x * 1000, x * 0])
    np.testing.assert_allclose(run(context, layers, batch)[:4], run(context, layers, x), rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("rows", [1, 2, 9])
@pytest.mark.parametrize("depth", [63, 64, 1030])
def test_large_neighbouring_weights_do_not_overflow(quantizing, rows, depth):
    weights, x = np.sign(noise(depth, 24) + 0.5), np.ones((rows, depth), np.float32)
    found = run(quantizing("int8"), lambda b, x: x @ weights + noise(24), x)
    assert error(found, x @ weights + noise(24)) < 0.01


def test_dynamic_dimensions(quantizing):
    context = quantizing("int8")
    b = webnn.MLGraphBuilder(context)
    graph = b.build({"y": layers(b, b.input("x", ["batch", "length", 64]))})
    for x in (noise(1, 1, 64), noise(3, 7, 64)):
        assert error(context.compute(graph, {"x": x})["y"], exact(layers, x)) < 0.02
        assert types_of(graph, "matmul") == {"int8"}


@pytest.mark.parametrize(("name", "data_type"), [("reference", "int8"), ("tflite", "int8"), ("onnxruntime", "float32")])
def test_a_convolution_is_lowered_only_where_that_is_no_slower(name, data_type):
    context, x = needs(name, precision="int4"), noise(2, 16, 6, 6)
    graph, feeds = build(context, convolution, x)
    assert types_of(graph, "conv2d") == {data_type}
    assert error(context.compute(graph, feeds)["y"], exact(convolution, x)) < 0.02


def test_a_tied_table_is_stored_once_in_int8(tmp_path):
    def tied(b, ids):
        table = b.constant(noise(5000, 64))
        return b.gather(table, ids) @ b.transpose(table)

    context, ids = needs("tflite", precision="int8"), np.array([0, 4999, -2], np.int32)
    graph, feeds = build(context, tied, ids)
    assert types_of(graph, "gather", "matmul") == {"int8"}
    assert error(context.compute(graph, feeds)["y"], exact(tied, ids)) < 0.02
    graph.export(tmp_path / "m.tflite")
    assert (tmp_path / "m.tflite").stat().st_size < 1.5 * 5000 * 64


def test_weights_that_integers_cannot_hold_stay_exact(quantizing):
    weights = noise(64, 8).copy()
    weights[0, 0] = np.inf
    assert types_of(build(quantizing("int8"), lambda b, x: x @ weights, noise(1, 64))[0], "matmul") == {"float32"}


def test_bfloat16_is_simulated_by_the_reference_alone(quantizing):
    context, x = quantizing("bfloat16"), noise(2, 5, 64)
    graph, feeds = build(context, layers, x)
    found = error(context.compute(graph, feeds)["y"], exact(layers, x))
    if graph.placement[0].backend == "reference":
        assert types_of(graph, "matmul") == {"bfloat16"} and 1e-4 < found < 0.01
    else:
        assert types_of(graph, "matmul") == {"float32"} and found < 1e-5


@pytest.mark.parametrize("data_type", ["int8", "int4"])
def test_rounding_twice_changes_nothing(data_type):
    first = to_integers(Weight.copying(noise(6, 64), "float32"), data_type)
    steps = first.integers.array().reshape(*first.scales.shape, -1)
    second = to_integers(Weight.copying((steps * first.scales.array()[..., None]).reshape(6, 64), "float32"), data_type)
    np.testing.assert_array_equal(second.integers.array(), first.integers.array())


@pytest.mark.parametrize("suffix", [".onnx", ".tflite"])
@pytest.mark.parametrize(
    ("precision", "share", "most"), [("float16", 0.56, 1e-3), ("int8", 0.32, 0.03), ("int4", 0.22, 0.2)]
)
def test_export_writes_the_precision_that_was_named(tmp_path, suffix, precision, share, most):
    require_installed("tflite")
    x, weights = noise(3, 256), noise(256, 512)
    graph, feeds = build(needs("reference", precision=precision), lambda b, x: b.relu(x @ weights), x)
    graph.export(tmp_path / f"m{suffix}")
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) < share * weights.nbytes
    assert error(baseline(tmp_path / f"m{suffix}", feeds)["y"], np.maximum(x @ weights, 0)) < most


def test_export_refuses_bfloat16(tmp_path):
    with pytest.raises(webnn.NotSupportedError, match="bfloat16"):
        build(needs("reference", precision="bfloat16"), layers, noise(1, 1, 64))[0].export(tmp_path / "m.onnx")


def on_tflite(path, x):
    """The operators that TFLite is handed, its answer, and the reference's."""
    found, expected = (webnn.load_onnx(path, needs(name, fallback=False)).build() for name in ("tflite", "reference"))
    return lowered_ops(found), *(graph._context.compute(graph, {"x": x})["y"] for graph in (found, expected))


@pytest.mark.parametrize(("data_type", "zero_point"), [(np.int8, 0), (np.uint8, 119)])
def test_a_dynamically_quantised_file_keeps_its_one_scale_on_tflite(tmp_path, data_type, zero_point):
    nodes = [
        helper.make_node("DynamicQuantizeLinear", ["x"], ["q", "s", "z"]),
        helper.make_node("MatMulInteger", ["q", "w", "z", "wz"], ["total"]),
        helper.make_node("Cast", ["total"], ["real"], to=onnx.TensorProto.FLOAT),
        helper.make_node("Mul", ["s", "ws"], ["scale"]),
        helper.make_node("Mul", ["real", "scale"], ["y"]),
    ]
    weights = {
        "w": (noise(32, 8) * 30 + zero_point).astype(data_type),
        "wz": data_type(zero_point),
        "ws": np.float32(0.01),
    }
    x = noise(3, 32) * np.float32([[0.05], [1], [3]])  # With a scale of its own, the first row would be far finer.
    ops, found, expected = on_tflite(save_model(tmp_path / "m.onnx", nodes, {"x": [3, 32]}, {"y": [3, 8]}, weights), x)
    assert "_matmul_dynamic" in ops and "_matmul_integer" not in ops
    np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize(("accuracy_level", "op", "most"), [(0, "matmul", 1e-6), (4, "_matmul_dynamic", 0.02)])
@pytest.mark.parametrize("zero_points", [[], ["z"]])
def test_a_4_bit_file_has_its_activations_quantised_only_if_it_says_so(tmp_path, accuracy_level, op, most, zero_points):
    sizes = {"K": 64, "N": 16, "bits": 4, "block_size": 32, "accuracy_level": accuracy_level}
    node = helper.make_node("MatMulNBits", ["x", "w", "s", *zero_points], ["y"], domain="com.microsoft", **sizes)
    weights = {"w": np.random.default_rng(0).integers(0, 256, (16, 2, 16), np.uint8), "s": noise(32) * 0.1}
    weights["s"][3], weights["z"] = 0, weights["w"][:, 0, 0]
    path = save_model(tmp_path / "m.onnx", [node], {"x": [3, 64]}, {"y": [3, 16]}, weights)
    ops, found, expected = on_tflite(path, noise(3, 64))
    assert ops[0] == op and error(found, expected) < most


def test_a_float16_file_is_not_rounded_between_its_operators(tmp_path):
    nodes = [
        helper.make_node("Cast", ["x"], ["half"], to=onnx.TensorProto.FLOAT16),
        helper.make_node("MatMul", ["half", "w"], ["product"]),
        helper.make_node("Tanh", ["product"], ["bent"]),
        helper.make_node("MatMul", ["bent", "w"], ["result"]),
        helper.make_node("Cast", ["result"], ["y"], to=onnx.TensorProto.FLOAT),
    ]
    path = save_model(tmp_path / "m.onnx", nodes, {"x": [3, 8]}, {"y": [3, 8]}, {"w": noise(8, 8).astype(np.float16)})
    ops, found, expected = on_tflite(path, noise(3, 8))
    assert ops == ["cast", "cast", "matmul", "tanh", "matmul", "cast", "cast"] and error(found, expected) < 2e-3


SIGNAL_WEIGHTS = {
    "a filter bank": np.maximum(1 - np.abs(np.arange(128)[:, None] - np.linspace(2, 125, 32)) / 4, 0),
    "a Fourier basis": np.hanning(256)[:, None] * np.cos(np.outer(np.arange(256), np.arange(129)) * np.pi / 128),
}


@pytest.mark.parametrize("name", SIGNAL_WEIGHTS)
def test_what_analyses_a_signal_stays_exact(backend, name):
    weights = SIGNAL_WEIGHTS[name]
    graph, _ = build(needs(backend, precision="int8"), lambda b, x: x @ weights, noise(4, len(weights)))
    assert graph.placement[0].data_type == "float32"


@pytest.mark.parametrize("backend", ["onnxruntime", "tflite", "openvino"])
def test_a_nan_is_not_rounded_to_a_number(backend):
    context = needs(backend, precision="int8")
    graph, feeds = build(context, lambda b, x: b.relu(x) @ noise(64, 64), noise(2, 64))
    (name,) = feeds
    with pytest.raises(TypeError, match=r"has NaN at index \[1, 3\]"):
        context.compute(graph, {name: np.where(np.arange(128).reshape(2, 64) == 67, np.nan, feeds[name])})


@pytest.mark.parametrize("name", ["reference", "onnxruntime", "tflite"])
def test_an_outlier_behind_a_gate_does_not_coarsen_its_row(name):
    x, weights = noise(8, 256), noise(256, 64)
    x[:, 5] = 200
    weights[5] /= 50

    def error(write):
        return np.linalg.norm(run(needs(name, precision="int8"), write, x) - x @ weights)

    gate = np.linspace(1, 1.00001, 256, dtype=np.float32)
    assert error(lambda b, x: (x * gate) @ weights) < 0.7 * error(lambda b, x: x @ weights)


def test_a_rotated_head_shares_its_table_with_the_lookup(tmp_path):
    table, ids = noise(2048, 256), np.arange(6, dtype=np.int32)
    b = webnn.MLGraphBuilder(context := needs("tflite", precision="int8"))
    constant = b.constant(table)
    rows = b.gather(constant, b.input("ids", [6], "int32"))
    graph = b.build({"y": b.tanh(rows) @ b.transpose(constant)})
    exact = np.tanh(table[ids]) @ table.T
    assert np.linalg.norm(context.compute(graph, {"ids": ids})["y"] - exact) < 0.02 * np.linalg.norm(exact)
    graph.export(tmp_path / "m.tflite")
    assert (tmp_path / "m.tflite").stat().st_size < 1.2 * table.size


def test_the_ends_of_a_deep_model_keep_8_bits():
    b = webnn.MLGraphBuilder(context := needs("reference", precision="int4"))
    x = b.input("x", [1, 32], "float32")
    for index in range(30):
        x = b.matmul(x, b.constant(np.roll(noise(32, 32), index) / 6), label=str(index))
    graph = b.build({"y": x})
    context.compute(graph, {"x": noise(1, 32)})
    assert [record.data_type for record in graph.placement] == ["int8", *["int4"] * 28, "int8"]
