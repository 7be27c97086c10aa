"""Faults that users of other runtimes have met, each with its right answer, on every backend."""

import numpy as np
import pytest
from onnx import helper

import webnn_native as webnn
from webnn_native.tools.parity import parity

from ..helpers import assert_same, build, floats, run, save_model


@pytest.mark.parametrize("device", ["gpu", "npu"])
def test_a_missing_accelerator_is_never_claimed(backend, device):
    if any(device in found.devices for found in webnn.available_backends() if found.name == backend):
        pytest.skip(f"this machine has a {device}")
    with pytest.raises(webnn.NotSupportedError, match=device.upper()):
        webnn.create_context(backend=backend, device=device, fallback=False)
    context = webnn.create_context(backend=backend, device=device)
    with pytest.warns(webnn.FallbackWarning):
        graph, feeds = build(context, lambda b, x: b.relu(x), floats([-1, 2]))
    assert not context.accelerated
    assert [record.device for record in graph.placement] == ["cpu"]
    assert_same(context.compute(graph, feeds)["y"], [0, 2])


def test_int64_indices_are_read_whole(context):
    assert_same(run(context, lambda b, x, i: b.gather(x, i), floats([10, 20, 30]), np.int64([2, 0])), [30, 10])


@pytest.mark.parametrize("op", ["identity", "reverse", "abs", "relu"])
def test_integers_do_not_pass_through_floats(context, op):
    values = np.int64([16777217, 2**53 + 1])
    result = run(context, lambda b, x: getattr(b, op)(x), values)
    assert_same(result, values[::-1] if op == "reverse" else values, "int64")


