"""`compute`, `dispatch` and tensors, on data as users have it."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import webnn_native as webnn

from ..helpers import assert_same, build, noise


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


def misaligned(array):
    return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


FORMS = {
    "list": lambda a: a.tolist(),
    "wider": lambda a: a.astype(np.float64 if a.dtype.kind == "f" else np.int64),
    "narrower": lambda a: a.astype(np.float16 if a.dtype.kind == "f" else np.int32),
    "longlong": lambda a: a.astype(np.longlong),
    "column-major": np.asfortranarray,
    "strided": lambda a: np.repeat(a, 2, axis=1)[:, ::2],
    "reversed": lambda a: a[::-1].copy()[::-1],
    "big-endian": lambda a: a.astype(a.dtype.newbyteorder(">")),
    "read-only": read_only,
    "misaligned": misaligned,
    "subclass": np.ma.asarray,
    "DLPack": OnlyDLPack,
    "memoryview": memoryview,
}


@pytest.mark.parametrize("data_type", ["float32", "int32", "int64"])
def test_every_form_of_input(context, data_type):
    x = np.arange(-6, 6).reshape(3, 4).astype(data_type)
    graph, _ = build(context, lambda b, x: b.transpose(x + x), x)
    for name, form in FORMS.items():
        np.testing.assert_array_equal(context.compute(graph, {"x0": form(x)})["y"], 2 * x.T, name, strict=True)


@pytest.mark.parametrize(
    ("inputs", "error", "message"),
    [
        ({}, TypeError, r"missing \['x0'\]"),
        ({"x0": [1, 2], "z": 1}, TypeError, r"unknown \['z'\]"),
        ([[1, 2]], TypeError, "must be a dict"),
        ({"x0": [1, 2, 3]}, TypeError, r"shape \[2\]; got \[3\]"),
        ({"x0": [1.0, 2.0]}, TypeError, "must be int32; got float64"),
        ({"x0": ["a", "b"]}, TypeError, "real numbers"),
        ({"x0": [1, [2]]}, TypeError, "cannot be read"),
        ({"x0": None}, TypeError, "real numbers"),
        ({"x0": [0, 2**31]}, OverflowError, r"'x0' has the value 2147483648 at index \[1\]"),
        ({"x0": [0, 2**70]}, OverflowError, "does not fit"),
    ],
)
def test_bad_inputs(context, inputs, error, message):
    graph, _ = build(context, lambda b, x: -x, np.zeros(2, np.int32))
    with pytest.raises(error, match=message):
        context.compute(graph, inputs)


def test_results_belong_to_the_caller(context):
    builder = webnn.MLGraphBuilder(context)
    x = builder.input("x", [4])
    doubled = x + x
    outputs = {"a": doubled, "b": doubled, "x": builder.identity(x), "c": builder.identity(builder.constant(noise(4)))}
    graph, given = builder.build(outputs), np.ones(4, np.float32)
    first = context.compute(graph, {"x": given})
    for name in "axc":
        first[name][:] = 9
    second = context.compute(graph, {"x": 3 * given})
    assert [first["b"][0], given[0], second["a"][0], second["c"][0]] == [2, 1, 6, noise(4)[0]]


def test_an_input_that_a_pass_made_needless_is_accepted(context):
    def write(b, x, unused):
        return b.slice(b.concat([x, b.relu(unused)], 0), [0], [2])

    graph, feeds = build(context, write, noise(2), noise(3))
    assert_same(context.compute(graph, feeds)["y"], noise(2))


def test_dispatch_hands_a_state_on(context):
    graph, _ = build(context, lambda b, x: x * 2 + 1, noise(2, 3))
    state, other = (context.create_tensor([2, 3], "float32", readable=True, writable=True) for _ in range(2))
    assert_same(context.read_tensor(state), np.zeros((2, 3)))
    for _ in range(3):
        context.dispatch(graph, {"x0": state}, {"y": other})
        state, other = other, state
    out = np.empty(6, np.float32)
    assert context.read_tensor(state, out) is out
    assert_same(out, [7] * 6)


@pytest.mark.parametrize("data_type", ["float16", "int8", "uint32", "int64", "uint64"])
def test_dispatch_in_each_type(context, data_type):
    x = np.arange(6).reshape(2, 3).astype(data_type)
    graph, _ = build(context, lambda b, x: b.reshape(x, [6]), x)
    source = context.create_tensor([2, 3], data_type, writable=True)
    target = context.create_tensor([6], data_type, readable=True)
    for value in (x, x.ravel().tolist(), x.tobytes()):
        context.write_tensor(source, np.zeros_like(x))
        context.write_tensor(source, value)
        context.dispatch(graph, {"x0": source}, {"y": target})
        assert_same(context.read_tensor(target), x.ravel(), data_type)


def test_tensors_are_checked(context):
    graph, _ = build(context, lambda b, x: -x, noise(2))
    plain, longer, integers = (context.create_tensor(*a) for a in (([2], "float32"), ([3], "float32"), ([2], "int32")))
    writable = context.create_tensor([2], "float32", writable=True)
    for message, call in {
        "readable=True": lambda: context.read_tensor(plain),
        "writable=True": lambda: context.write_tensor(plain, [1, 2]),
        "must have 8 bytes": lambda: context.write_tensor(writable, bytes(7)),
        "only one of": lambda: context.dispatch(graph, {"x0": plain}, {"y": plain}),
        "must have the shape": lambda: context.dispatch(graph, {"x0": plain}, {"y": longer}),
        "must be float32": lambda: context.dispatch(graph, {"x0": integers}, {"y": plain}),
        "must be an MLTensor": lambda: context.dispatch(graph, {"x0": noise(2)}, {"y": plain}),
        "is constant": lambda: context.dispatch(graph, {"x0": context.create_constant_tensor(noise(2))}, {"y": plain}),
    }.items():
        with pytest.raises(TypeError, match=message):
            call()


def test_the_async_twins(context):
    async def main():
        builder = webnn.MLGraphBuilder(context)
        graph = await builder.build_async({"y": builder.input("x", []) * 2})
        results = await asyncio.gather(*(context.compute_async(graph, {"x": n}) for n in range(4)))
        tensor = await context.read_tensor_async(context.create_tensor([1], "int32", readable=True))
        return [found["y"] for found in results], tensor.tolist()

    assert asyncio.run(main()) == ([0, 2, 4, 6], [0])


@pytest.mark.parametrize("cached", [False, True])
def test_one_graph_from_eight_threads(backend, tmp_path, cached):
    context = webnn.create_context(backend=backend, device="cpu", threads=2, cache_dir=tmp_path if cached else None)
    weight = noise(1024, 1100)
    graph, _ = build(context, lambda b, x: b.relu(x @ weight), noise(1, 1024))

    def work(seed):
        x, expected = noise(1, 1024, seed=seed), np.maximum(noise(1, 1024, seed=seed) @ weight, 0)
        source = context.create_tensor([1, 1024], "float32", writable=True)
        target = context.create_tensor([1, 1100], "float32", readable=True)
        context.write_tensor(source, x)
        for _ in range(15):
            np.testing.assert_allclose(context.compute(graph, {"x0": x})["y"], expected, atol=1e-3)
            context.dispatch(graph, {"x0": source}, {"y": target})
            np.testing.assert_allclose(context.read_tensor(target), expected, atol=1e-3)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
