"""With a cache folder, a second process neither parses nor translates a model."""

import json
import os
import pickle
import shutil

import numpy as np
import onnx
import pytest
from onnx import helper

import webnn_native as webnn
from webnn_native.cache import serialization
from webnn_native.cache.store import Store

from ..helpers import in_new_process, needs, noise, require_installed, save_model

LAYERS = 9
RUN = """
    import json, sys, numpy as np, webnn_native as webnn
    model = webnn.load(sys.argv[1], webnn.create_context(backend=sys.argv[3], device="cpu", cache_dir=sys.argv[2]))
    y = model.run({"x": np.ones((2, 40))})["y"]
    print(json.dumps([y.tolist(), [record.label for record in model.placement], list(sys.modules)]))
"""


def write(path, seed=0, external=False):
    """Returns the answer for ones."""
    nodes, weights, y = [], {f"w{i}": noise(40, 40, seed=seed + i) / 6 for i in range(LAYERS)}, np.ones((2, 40))
    names = ["x", *(f"v{i}" for i in range(1, LAYERS)), "y"]
    for i, (name, weight) in enumerate(weights.items()):
        nodes.append(helper.make_node("MatMul", [names[i], name], [f"p{i}"], f"product{i}"))
        nodes.append(helper.make_node("Tanh", [f"p{i}"], [names[i + 1]], f"tanh{i}"))
        y = np.tanh(y @ weight)
    save_model(path, nodes, {"x": ["n", 40]}, {"y": ["n", 40]}, weights)
    if external:
        path.with_name("w.bin").unlink(missing_ok=True)
        onnx.save(onnx.load(path), path, save_as_external_data=True, location="w.bin")
    return y


def answer(path, cache, backend="onnxruntime"):
    return webnn.load(path, needs(backend, cache_dir=cache)).run({"x": np.ones((2, 40))})["y"]


@pytest.mark.parametrize("name", ["onnxruntime", "tflite"])
def test_the_second_process_imports_neither_onnx_nor_the_passes(tmp_path, name):
    require_installed(name)
    expected = write(tmp_path / "m.onnx")
    cold, warm = (json.loads(in_new_process(RUN, tmp_path / "m.onnx", tmp_path / "cache", name)) for _ in range(2))
    np.testing.assert_allclose(warm[0], expected, atol=1e-5)
    assert warm[:2] == cold[:2] and "onnx" in cold[2]
    assert not {"onnx", "webnn_native.compile.pipeline", "asyncio"} & set(warm[2])
    assert {entry.model for entry in Store(tmp_path / "cache").entries()} == {"m.onnx"}


def test_a_drop_in_session_starts_warm_too(tmp_path):
    require_installed("onnxruntime")
    expected = write(tmp_path / "m.onnx")
    program = """
        import json, sys, numpy as np, webnn_native as webnn
        session = webnn.InferenceSession(sys.argv[1], context=webnn.create_context(device="cpu", cache_dir=sys.argv[2]))
        (y,) = session.run(None, {session.get_inputs()[0].name: np.ones((2, 40), np.float32)})
        print(json.dumps([y.tolist(), "onnx" in sys.modules]))
    """
    cold, warm = (json.loads(in_new_process(program, tmp_path / "m.onnx", tmp_path / "cache")) for _ in range(2))
    np.testing.assert_allclose(warm[0], expected, atol=1e-5)
    assert cold[1] and not warm[1]


@pytest.mark.parametrize("external", [False, True])
def test_a_change_at_the_same_size_and_date_is_noticed(tmp_path, external):
    path, changed = tmp_path / "m.onnx", tmp_path / ("w.bin" if external else "m.onnx")
    write(path, 0, external)
    answer(path, tmp_path / "cache")
    before = changed.stat()
    expected = write(path, 100, external)
    os.utime(changed, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert changed.stat().st_size == before.st_size
    for _ in range(2):
        np.testing.assert_allclose(answer(path, tmp_path / "cache"), expected, atol=1e-5)


@pytest.mark.parametrize("lost", ["model", "translation", "passes", "onnxruntime"])
def test_any_entry_may_be_lost(tmp_path, lost):
    expected = write(tmp_path / "m.onnx")
    answer(tmp_path / "m.onnx", tmp_path / "cache")
    (entry,) = [entry for entry in Store(tmp_path / "cache").entries() if entry.kind == lost]
    shutil.rmtree(entry.folder)
    np.testing.assert_allclose(answer(tmp_path / "m.onnx", tmp_path / "cache"), expected, atol=1e-5)


def test_a_remembered_model_can_do_all_that_a_parsed_one_can(tmp_path):
    expected, x = write(tmp_path / "m.onnx"), np.ones((2, 40))
    answer(tmp_path / "m.onnx", tmp_path / "cache")
    model = webnn.load(tmp_path / "m.onnx", context := needs("tflite", cache_dir=tmp_path / "cache"), dims={"n": 2})
    model.build().export(tmp_path / "out.onnx")
    builder = webnn.MLGraphBuilder(context)
    applied = builder.build(model.apply(builder, {"x": builder.input("x", [2, 40])}))
    others = pickle.loads(pickle.dumps(model)), webnn.load(tmp_path / "out.onnx", context)
    for found in (context.compute(applied, {"x": x}), *(other.run({"x": x}) for other in others)):
        np.testing.assert_allclose(found["y"], expected, atol=1e-5)
    assert webnn.parity(model, {"x": x}, backends=["tflite"]).ok


def test_a_file_that_changes_after_a_warm_load_is_never_misread(tmp_path):
    write(tmp_path / "m.onnx")
    answer(tmp_path / "m.onnx", tmp_path / "cache")
    model = webnn.load(tmp_path / "m.onnx", needs("reference", cache_dir=tmp_path / "cache"))
    write(tmp_path / "m.onnx", 100)
    with pytest.raises(webnn.OperationError, match="has changed"):
        model.run({"x": np.ones((2, 40))})


@pytest.mark.parametrize("foreign", [os.getcwd, webnn.load, webnn.MLContext])
def test_an_entry_can_hold_only_the_ir(foreign):
    with pytest.raises(pickle.UnpicklingError, match="not a part of the IR"):
        serialization.loads(pickle.dumps(foreign), lambda _: None)
