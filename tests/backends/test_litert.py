import sys

import numpy as np
import pytest

import webnn_native as webnn
from webnn_native.backends.litert.interpreter import undelegated

from ..helpers import assert_as_reference, build, in_new_process, lowered_ops, needs, noise, save_small_model

schema = pytest.importorskip("ai_edge_litert.schema_py_generated")


@pytest.fixture
def tflite():
    return needs("tflite", fallback=False)


def operators(graph, path):
    """The name of each operator in the exported file, with the type of its first input."""
    graph.export(path)
    model = schema.ModelT.InitFromPackedBuf(path.read_bytes(), 0)
    codes, types = (
        {value: name for name, value in vars(k).items()} for k in (schema.BuiltinOperator, schema.TensorType)
    )
    main = model.subgraphs[0]
    return [
        (codes[model.operatorCodes[op.opcodeIndex].builtinCode], types[main.tensors[op.inputs[0]].type])
        for op in main.operators
    ]


def residual_network(b, x):
    def conv(x, channels, seed):
        kernel = noise(channels, x.shape[1], 3, 3, seed=seed) / 8
        return b.conv2d(x, b.constant(kernel), bias=b.constant(noise(channels)), padding=[1, 1, 1, 1])

    x = b.max_pool2d(b.relu(conv(x, 8, 0)), window_dimensions=[3, 3], strides=[2, 2], padding=[1, 1, 1, 1])
    x = b.relu(conv(b.relu(conv(x, 8, 1)), 8, 2) + x)
    x = b.concat([x, b.sigmoid(x) * noise(8, 1, 1)], 1)
    return b.reshape(b.reduce_mean(x, axes=[2, 3], keep_dimensions=True), [1, 16]) @ noise(16, 5)


def test_a_channels_first_network_keeps_one_transpose_and_stays_in_xnnpack(tflite):
    graph = assert_as_reference(tflite, residual_network, noise(1, 3, 12, 12))
    assert lowered_ops(graph).count("transpose") == 1
    assert undelegated(graph._live()._general.executable._interpreter) == {}


def quantized_conv(b, x):
    def parameters(scale, zero, data_type, shape=(1, 1, 1, 1)):
        return b.constant(np.full(shape, scale, np.float32)), b.constant(np.full(shape, zero, data_type))

    def rounded(x, scale):
        pair = parameters(scale, 120, np.uint8)
        return b.dequantize_linear(b.quantize_linear(x, *pair), *pair)

    stored = b.constant((noise(8, 3, 3, 3) * 30).astype(np.int8))
    return rounded(
        b.conv2d(rounded(x, 0.03), b.dequantize_linear(stored, *parameters(0.01, 0, np.int8, (8, 1, 1, 1)))), 0.05
    )


def test_dequantise_convolve_quantise_is_an_int8_convolution(tflite, tmp_path):
    graph = assert_as_reference(tflite, quantized_conv, noise(1, 3, 9, 9), atol=0.0501)
    assert ("CONV_2D", "INT8") in operators(graph, tmp_path / "m.tflite")
    assert {record.data_type for record in graph.placement if record.op == "conv2d"} <= {"int8", "uint8"}


def test_a_product_adds_its_own_bias_and_reads_a_transposed_operand(tflite, tmp_path):
    def write(b, x):
        return (x @ noise(16, 16) + noise(16)) @ b.transpose(x, permutation=[0, 2, 1])

    graph = assert_as_reference(tflite, write, noise(2, 8, 16), atol=1e-4)
    assert [name for name, _ in operators(graph, tmp_path / "m.tflite")] == ["FULLY_CONNECTED", "BATCH_MATMUL"]


def test_an_npu_is_not_claimed_on_the_word_of_an_option(tmp_path):
    for options in ({"dispatch_library_path": tmp_path}, {"delegate": tmp_path / "libnone.so"}):
        with pytest.raises(webnn.NotSupportedError, match="no NPU is available"):
            webnn.create_context(backend="tflite", device="npu", fallback=False, backend_options=options)


def test_it_needs_no_onnx_runtime(tmp_path):
    save_small_model(tmp_path / "m.onnx")
    code = """
        import sys
        sys.modules["onnxruntime"] = None
        import webnn_native as webnn
        model = webnn.load_onnx(sys.argv[1], webnn.create_context(device="cpu"))
        print(model.run({"x": [[1, 2, 3, 4]]})["y"].shape, model.placement[0].backend)
    """
    assert in_new_process(code, tmp_path / "m.onnx").strip() == "(1, 40) tflite"


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the input is copied")
def test_dispatch_reads_a_tensor_in_place(tmp_path, monkeypatch):
    from webnn_native.backends.litert import packed

    context = needs("tflite", cache_dir=tmp_path)
    graph, _ = build(context, lambda b, x: x @ noise(1024, 1024), noise(2, 3, 1024))
    source = context.create_tensor([2, 3, 1024], "float32", writable=True)
    result = context.create_tensor([2, 3, 1024], "float32", readable=True)
    monkeypatch.setattr(packed, "_filled", None)
    monkeypatch.setattr("webnn_native.backends.litert.host_buffers._OVERREAD_BYTES", 0)
    for seed in range(2):
        context.write_tensor(source, noise(2, 3, 1024, seed=seed))
        context.dispatch(graph, {"x0": source}, {"y": result})
        np.testing.assert_allclose(
            context.read_tensor(result), noise(2, 3, 1024, seed=seed) @ noise(1024, 1024), atol=1e-3
        )


@pytest.mark.parametrize("cached", [False, True])
def test_a_new_shape_does_not_round_the_weights_again(tmp_path, monkeypatch, cached):
    from webnn_native.backends.litert import packed
    from webnn_native.passes.optimize.precision import integers

    def built(context):
        b = webnn.MLGraphBuilder(context)
        return b.build({"y": b.tanh(b.input("x", ["n", 256]) @ (noise(256, 256) / 16)) @ noise(256, 256, seed=1)})

    monkeypatch.setattr(packed, "LEAST_BYTES", 0)
    context, general = (
        needs("tflite", precision="int8", cache_dir=tmp_path if cached else None),
        needs("tflite", precision="int8"),
    )
    context._candidates.first.takes_dynamic_dimensions = False
    feeds, graph = [{"x": noise(n, 256)} for n in (1, 2, 5)], built(context)
    expected = [general.compute(built(general), feed)["y"] for feed in feeds]
    for feed, y in zip(feeds, expected):
        np.testing.assert_allclose(context.compute(graph, feed)["y"], y, atol=1e-4)
        monkeypatch.setattr(integers, "rotated", None)  # All rounding goes through it.
