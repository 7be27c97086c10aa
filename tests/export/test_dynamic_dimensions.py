"""One exported file for many sizes."""

import numpy as np
import pytest
from onnx import helper

import webnn_native as webnn

from ..backends.coreml.evaluator import Package, allowed_shapes
from ..helpers import noise, save_model
from .baselines import SUFFIXES, baseline, require_format

REFERENCE = webnn.create_context(backend="reference")


def encoder(context=REFERENCE, positions=40):
    """Two heads, a mask and a table of positions, as BERT has."""
    b = webnn.MLGraphBuilder(context)
    ids, mask = b.input("ids", ["batch", "length"], "int64"), b.input("mask", ["batch", "length"])
    batch, length = ids.shape
    x = b.gather(b.constant(noise(50, 16)), ids) + b.slice(b.constant(noise(positions, 16)), [0, 0], [length, 16])

    def dense(x, seed):
        return x @ (noise(16, 16, seed=seed) / 4) + noise(16, seed=seed)

    def heads(seed, order):
        return b.transpose(b.reshape(dense(x, seed), [batch, length, 2, 8]), permutation=order)

    hidden = b.reshape((1 - mask) * -1e9, [batch, 1, 1, length])
    weights = b.softmax(heads(1, [0, 2, 1, 3]) @ heads(2, [0, 2, 3, 1]) * 0.25 + hidden, 3)
    mixed = b.reshape(b.transpose(weights @ heads(3, [0, 2, 1, 3]), permutation=[0, 2, 1, 3]), [batch, length, 16])
    x = b.layer_normalization(x + dense(mixed, 4), axes=[2], scale=b.constant(noise(16)), bias=b.constant(noise(16)))
    return b.build({"y": dense(b.gelu(dense(x, 5)), 6) + x})


