import gc
import json
import weakref

import numpy as np
import onnx
import pytest

import webnn_native as webnn

from ..helpers import assert_as_reference, assert_same, build, needs, noise, run


def exported_initializers(function, x, path):
    """For each constant of the exported model: its size in bytes, and whether it is inline."""
    build(webnn.create_context(backend="reference"), function, x)[0].export(path)
    found = onnx.load(path, load_external_data=False).graph.initializer
    return sorted(
        (int(np.prod(t.dims)) * onnx.helper.tensor_dtype_to_np_dtype(t.data_type).itemsize, not t.external_data)
        for t in found
    )


@pytest.mark.parametrize(("size", "inline"), [(127, True), (128, False)])
def test_a_constant_is_inline_below_128_bytes(context, tmp_path, size, inline):
    x, weight = np.zeros(1, np.uint8), np.arange(size, dtype=np.uint8)

    def write(b, x):
        return b.concat([x, b.constant(weight)], 0)

    assert exported_initializers(write, x, tmp_path / "m.onnx") == [(size, inline)]
    assert (tmp_path / "m.onnx.data").exists() is not inline
    assert_same(run(context, write, x), [0, *weight])


def test_the_sizes_of_a_long_split_stay_inline(tmp_path):
    sizes = list(range(1, 121))

    def write(b, x):
        return b.concat(b.split(x, sizes)[::-1], 0)

    assert exported_initializers(write, noise(sum(sizes)), tmp_path / "m.onnx") == [(960, True)]


@pytest.mark.parametrize(("channels", "inline"), [(31, True), (32, False)])
def test_the_scale_and_bias_of_a_normalisation_follow_the_rule(context, tmp_path, channels, inline):
    x, scale, bias = noise(1, channels, 3, 3), noise(channels), noise(channels, seed=1)

    def write(b, x):
        return b.instance_normalization(x, scale=b.constant(scale), bias=b.constant(bias))

    assert exported_initializers(write, x, tmp_path / "m.onnx") == [(4 * channels, inline)] * 2
    standard = (x - x.mean((2, 3), keepdims=True)) / np.sqrt(x.var((2, 3), keepdims=True) + 1e-5)
    np.testing.assert_allclose(run(context, write, x), standard * scale[:, None, None] + bias[:, None, None], atol=1e-5)


def test_an_array_is_copied_unless_it_is_borrowed(context):
    weight = noise(64)
    builder = webnn.MLGraphBuilder(context)
    x = builder.input("x", [64])
    copied, borrowed = builder.constant(weight), builder.constant(weight, copy=False)
    assert np.shares_memory(borrowed._value.weight.array(), weight)
    weight[:] = 7
    graph = builder.build({"copied": x + copied, "borrowed": x + borrowed})
    results = context.compute(graph, {"x": np.zeros(64)})
    assert_same(results["copied"], noise(64))
    assert_same(results["borrowed"], [7] * 64)


def test_a_borrowed_array_lives_as_long_as_its_graph(context):
    weight = noise(300, 64).copy()
    builder, owner = webnn.MLGraphBuilder(context), weakref.ref(weight)
    graph = builder.build({"y": builder.gather(builder.constant(weight, copy=False), builder.input("i", [], "int32"))})
    del weight
    gc.collect()
    assert_same(context.compute(graph, {"i": 299})["y"], noise(300, 64)[299])
    graph.destroy()
    assert owner() is None


@pytest.mark.parametrize("offset", [0, 3, 64, 70_000])
def test_external_data_outlives_its_file(context, tmp_path, offset):
    weight, x = noise(64, 32), noise(2, 64)
    (path := tmp_path / "poids é 重.bin").write_bytes(bytes(offset) + weight.tobytes())
    graph, feeds = build(context, lambda b, x: x @ b.constant(webnn.ExternalData(path, [64, 32], "float32", offset)), x)
    path.unlink()
    np.testing.assert_allclose(context.compute(graph, feeds)["y"], x @ weight, atol=1e-4)


@pytest.mark.parametrize("content", [None, b"", bytes(255)])
def test_a_short_or_missing_file_fails_at_build(context, tmp_path, content):
    if content is not None:
        (tmp_path / "w.bin").write_bytes(content)
    with pytest.raises(webnn.OperationError, match=r"w\.bin"):
        build(context, lambda b, x: x + b.constant(webnn.ExternalData(tmp_path / "w.bin", [64], "float32")), noise(64))


def test_a_constant_tensor_serves_several_graphs(context):
    tensor = context.create_constant_tensor(noise(64))
    graphs = [build(context, lambda b, x, n=n: x * n + b.constant(tensor), noise(64)) for n in (1, 2)]
    tensor.destroy()
    for n, (graph, feeds) in enumerate(graphs, 2):
        np.testing.assert_allclose(context.compute(graph, feeds)["y"], noise(64) * n, rtol=1e-6)


def test_load_weights(context, tmp_path):
    arrays = {"a": noise(3, 40), "half": noise(5).astype(np.float16), "ids": np.arange(4), "flag": np.array([True])}
    pytest.importorskip("safetensors.numpy").save_file(arrays, tmp_path / "w.safetensors", metadata={"k": "v"})
    weights = webnn.load_weights(tmp_path / "w.safetensors")
    assert weights.keys() == arrays.keys()
    builder = webnn.MLGraphBuilder(context)
    graph = builder.build({name: builder.identity(builder.constant(data)) for name, data in weights.items()})
    for name, result in context.compute(graph, {}).items():
        np.testing.assert_array_equal(result, arrays[name])


def safetensors_bytes(entry, data):
    header = json.dumps({"w": entry}).encode()
    return len(header).to_bytes(8, "little") + header + data


def test_bfloat16_is_converted_on_request(context, tmp_path):
    entry = {"dtype": "BF16", "shape": [2], "data_offsets": [0, 4]}
    (tmp_path / "w").write_bytes(safetensors_bytes(entry, bytes([0x80, 0x3F, 0x20, 0xC0])))
    weight = webnn.load_weights(tmp_path / "w")["w"]
    assert_same(run(context, lambda b, x: x + b.constant(weight, "float32"), np.zeros(2, np.float32)), [1, -2.5])
    with pytest.raises(TypeError, match="bfloat16"):
        webnn.MLGraphBuilder(context).constant(weight)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "LFS"),
        (safetensors_bytes({"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}, bytes(7)), "cut short"),
        (safetensors_bytes({"dtype": "F32", "shape": [3], "data_offsets": [0, 8]}, bytes(8)), "do not fit"),
        (safetensors_bytes({"dtype": "F8_E5M2", "shape": [1], "data_offsets": [0, 1]}, bytes(1)), "lacks"),
        (safetensors_bytes([], b""), "damaged"),
    ],
    ids=range(6),
)
def test_a_bad_safetensors_file(tmp_path, content, cause):
    (tmp_path / "w.safetensors").write_bytes(content)
    with pytest.raises(webnn.OperationError, match=rf"w\.safetensors.*{cause}"):
        webnn.load_weights(tmp_path / "w.safetensors")


def test_onnx_runtime_without_files_in_memory(monkeypatch, tmp_path):
    """As release 1.23 is."""
    context = needs("onnxruntime")
    monkeypatch.delattr("onnxruntime.SessionOptions.add_external_initializers_from_files_in_memory", raising=False)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    graph = assert_as_reference(context, lambda b, x: x @ noise(64, 64), noise(1, 64))
    assert len(list(tmp_path.glob("*/weights.bin"))) == 1
    graph.destroy()
    assert not list(tmp_path.iterdir())
