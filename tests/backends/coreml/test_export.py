"""Packages, saved and then loaded again by coremltools."""

import json
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import webnn_native as webnn

from .evaluator import Package

pytestmark = pytest.mark.usefixtures("coremltools")


@pytest.fixture
def b():
    return webnn.MLGraphBuilder(webnn.create_context(backend="reference"))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.mlpackage"


def exported(b, outputs, path):
    b.build(outputs).export(path)
    return Package.open(path)


def recorded(package):
    return {key.removeprefix("webnn_native."): json.loads(text) for key, text in package.metadata.items()}


def weight_bytes(path):
    return sum(file.stat().st_size for file in path.rglob("weight.bin"))


def test_arg_max_and_its_cast_are_one_operator(b, path):
    found = b.arg_max(b.input("x", [2, 3]), 1, output_data_type="int64")
    package = exported(b, {"y": b.cast(found, "int32")}, path)
    assert package.operators == ["reduce_argmax"]
    assert package.evaluate({"x": [[1, 5, 2], [7, 0, 3]]})["y"].tolist() == [1, 0]


def test_a_split_into_120_unequal_parts_is_one_operator(b, path):
    sizes = list(range(1, 121))
    parts = b.split(b.input("x", [sum(sizes)]), sizes)
    package = exported(b, {f"y{index}": part for index, part in enumerate(parts)}, path)
    assert package.operators == ["split"]
    results = package.evaluate({"x": np.arange(sum(sizes))})
    assert [part.size for part in results.values()] == sizes
    assert np.concatenate(list(results.values())).tolist() == list(range(sum(sizes)))


def test_no_pass_or_epsilon_changes_the_answer(b, path):
    x = b.input("x", [3])
    outputs = {"root": b.sqrt(b.pow(x, b.constant(2.0))), "log": b.log(b.abs(x)), "inverse": b.reciprocal(x)}
    outputs["masked"] = b.where(b.lesser(x, b.constant(0.0)), b.constant(-np.inf), x)
    package = exported(b, outputs, path)
    results = package.evaluate({"x": [-2, 0, 2.0**-20]})
    assert results["root"].tolist() == [2, 0, 2.0**-20]
    assert results["log"][1] == -np.inf
    assert results["inverse"].tolist() == [-0.5, np.inf, 2**20]
    assert results["masked"].tolist() == [-np.inf, 0, 2.0**-20]
    assert package.spec.specificationVersion == 8  # iOS 17 and macOS 14.
    assert recorded(package) == {}


def test_metadata_records_names_types_and_shapes(b, path):
    ids, scale = b.input("token.ids", [2], "int64"), b.input("token_ids", [])
    outputs = {"0": b.reverse(ids), "token_ids": b.reshape(scale + 1, [1] * 6), "state": b.is_nan(scale)}
    package = exported(b, outputs, path)
    notes = recorded(package)
    assert notes.pop("renamed_inputs") == {"token.ids": "token_ids_1"}
    assert notes.pop("renamed_outputs") == {"0": "var_0", "token_ids": "token_ids_2", "state": "var_state"}
    assert notes == {
        "input_limits": {"format_version": 1, "largest_magnitudes": {"token.ids": 2**24}},
        "input_types": {"token.ids": "int64"},
        "input_shapes": {"token_ids": []},
        "output_types": {"0": "int64", "state": "uint8"},
        "output_shapes": {"token_ids": [1] * 6, "state": []},
    }
    results = package.evaluate({"token_ids_1": [4, 5], "token_ids": [2]})
    assert [result.tolist() for result in results.values()] == [[5, 4], [3], [0]]


def test_outputs_that_need_no_work(b, path):
    x = b.input("op_0_0", [2])
    y = b.relu(x)
    package = exported(b, {"a": y, "b": y, "c": b.identity(x), "d": b.neg(b.constant([1, 2], "int64"))}, path)
    results = package.evaluate({"op_0_0": [-1, 1]})
    assert [result.tolist() for result in results.values()] == [[0, 1], [0, 1], [-1, 1], [-1, -2]]


