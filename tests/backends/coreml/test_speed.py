"""The forms that Apple's guides give for speed: flexible shapes, states, int8 activations and the layout."""

from collections import Counter

import numpy as np
import onnx
import pytest

import webnn_native as webnn

from ...decoding import models
from ...export.test_dynamic_dimensions import REFERENCE, encoder, tokens
from ...helpers import noise, save_model
from .evaluator import Package, allowed_shapes, numpy_type
from .running import build, on_core_ml
from .simulation import Mac, simulated


def error(found, exact):
    return np.linalg.norm(found - exact) / np.linalg.norm(exact)


@pytest.mark.parametrize(("device", "allowed"), [("gpu", 1e-5), ("npu", 5e-3)])
def test_one_model_serves_a_range_and_then_a_wider_one(mac, device, allowed):
    context = on_core_ml(device=device)
    graph, reference = encoder(context), encoder()
    for sizes, compilations in (((2, 7), 1), ((1, 1), 1), ((16, 40), 1), ((17, 3), 2), ((2, 7), 2)):
        found = context.compute(graph, tokens(*sizes))["y"]
        assert error(found, REFERENCE.compute(reference, tokens(*sizes))["y"]) < allowed
        assert mac.compilations == compilations
    assert allowed_shapes(mac.last.description.input[0]) == (range(1, 129), range(1, 513))
    assert (mac.hints == {"reshapeFrequency": "Infrequent"}) == (device == "npu")
    assert device in {record.device for record in graph.placement}


def test_the_cache_serves_whatever_size_comes_first(mac):
    for length in (3, 9):
        context = on_core_ml()
        context.compute(encoder(context), tokens(1, length))
    assert mac.compilations == 1


@pytest.mark.usefixtures("coremltools")
def test_before_macos_15_the_neural_engine_gets_fixed_shapes():
    with simulated(Mac(release="14.6")) as mac:
        context = on_core_ml(device="npu")
        context.compute(encoder(context), tokens(2, 3))
        assert mac.last.inputs["ids"].shape == (2, 3)


@pytest.mark.usefixtures("coremltools")
@pytest.mark.parametrize("precision", ["exact", "int8"])
def test_a_transformer_has_the_neural_engines_layout(tmp_path, precision):
    graph, feeds = encoder(webnn.create_context(backend="reference", precision=precision)), tokens(2, 9)
    graph.export(tmp_path / "m.mlpackage", device="npu", dims={"batch": 2, "length": [9, 16]})
    package = Package.open(tmp_path / "m.mlpackage")
    assert error(package.evaluate(feeds)["y"], REFERENCE.compute(encoder(), feeds)["y"]) < (
        0.03 if precision == "int8" else 5e-3
    )
    layers = package.operations[package.operators.index("conv") :]
    counts = Counter(op.op_type for op in layers)
    assert (counts["conv"], counts["einsum"], counts["matmul"] + counts["linear"]) == (6, 4, 0)
    assert (counts["transpose"], counts["reshape"]) == (3, 1)  # The keys, the mask and the result; the mask.
    assert all(
        op.x.rank == 4 and op.x.shape[2] == 1 for op in layers if op.op_type in ("conv", "layer_norm", "softmax")
    )
    assert [op.op_type for op in layers if numpy_type(op.outputs[0]) == np.float32] == ["cast"]


@pytest.mark.parametrize(("make", "device"), [(models.written_out, "gpu"), (models.from_genai, "npu")])
def test_a_decoder_keeps_its_cache_as_a_state(mac, tmp_path, make, device):
    path, ids = make(tmp_path), models.prompt(14)
    exact = webnn.Decoder(webnn.load(path, REFERENCE), max_length=100)
    decoder = webnn.Decoder(webnn.load(path, on_core_ml(device=device, precision="float16")), max_length=100)
    assert error(decoder.feed(ids[:11]), exact.feed(ids[:11])) < 0.02
    copies = mac.state_copies
    for token in ids[11:]:
        assert error(decoder.feed([token]), exact.feed([token])) < 0.02
    assert (mac.state_copies, mac.compilations, len(mac.last.states)) == (copies, 1, 2 * models.LAYERS)
    functions = mac.last.spec.mlProgram.functions.values()
    offsets = [
        {op.attributes["val"].blobFileValue.offset for op in block.operations if _is_matrix_in_file(op)}
        for function in functions
        for block in function.block_specializations.values()
    ]
    assert len(offsets) == 5 and offsets[0] and all(map(offsets[0].issubset, offsets))


def _is_matrix_in_file(op):
    sizes = [size.constant.size for size in op.outputs[0].type.tensorType.dimensions] if op.outputs else []
    return op.type == "const" and np.prod(sizes) >= 2048