def tokens(batch, length):
    mask = np.ones((batch, length), np.float32)
    mask[-1, length // 2 + 1 :] = 0
    return {"ids": np.arange(batch * length).reshape(batch, length) % 50, "mask": mask}


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_one_file_serves_each_size(tmp_path, suffix):
    require_format(suffix)
    graph = encoder()
    graph.export(path := tmp_path / f"m{suffix}")
    for feeds in (tokens(1, 1), tokens(3, 7), tokens(2, 40)):
        np.testing.assert_allclose(baseline(path, feeds)["y"], REFERENCE.compute(graph, feeds)["y"], atol=1e-4)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_sizes_that_are_quotients(tmp_path, suffix):
    require_format(suffix)
    b = webnn.MLGraphBuilder(REFERENCE)
    x = b.max_pool2d(
        b.conv2d(b.input("x", ["n", 2, "h", "w"]), b.constant(noise(4, 2, 5, 5)), strides=[2, 2]),
        window_dimensions=[2, 2],
    )
    graph = b.build({"y": b.reshape(x, [x.shape[0], 4, x.shape[2] * x.shape[3]])})
    graph.export(path := tmp_path / f"m{suffix}")
    for feeds in ({"x": noise(1, 2, 7, 7)}, {"x": noise(2, 2, 12, 15)}):
        np.testing.assert_allclose(baseline(path, feeds)["y"], REFERENCE.compute(graph, feeds)["y"], atol=1e-4)


def test_one_interpreter_is_resized_again_and_again(tmp_path):
    interpreter = pytest.importorskip("ai_edge_litert.interpreter").Interpreter
    graph = encoder()
    graph.export(tmp_path / "m.tflite")
    run = interpreter(str(tmp_path / "m.tflite")).get_signature_runner()
    for feeds in (tokens(2, 9), tokens(3, 4), tokens(2, 9)):
        np.testing.assert_allclose(run(**feeds)["y"], REFERENCE.compute(graph, feeds)["y"], atol=1e-4)


def test_tflite_marks_its_dynamic_dimensions(tmp_path):
    interpreter = pytest.importorskip("ai_edge_litert.interpreter").Interpreter
    encoder().export(tmp_path / "m.tflite", dims={"batch": 2, "length": range(8, 41)})
    found = interpreter(str(tmp_path / "m.tflite")).get_input_details()
    assert [(each["shape"].tolist(), each["shape_signature"].tolist()) for each in found] == [([2, 8], [2, -1])] * 2


@pytest.mark.parametrize(
    ("dims", "allowed", "version"),
    [
        ({}, (range(1, 4097), range(1, 41)), 8),
        ({"batch": 1, "length": range(4, 33)}, (range(1, 2), range(4, 33)), 8),
        ({"batch": 1, "length": [16, 8]}, [(1, 16), (1, 8)], 9),
        ({"batch": [1, 2], "length": range(8, 17, 8)}, [(1, 8), (1, 16), (2, 8), (2, 16)], 9),
    ],
)
def test_core_ml_gets_ranges_or_lists(tmp_path, dims, allowed, version):
    require_format(".mlpackage")
    graph = encoder()
    graph.export(tmp_path / "m.mlpackage", dims=dims)
    package, feeds = Package.open(tmp_path / "m.mlpackage"), tokens(1, 8)
    assert [*map(allowed_shapes, package.description.input)] == [allowed] * 2
    assert package.spec.specificationVersion == version
    np.testing.assert_allclose(package.evaluate(feeds)["y"], REFERENCE.compute(graph, feeds)["y"], atol=1e-4)


@pytest.mark.parametrize(
    ("dims", "error", "message"),
    [
        ({"lenght": 3}, TypeError, "keys from"),
        ({"length": 0}, TypeError, "from 1 up"),
        ({"length": (1, 8)}, TypeError, "a range or a list"),
        ({"length": range(1, 42)}, TypeError, "allows .*41.* needs"),
        ({"length": [8, 16]}, webnn.NotSupportedError, r"cannot mix.*\['batch'\]"),
        ({"length": [*range(1, 41)], "batch": [1, 2, 3, 4]}, webnn.NotSupportedError, "128 shapes at most"),
    ],
)
def test_bad_sizes(tmp_path, dims, error, message):
    with pytest.raises(error, match=message):
        encoder().export(tmp_path / "m.mlpackage", dims=dims)


def _quantized_in_blocks(b, x):
    parameters = b.constant(np.array([[0.25, 0.5]], np.float32)), b.constant(np.array([[3, -2]], np.int8))
    return b.dequantize_linear(b.quantize_linear(x, *parameters), *parameters)


def _scattered_elements(b, x):
    indices = b.expand(b.constant(np.array([[3, 0]], np.int32)), [x.shape[0], 2])
    return b.scatter_elements(x, indices, -b.slice(x, [0, 0], indices.shape), axis=1)


WITH_A_BATCH = {
    "quantised in blocks": _quantized_in_blocks,
    "edges repeated": lambda b, x: b.pad(x, [0, 5], [0, 1], mode="edge"),
    "a row scattered": lambda b, x: b.scatter_nd(x, b.constant([[-1]], "int32"), b.constant(noise(1, 4))),
    "elements scattered": _scattered_elements,
}


@pytest.mark.parametrize("suffix", [".tflite", ".mlpackage"])
@pytest.mark.parametrize("case", WITH_A_BATCH)
def test_decompositions_keep_a_batch(tmp_path, case, suffix):
    require_format(suffix)
    b = webnn.MLGraphBuilder(REFERENCE)
    graph = b.build({"y": WITH_A_BATCH[case](b, b.input("x", ["batch", 4]))})
    graph.export(path := tmp_path / f"m{suffix}")
    for feeds in ({"x": noise(1, 4)}, {"x": noise(5, 4)}):
        np.testing.assert_array_equal(baseline(path, feeds)["y"], REFERENCE.compute(graph, feeds)["y"])


def test_a_refusal_blames_the_dimensions_only_if_numbers_would_help(tmp_path):
    require_format(".tflite")
    b = webnn.MLGraphBuilder(REFERENCE)
    graph = b.build({"y": b.pad(b.input("x", ["n", 4]), [2, 0], [0, 0], mode="edge", label="margin")})
    with pytest.raises(webnn.NotSupportedError, match=r"dimensions \['n'\], .* fixed sizes: pad \[margin\]; give"):
        graph.export(tmp_path / "m.tflite")
    graph.export(tmp_path / "m.tflite", dims={"n": 3})
    b = webnn.MLGraphBuilder(REFERENCE)
    graph = b.build({"y": b.input("x", ["n"], "uint64") / b.input("z", ["n"], "uint64")})
    with pytest.raises(webnn.NotSupportedError, match=r"has no div for uint64: div$"):
        graph.export(tmp_path / "m.tflite")


@pytest.mark.parametrize("first", [0, 2])
def test_a_table_of_positions_limits_the_length(tmp_path, first):
    nodes = [
        helper.make_node("Size", ["x"], ["length"]),
        helper.make_node("Add", ["first", "length"], ["end"]),
        helper.make_node("Range", ["first", "end", "one"], ["positions"]),
        helper.make_node("Gather", ["table", "positions"], ["rows"]),
        helper.make_node("Add", ["x", "rows"], ["y"]),
    ]
    constants = {"first": np.array(first), "one": np.array(1), "table": noise(40 + first)}
    model = webnn.load(save_model(tmp_path / "m.onnx", nodes, {"x": ["n"]}, {"y": ["n"]}, constants), REFERENCE)
    assert REFERENCE.compute(model.build(), {"x": np.zeros(40)})["y"].tolist() == constants["table"][first:].tolist()
    with pytest.raises(TypeError, match=r"gather.* needs"):
        REFERENCE.compute(model.build(), {"x": np.zeros(41)})
    with pytest.raises(TypeError, match=r"gather.* needs"):
        model.build().export(tmp_path / "m.tflite", dims={"n": 41})
    require_format(".mlpackage")
    model.build().export(tmp_path / "m.mlpackage")
    assert allowed_shapes(Package.open(tmp_path / "m.mlpackage").description.input[0]) == (range(1, 41),)


@pytest.mark.parametrize("suffix", [".onnx", ".tflite", ".aimodel"])
def test_a_file_fails_past_a_size_that_its_translation_assumed(tmp_path, suffix):
    require_format(suffix)
    nodes, bounds = (
        [helper.make_node("Slice", ["x", "start", "end"], ["y"])],
        {"start": np.int64([0]), "end": np.int64([512])},
    )
    source = save_model(tmp_path / "truncating.onnx", nodes, {"x": ["n"]}, {"y": ["m"]}, bounds)
    webnn.load(source, REFERENCE).build().export(path := tmp_path / f"m{suffix}")
    for count in (2, 512):
        np.testing.assert_array_equal(baseline(path, {"x": noise(count)})["y"], noise(count))
    with pytest.raises(Exception, match=r"needs n <= 512|out of bounds|out of range"):
        baseline(path, {"x": noise(513)})