def test_a_graph_without_inputs_gets_a_placeholder(b, path):
    package = exported(b, {"y": b.relu(b.constant([1.0, -1.0]))}, path)
    assert package.evaluate({recorded(package)["placeholder_input"]: [0]})["y"].tolist() == [1, 0]


def test_a_tied_weight_is_stored_once(b, path):
    table = np.random.default_rng(0).normal(size=(1200, 256)).astype(np.float32)
    weight = b.constant(table)
    logits = b.gather(weight, b.input("ids", [2], "int64")) @ b.transpose(weight)
    package = exported(b, {"logits": logits, "mean": b.reduce_mean(weight, axes=[0])}, path)
    assert table.nbytes < weight_bytes(path) < 1.01 * table.nbytes
    assert "transpose" not in package.operators
    results = package.evaluate({"ids": [3, -1]})
    np.testing.assert_allclose(results["logits"], table[[3, -1]] @ table.T, atol=1e-3)
    np.testing.assert_allclose(results["mean"], table.mean(0), atol=1e-6)


def test_quantised_weights_stay_bytes(b, path):
    steps = np.random.default_rng(0).integers(-128, 128, (64, 64), np.int8)
    weight = b.dequantize_linear(b.constant(steps), b.constant([[0.5]]), b.constant([[0]], "int8"))
    package = exported(b, {"y": b.input("x", [64, 64]) @ weight}, path)
    assert weight_bytes(path) < 1.1 * steps.size
    assert np.array_equal(package.evaluate({"x": np.eye(64)})["y"], steps / 2)


def test_a_large_result_of_constants_is_left_to_core_ml(b, path):
    graph = b.build({"y": b.expand(b.constant([1.0, 2.0]), [2**25, 2]) + b.input("x", [1])})
    tracemalloc.start()
    try:
        graph.export(path)
        assert tracemalloc.get_traced_memory()[1] < 2**25
    finally:
        tracemalloc.stop()


def test_what_cannot_be_exact_is_refused_by_name(b, path):
    x = b.input("x", [2], "int64")
    graph = b.build(
        {
            "y": b.mul(x, b.constant(2**30, "int64"), label="scale"),
            "z": b.max(x, b.constant(2**31, "int64"), label="floor"),
        }
    )
    with pytest.raises(webnn.NotSupportedError, match=r"mul \[scale\].*2147483648 does not fit int32: max \[floor\]"):
        graph.export(path)
    assert not list(path.parent.iterdir())


def test_a_constant_output_that_does_not_fit_is_refused(b, path):
    with pytest.raises(webnn.NotSupportedError, match="the output 'y' may not fit int32"):
        b.build({"y": b.identity(b.constant([2**53 + 1], "int64"))}).export(path)


def test_only_a_package_is_replaced(b, path):
    graph = b.build({"y": b.relu(b.input("x", [1]))})
    graph.export(path)
    (path / "stale").touch()
    graph.export(path)
    assert sorted(file.name for file in path.iterdir()) == ["Data", "Manifest.json"]
    (path / "Manifest.json").unlink()
    with pytest.raises(webnn.OperationError, match="a folder with other files"):
        graph.export(path)
    assert (path / "Data").exists()
    with pytest.raises(webnn.OperationError, match="cannot write"):
        graph.export(path / "missing" / "model.mlpackage")
    assert list(path.parent.iterdir()) == [path]


def test_exports_from_several_threads(b, tmp_path):
    x = b.input("x", [2])
    for _ in range(30):
        x = x + 1
    graph, paths = b.build({"y": x}), [tmp_path / f"{index}.mlpackage" for index in range(4)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(graph.export, paths))
    assert [Package.open(path).evaluate({"x": [0, 1]})["y"].tolist() for path in paths] == [[30, 31]] * 4


def test_coremltools_is_imported_late_and_quietly(path):
    script = """
import sys, webnn_native as webnn
if sys.platform != "darwin":
    from webnn_native.backends.coreml.backend import CoreMLBackend
    assert CoreMLBackend.missing("cpu", None)
b = webnn.MLGraphBuilder(webnn.create_context(backend="reference"))
graph = b.build({"y": b.relu(b.input("x", [1]))})
assert "coremltools" not in sys.modules
graph.export(sys.argv[1])
"""
    done = subprocess.run([sys.executable, "-c", script, path], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
