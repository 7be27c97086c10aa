"""One LiteRT interpreter for every size of the dynamic dimensions."""

import concurrent.futures
import subprocess
import sys

import numpy as np
import pytest

import webnn_native as webnn
from webnn_native.backends.litert import backend

from ..helpers import needs, noise


def attention(b, x):
    batch, length, _ = x.shape
    heads = b.transpose(b.reshape(x @ noise(8, 8), [batch, length, 2, 4]), permutation=[0, 2, 1, 3])
    scores = heads @ b.transpose(heads, permutation=[0, 1, 3, 2])
    mixed = b.softmax(scores + b.triangular(b.expand(b.constant(-1e9), [length, length]), diagonal=1), 3) @ heads
    return b.layer_normalization(b.reshape(b.transpose(mixed, permutation=[0, 2, 1, 3]), x.shape), axes=[2])


def pictures(b, x):
    image = b.reshape(x, [1, *x.shape])
    image = b.transpose(image, permutation=[0, 3, 1, 2])
    small = b.conv2d(image, b.constant(noise(4, 8, 3, 3)), padding=[1, 1, 1, 1], strides=[2, 2])
    pooled = b.max_pool2d(small, window_dimensions=[3, 3], padding=[1, 1, 1, 1])
    doubled = b.resample2d(pooled, sizes=[2 * size for size in pooled.shape[2:]])
    return b.conv_transpose2d(doubled, b.constant(noise(4, 2, 3, 3)), strides=[2, 2], padding=[1, 0, 0, 1])


GRAPHS = {
    "attention": attention,
    "pictures": pictures,
    "last row": lambda b, x: b.slice(b.relu(x), [0, x.shape[1] - 1, 2], [x.shape[0], 1, 4]),
    "second half": lambda b, x: b.slice(b.concat([x, -x], 1), [0, x.shape[1], 0], x.shape) + x,
    "lookup": lambda b, x: b.gather(x, b.constant([0, -1, 99]), axis=1),
    "points": lambda b, x: b.gather_nd(x, b.constant([[0, -1], [7, 0]])),
    "unequal split": lambda b, x: b.concat(b.split(x, [3, 5], axis=2)[::-1], 2),
}


@pytest.fixture
def loads(monkeypatch):
    opened, real = [], backend.open_interpreter
    monkeypatch.setattr(backend, "open_interpreter", lambda *arguments: opened.append(1) or real(*arguments))
    return opened


def runner(name, function):
    context = needs(name, fallback=False)
    b = webnn.MLGraphBuilder(context)
    graph = b.build({"y": function(b, b.input("x", ["batch", "length", 8]))})
    return lambda shape: context.compute(graph, {"x": noise(*shape, 8)})["y"]


@pytest.mark.parametrize("first", [(1, 1), (4, 6)])
@pytest.mark.parametrize("function", GRAPHS.values(), ids=GRAPHS)
def test_every_shape_is_served_by_one_build(loads, function, first):
    ours, reference = runner("tflite", function), runner("reference", function)
    for shape in (first, (3, 5), (1, 9), (5, 1), (1, 1), (3, 5)):
        np.testing.assert_allclose(ours(shape), reference(shape), rtol=1e-4, atol=1e-4, strict=True)
    assert len(loads) == 1


@pytest.mark.filterwarnings("ignore:the graph keeps being built")
def test_many_shapes_from_many_threads(loads):
    ours, reference = runner("tflite", attention), runner("reference", attention)
    shapes = [(batch, length) for batch in range(1, 6) for length in range(1, 21)]
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        for shape, found in zip(shapes, pool.map(ours, shapes)):
            np.testing.assert_allclose(found, reference(shape), atol=1e-4)
    assert len(loads) == 1


@pytest.mark.parametrize("cached", [False, True])
def test_standard_error_has_only_what_the_program_wrote(tmp_path, cached):
    needs("tflite")
    options = {"device": "cpu"} if sys.platform == "win32" else {}  # Under Wine, looking for a GPU prints real errors.
    code = f"""
import sys, numpy as np, webnn_native as webnn
context = webnn.create_context(backend="tflite", cache_dir={str(tmp_path) if cached else None!r}, **{options})
b = webnn.MLGraphBuilder(context)
context.compute(b.build({{"y": b.input("x", [1, 1024]) @ np.ones((1024, 1024))}}), {{"x": np.ones((1, 1024))}})
print("mine", file=sys.stderr)"""
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stderr
    # On Windows, what LiteRT prints after Python has ended is out of reach.
    assert printed.startswith("mine\n") if sys.platform == "win32" else printed == "mine\n"
