"""A model goes to another process as its path, or else its bytes, and its options."""

import multiprocessing
import pickle
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest

import webnn_native as webnn

from .importers.onnx.models import floats, parse

W = floats(256, 256)


@pytest.fixture
def path(tmp_path):
    model = parse("g (float[batch, 256] x) => (float[batch, 256] y) { h = MatMul(x, w) y = Relu(h) }", w=W)
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, location="weights.bin")
    return tmp_path / "model.onnx"


def test_a_pickle_holds_the_options_and_no_weights(backend, path):
    context = webnn.create_context(backend=backend, device="cpu", threads=1)
    model = webnn.load_onnx(path, context, dims={"batch": 2}, outputs=["h"])
    expected = model.run({"x": floats(2, 256)})["h"]
    data = pickle.dumps(model)
    assert len(data) < 2000
    context.destroy()
    copy = pickle.loads(data)
    assert (copy.inputs, copy.outputs) == (model.inputs, model.outputs)
    np.testing.assert_array_equal(copy.run({"x": floats(2, 256)})["h"], expected)
    assert copy.placement[0].backend == backend


def test_a_worker_loads_a_model_once_however_often_it_is_sent(path):
    first, second = (webnn.load_onnx(path, webnn.create_context(backend="reference")) for _ in range(2))
    assert pickle.loads(pickle.dumps(first)) is pickle.loads(pickle.dumps(first))
    assert pickle.loads(pickle.dumps(second)) is not pickle.loads(pickle.dumps(first))


def test_a_worker_without_the_file_says_so(path):
    model = webnn.load_onnx(path, webnn.create_context(backend="reference"))
    path.unlink()
    with pytest.raises(webnn.OperationError, match=r"model\.onnx"):
        pickle.loads(pickle.dumps(model))


def test_a_process_pool_maps_the_same_weight_file(path):
    model = webnn.load_onnx(path, webnn.create_context(backend="reference"))
    batches = [{"x": floats(rows, 256)} for rows in (1, 2, 3)]
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        for feeds, results in zip(batches, pool.map(model.run, batches)):
            np.testing.assert_allclose(results["y"], np.maximum(feeds["x"] @ W, 0), atol=1e-4)
        if sys.platform == "linux":
            assert str(path.with_name("weights.bin")) in pool.submit(Path("/proc/self/maps").read_text).result()


def test_a_model_without_a_file_pickles_by_value(path):
    model = webnn.load(onnx.load(path), webnn.create_context(backend="reference"), dims={"batch": 2}, outputs=["h"])
    data, x = pickle.dumps(model), floats(2, 256)
    path.unlink()
    for _ in range(2):  # The copy that a worker keeps may have been destroyed by the task before.
        with pickle.loads(data) as copy:
            assert (copy.inputs, copy.outputs) == (model.inputs, model.outputs)
            np.testing.assert_array_equal(copy.run({"x": x})["h"], model.run({"x": x})["h"])