@pytest.mark.parametrize("data_type", ["int32", "uint32", "int64", "uint64"])
@pytest.mark.parametrize("length", [3, 67])
def test_neighbouring_large_integers_are_told_apart(context, data_type, length):
    top = np.iinfo(data_type).max
    values = np.array([top - 1 - (index * 7) % 5 for index in range(length - 1)] + [top], data_type)
    values = np.stack([values, values[::-1] // 2**16 * 2**15], 1)
    assert_same(run(context, lambda b, x: b.arg_max(x, 0), values), values.argmax(0))
    assert_same(run(context, lambda b, x: b.arg_min(x, 1), values.T), values.argmin(0))
    assert_same(run(context, lambda b, x: b.reduce_max(x, axes=[0]), values), values.max(0))
    assert_same(run(context, lambda b, x: b.reduce_min(x), values), values.min())
    assert_same(run(context, lambda b, x, y: b.max(x, y), values, values[::-1]), np.maximum(values, values[::-1]))


@pytest.mark.parametrize("index_type", ["int32", "int64"])
def test_indices_are_clamped(context, index_type):
    data, indices = floats([10, 20, 30]), np.array([-1, 7, -9], index_type)
    assert_same(run(context, lambda b, x, i: b.gather(x, i), data, indices), [30, 30, 10])
    assert_same(run(context, lambda b, x, i: b.gather_elements(x, i), data, indices), [30, 30, 10])
    assert_same(run(context, lambda b, x, i: b.gather_nd(x, i), data, indices[:, None]), [30, 30, 10])
    updates = floats([1, 2])
    assert_same(run(context, lambda b, *x: b.scatter_elements(*x), data, indices[1:], updates), [2, 20, 1])
    assert_same(run(context, lambda b, *x: b.scatter_nd(*x), data, indices[1:, None], updates), [2, 20, 1])


def test_nearest_resampling_takes_the_first_of_a_tie(context):
    result = run(context, lambda b, x: b.resample2d(x, sizes=[1, 2]), floats([[[[1, 2, 3, 4]]]]))
    assert_same(result.ravel(), [1, 3])


def test_linear_resampling_uses_pixel_centres(context):
    result = run(context, lambda b, x: b.resample2d(x, mode="linear", sizes=[1, 4]), floats([[[[0, 12]]]]))
    np.testing.assert_allclose(result.ravel(), [0, 3, 9, 12], atol=1e-5)


@pytest.mark.parametrize(("mode", "expected"), [("half_pixel", [0, 3, 9, 12]), ("align_corners", [0, 4, 8, 12])])
def test_an_onnx_resize_keeps_its_coordinate_mode(context, tmp_path, mode, expected):
    node = helper.make_node("Resize", ["x", "", "", "sizes"], ["y"], mode="linear", coordinate_transformation_mode=mode)
    sizes = {"sizes": np.int64([1, 1, 1, 4])}
    path = save_model(tmp_path / "resize.onnx", [node], {"x": [1, 1, 1, 2]}, {"y": [1, 1, 1, 4]}, sizes)
    result = webnn.load_onnx(path, context).run({"x": [[[[0, 12]]]]})["y"]
    np.testing.assert_allclose(result.ravel(), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("function", "values", "expected"),
    [
        (lambda b, x: b.layer_normalization(x), [[-800, 800]], [[-1, 1]]),
        (lambda b, x: b.instance_normalization(x), [[[[-800, 800]]]], [[[[-1, 1]]]]),
        (lambda b, x: b.reduce_l2(x), [300, 400], 500),
        (lambda b, x: b.reduce_mean(x), [60000] * 4, 60000),
        (lambda b, x: b.l2_pool2d(x), [[[[300, 400]]]], [[[[500]]]]),
        (lambda b, x: b.softplus(x), [1000], [1000]),
        (lambda b, x: b.reduce_log_sum_exp(x), [1000, 0], 1000),
    ],
)
def test_float16_does_not_overflow_inside_an_operator(context, function, values, expected):
    assert_same(run(context, function, np.float16(values)), expected, "float16")


def test_parity_finds_where_float16_overflows(context):
    graph, feeds = build(context, lambda b, x: b.div(b.mul(x, x, label="square"), x), floats([300]))
    assert_same(context.compute(graph, feeds)["y"], [300])
    mismatch = parity(graph, feeds, backends=["reference"], precision="float16").first_mismatch
    assert (mismatch.backend, mismatch.op, mismatch.label) == ("reference", "mul", "square")


def test_a_partial_window_is_divided_by_what_it_holds(context):
    options = {"window_dimensions": [2, 2], "strides": [2, 2], "output_shape_rounding": "ceil"}
    result = run(context, lambda b, x: b.average_pool2d(x, **options), floats(range(1, 10)).reshape(1, 1, 3, 3))
    np.testing.assert_allclose(result[0, 0], [[3, 4.5], [7.5, 9]], rtol=1e-6)


@pytest.mark.parametrize("size", [3, 4, 7, 16, 33])
@pytest.mark.parametrize("features", [1, 16, 17])
def test_a_convolution_is_right_at_every_size(context, size, features):
    def convolve(b, x):
        return b.conv2d(x, b.constant(np.ones((features, 16, 3, 3))), padding=[1, 1, 1, 1])

    taps = [2, *[3] * (size - 2), 2]
    expected = np.broadcast_to(16 * np.outer(taps, taps), (1, features, size, size))
    assert_same(run(context, convolve, np.ones((1, 16, size, size), np.float32)), expected)


def test_a_decoder_starts_from_an_empty_cache(context, tmp_path):
    nodes = [
        helper.make_node("MatMul", ["x", "w"], ["new"]),
        helper.make_node("Concat", ["past", "new"], ["present"], axis=1),
        helper.make_node("Transpose", ["present"], ["keys"], perm=[0, 2, 1]),
        helper.make_node("MatMul", ["x", "keys"], ["scores"]),
        helper.make_node("Softmax", ["scores"], ["shares"]),
        helper.make_node("MatMul", ["shares", "present"], ["logits"]),
    ]
    random = np.random.default_rng(0)
    w = random.normal(size=(4, 4)).astype(np.float32)
    inputs, outputs = {"x": [1, "n", 4], "past": [1, "p", 4]}, {"logits": [1, "n", 4], "present": [1, "t", 4]}
    model = webnn.load_onnx(save_model(tmp_path / "decoder.onnx", nodes, inputs, outputs, {"w": w}), context)
    past = np.zeros((1, 0, 4), np.float32)
    for length in (3, 1, 1):
        x = random.normal(size=(1, length, 4)).astype(np.float32)
        results = model.run({"x": x, "past": past})
        past = np.concatenate([past, x @ w], 1)
        shares = np.exp(x @ past.swapaxes(1, 2))
        np.testing.assert_allclose(results["logits"], shares / shares.sum(-1, keepdims=True) @ past, atol=1e-5)
        np.testing.assert_allclose(results["present"], past, atol=1e-5)


def test_objects_from_elsewhere_are_refused(context, backend):
    other = webnn.create_context(backend=backend, device="cpu")
    builder, stranger = webnn.MLGraphBuilder(context), webnn.MLGraphBuilder(context)
    x, foreign = builder.input("x", [2]), stranger.input("x", [2])
    graph, feeds = build(context, lambda b, x: b.relu(x), floats([1, 2]))
    own, theirs = (c.create_tensor([2], "float32", readable=True, writable=True) for c in (context, other))
    for call in (
        lambda: builder.add(x, foreign),
        lambda: x + foreign,
        lambda: builder.concat([x, foreign], 0),
        lambda: builder.layer_normalization(x, axes=[0], scale=foreign),
        lambda: builder.build({"y": stranger.relu(foreign)}),
        lambda: builder.constant(other.create_constant_tensor([1.0])),
        lambda: other.compute(graph, feeds),
        lambda: other.dispatch(graph, {"x0": theirs}, {"y": other.create_tensor([2], "float32")}),
        lambda: context.dispatch(graph, {"x0": theirs}, {"y": own}),
        lambda: context.dispatch(graph, {"x0": own}, {"y": theirs}),
        lambda: context.read_tensor(theirs),
        lambda: context.write_tensor(theirs, [1, 2]),
    ):
        with pytest.raises(TypeError, match="another"):
            call()