def test_two_decoders_have_a_state_each(mac, tmp_path):
    model = webnn.load(models.written_out(tmp_path), on_core_ml(precision="float16"))
    first, second, alone = (webnn.Decoder(model, max_length=20) for _ in range(3))
    alone.feed([1])
    expected = alone.feed([2])
    first.feed([1])
    second.feed([7])
    np.testing.assert_array_equal(first.feed([2]), expected)


def test_an_exact_decoder_has_no_state_but_shares_its_weights(mac, tmp_path):
    decoder = webnn.Decoder(webnn.load(models.written_out(tmp_path), on_core_ml()), max_length=100)
    assert len(list(decoder.generate(models.prompt(9), max_new_tokens=3))) == 3
    assert (mac.compilations, mac.last.states) == (1, {})


def test_static_int8_surrounds_each_convolution(mac):
    def make(b, x):
        def rounded(x, scale):
            parameters = b.constant(np.full([1] * 4, scale, np.float32)), b.constant(np.zeros([1] * 4, np.int8))
            return b.dequantize_linear(b.quantize_linear(x, *parameters), *parameters)

        def stored(values, scale):
            scales = np.full([len(values)] + [1] * (values.ndim - 1), scale, np.float32)
            return b.dequantize_linear(b.constant(values), b.constant(scales), b.constant(scales.astype(values.dtype)))

        filter, bias = stored((noise(4, 4, 3, 3) * 30).astype(np.int8), 0.005), (noise(4) * 999).astype(np.int32)
        return rounded(b.relu(b.conv2d(rounded(x, 0.03), filter, bias=stored(bias, 0.00015))), 0.04)

    context, feeds = on_core_ml(device="npu"), {"x": noise(1, 4, 6, 6)}
    found = context.compute(build(context, make, **feeds), feeds)["y"]
    assert error(found, REFERENCE.compute(build(REFERENCE, make, **feeds), feeds)["y"]) < 0.02
    assert [op for op in mac.last.operators if not op.startswith("constexpr")] == (
        ["cast", "quantize", "dequantize", "conv", "relu", "quantize", "dequantize", "cast"]
    )
    (conv,) = (op for op in mac.last.operations if op.op_type == "conv")
    assert (conv.weight.op.op_type, numpy_type(conv.x)) == ("constexpr_affine_dequantize", np.float16)


def test_a_mask_is_gathered_at_any_size(mac):
    context = on_core_ml()
    b = webnn.MLGraphBuilder(context)
    graph = b.build({"y": b.gather_nd(b.input("mask", ["batch", "length"]), b.input("at", ["count", 2], "int64"))})
    for mask in (noise(2, 5), noise(3, 4)):
        found = context.compute(graph, {"mask": mask, "at": [[1, -1], [0, 2]]})["y"]
        assert found.tolist() == [mask[1, -1], mask[0, 2]]
    assert mac.compilations == 1


def test_an_rms_norm_does_not_overflow_float16(mac):
    def make(b, x):
        return x / b.sqrt(b.reduce_mean(x * x, axes=[1], keep_dimensions=True) + 1e-6) * noise(8)

    context, feeds = on_core_ml(device="npu"), {"x": noise(4, 8) * np.float32([[1e4], [1], [1e-3], [0]])}
    found = context.compute(build(context, make, **feeds), feeds)["y"]
    np.testing.assert_allclose(found, REFERENCE.compute(build(REFERENCE, make, **feeds), feeds)["y"], 5e-3, 1e-3)


@pytest.mark.usefixtures("coremltools")
def test_what_optimize_made_static_is_float16_between_its_integers(tmp_path):
    node = onnx.helper.make_node("Conv", ["x", "w", "bias"], ["y"])
    constants = {"w": noise(64, 16, 3, 3), "bias": noise(64)}
    path = save_model(tmp_path / "m.onnx", [node], {"x": [1, 16, 8, 8]}, {"y": [1, 64, 6, 6]}, constants)
    examples = [{"x": noise(1, 16, 8, 8, seed=seed)} for seed in range(4)]
    static = webnn.optimize(webnn.load(path, REFERENCE), examples, precisions=["int8-static"], max_error=np.inf)
    static.build().export(tmp_path / "m.mlpackage", device="npu")
    (conv,) = (op for op in Package.open(tmp_path / "m.mlpackage").operations if op.op_type == "conv")
    assert (conv.x.op.op_type, numpy_type(conv.x)) == ("dequantize", np.float16)
    assert [op.op_type for op in conv.outputs[0].child_ops] == ["quantize"]
