"""Standard operators in the forms that take more than one builder call, against ONNX Runtime."""

import numpy as np
import pytest

import webnn_native as webnn

from .models import assert_matches_baseline, baseline, floats, integers, one_node, save


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bhqd,bhkd->bhqk", [(2, 2, 3, 4), (2, 2, 5, 4)]),
        ("bqc,bchw->bqhw", [(2, 3, 4), (2, 4, 2, 3)]),
        ("ij,jk,kl->li", [(2, 3), (3, 4), (4, 5)]),
        ("...ij,...jk", [(2, 1, 2, 3), (1, 3, 3, 4)]),
        ("i,j", [(2,), (3,)]),
        ("i,i->", [(3,), (3,)]),
        ("bii->bi", [(2, 3, 3)]),
        ("ji", [(2, 3)]),
        ("ab, Ab -> A", [(2, 3), (4, 1)]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_einsum(context, tmp_path, equation, shapes):
    arrays = [floats(*shape, seed=index) for index, shape in enumerate(shapes)]
    path, feeds = one_node(tmp_path, "Einsum", arrays, fed=range(3), equation=equation)
    found = webnn.load_onnx(path, context).run(feeds)["out0"]
    np.testing.assert_allclose(found, np.einsum(equation, *arrays), atol=1e-5, strict=True)


@pytest.mark.parametrize(
    ("shape", "sizes", "options"),
    [
        ((1, 2, 3, 4), [6, 8], {"axes": [2, 3], "mode": "linear"}),
        ((1, 2, 3, 4), [7, 3], {"axes": [-1, 1], "mode": "linear", "coordinate_transformation_mode": "align_corners"}),
        (
            (1, 2, 5, 7),
            [3, 9],
            {"axes": [2, 3], "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"},
        ),
        ((1, 2, 5, 7), [3, 9], {"axes": [2, 3], "mode": "cubic", "exclude_outside": 1}),
        ((1, 2, 8, 9), [3, 4], {"axes": [2, 3], "mode": "linear", "antialias": 1}),
        ((1, 2, 4, 6), [8, 8], {"axes": [2, 3], "keep_aspect_ratio_policy": "not_larger"}),
        ((1, 1, 2, 3, 4), [4, 5, 6], {"axes": [2, 3, 4], "mode": "linear"}),
        ((5,), [12], {}),
    ],
    ids=str,
)
def test_resize(context, tmp_path, shape, sizes, options):
    """Against ONNX's own evaluator, since ONNX Runtime resizes only some axes."""
    from onnx.reference import ReferenceEvaluator

    path, feeds = one_node(tmp_path, "Resize", [floats(*shape), None, None, sizes], **options)
    (expected,) = ReferenceEvaluator(str(path)).run(None, feeds)
    np.testing.assert_allclose(webnn.load_onnx(path, context).run(feeds)["out0"], expected, atol=1e-5, strict=True)


@pytest.mark.parametrize(
    ("scales", "sizes", "options", "named"),
    [
        (None, None, {}, "scales and sizes"),
        ([1, 2], [2, 4], {}, "scales and sizes"),
        ([2], None, {}, "scales must have one item"),
        ([1, -2], None, {}, "scales must be above 0"),
        (None, [2], {"axes": [2]}, "axes must be"),
        (None, [2, 4], {"mode": "area"}, "mode must be"),
        (None, [2, 4], {"coordinate_transformation_mode": "tf_crop_and_resize"}, "roi must"),
    ],
)
def test_a_wrong_resize_names_what_is_wrong(reference, tmp_path, scales, sizes, options, named):
    path, _ = one_node(tmp_path, "Resize", [floats(2, 2), None, scales and np.float32(scales), sizes], **options)
    with pytest.raises(webnn.OperationError, match=f"'the node'.*{named}"):
        webnn.load_onnx(path, reference)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_upsample(check, mode):
    check("Upsample", [floats(1, 2, 3, 4)], opset=7, scales=[1.0, 1.0, 2.0, 1.5], mode=mode)
    check("Upsample", [floats(1, 2, 3, 4), np.float32([1, 1, 2, 3])], opset=9, mode=mode)


def test_split(check):
    check("Split", [floats(2, 7)], outputs=3, axis=-1, num_outputs=3)
    check("Split", [floats(7, 2), [2, 0, 5]], outputs=3)
    check("Split", [floats(6, 2)], outputs=2, opset=11)


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_convolution_and_pooling(check, rank):
    x, steps = floats(2, 4, *[7, 6, 5][:rank]), {"strides": [2, 1, 2][:rank], "pads": [1, 0, 1, 0, 1, 1][: 2 * rank]}
    check("Conv", [x, floats(6, 2, *[3, 2, 2][:rank]), floats(6)], group=2, dilations=[2, 1, 1][:rank], **steps)
    check("Conv", [x, floats(3, 4, *[2] * rank)], auto_pad="SAME_LOWER")
    check("MaxPool", [x], kernel_shape=[3] * rank, ceil_mode=1, **steps)
    check("AveragePool", [x], kernel_shape=[3] * rank, **steps)
    check("AveragePool", [x], kernel_shape=[3] * rank, count_include_pad=1, **steps)
    check("GlobalAveragePool", [x])


def test_a_partial_window_does_not_count_what_lies_past_the_padding(check):
    options = {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4, "ceil_mode": 1, "count_include_pad": 1}
    check("AveragePool", [floats(1, 2, 6, 6)], **options)


def test_transposed_convolution(check):
    check("ConvTranspose", [floats(1, 4, 5), floats(4, 3, 4), floats(3)], strides=[2], pads=[1, 1])
    check("ConvTranspose", [floats(1, 4, 3, 3), floats(4, 1, 3, 3)], strides=[2, 2], output_padding=[1, 0], group=2)


@pytest.mark.parametrize("mode", ["linear", "nearest", "cubic"])
@pytest.mark.parametrize(("padding", "corners"), [("zeros", 0), ("border", 1), ("reflection", 0), ("reflection", 1)])
def test_grid_sample(check, mode, padding, corners):
    inputs = [floats(2, 3, 4, 5), floats(2, 3, 6, 2) * 1.5]
    check("GridSample", inputs, fed=(0, 1), mode=mode, padding_mode=padding, align_corners=corners)


@pytest.mark.parametrize(("op", "gates"), [("RNN", 1), ("GRU", 3), ("LSTM", 4)])
@pytest.mark.parametrize("lengths", [None, np.int32([4, 2])], ids=["whole", "ragged"])
def test_recurrent(check, op, gates, lengths):
    weights = [floats(2, gates * 3, 5) / 2, floats(2, gates * 3, 3) / 2, floats(2, gates * 6)]
    inputs = [floats(4, 2, 5), *weights, lengths, floats(2, 2, 3)]
    check(op, inputs, fed=(0, 4), outputs=3 if op == "LSTM" else 2, hidden_size=3, direction="bidirectional")


def test_lstm_with_peepholes_and_other_activations(check):
    inputs = [floats(4, 2, 5), floats(1, 12, 5), floats(1, 12, 3), None, None, None, floats(1, 2, 3), floats(1, 9)]
    gates = {"activations": ["HardSigmoid", "Tanh", "Softsign"], "activation_alpha": [0.25], "activation_beta": [0.4]}
    check("LSTM", inputs, outputs=3, hidden_size=3, direction="reverse", **gates)


@pytest.mark.parametrize("op", ["Atan", "Asin", "Acos"])
def test_inverse_trigonometry(check, op):
    beyond = [-1e30, -7, 2.5, np.inf] if op == "Atan" else []
    check(op, [np.float32([*np.linspace(-1, 1, 41), 1e-20, 0.9999, *beyond])], atol=1e-6)


def test_top_k_takes_the_first_of_equals(check):
    check("TopK", [np.float32([[1, 3, 3, 0, 3], [2, 2, 2, 5, 1]]), [3]], outputs=2)
    check("TopK", [floats(5, 3), [2]], outputs=2, axis=0, largest=0)


@pytest.mark.parametrize("mode", ["constant", "reflect", "edge", "wrap"])
def test_pad(check, mode):
    check("Pad", [floats(3, 4), [1, 2, 0, 3], np.float32(7)], fed=(0, 2), mode=mode)


def test_indexing(check):
    check("Slice", [floats(5, 6), [-1, 1], [-100, 100], [0, 1], [-2, 3]])
    check("GatherND", [floats(2, 3, 4), integers(-3, 3, 2, 5, 1)], fed=(0, 1), batch_dims=1)
    check("ScatterElements", [floats(3, 4), np.int64([[2, 0]]), floats(1, 2)], fed=(0, 1))
    check("OneHot", [np.int64([[0, -1], [2, 7]]), 3, np.float32([2, 5])], axis=1)


def test_bool_crosses_as_bool(context, tmp_path):
    text = "g (bool[3] a, float[3] x) => (bool[3] y, float[3] z) { p = Cast<to=9>(x) y = Xor(a, p) z = Cast<to=1>(a) }"
    feeds = {"a": np.array([True, False, True]), "x": np.float32([0.5, 256, 0])}
    model = assert_matches_baseline(context, save(tmp_path, text), feeds)
    assert model.inputs["a"].data_type == model.outputs["y"].data_type == "bool"
    assert model.run(feeds | {"a": [2, 0, 256]})["z"].tolist() == [1, 0, 1]


@pytest.mark.parametrize(("op", "gates"), [("GRU", 3), ("LSTM", 4)])
def test_lengths_keep_the_native_kernel(reference, tmp_path, op, gates):
    inputs = [floats(4, 3, 5), floats(2, gates * 3, 5), floats(2, gates * 3, 3), None, np.int32([1, 4, 0])]
    options = {"outputs": gates - 1, "hidden_size": 3, "direction": "bidirectional"}
    path, feeds = one_node(tmp_path, op, [*inputs, *[floats(2, 3, 3)] * (gates - 2)], fed=(0, 4), **options)
    assert op.lower() in [record.op for record in assert_matches_baseline(reference, path, feeds).placement]


def test_fourier_transforms(check):
    models = [
        check("DFT", [floats(2, 6, 3, 2), 8, 1], inverse=1),
        check("DFT", [floats(2, 7, 1), 5], onesided=1),
        check("DFT", [floats(2, 5, 2), 8], onesided=1, inverse=1),
        check("STFT", [floats(2, 40, 1), 5, floats(16)]),
        check("STFT", [floats(1, 20, 1), 3, floats(6), 6], fed=(0, 2), onesided=0),
    ]
    assert "host" not in {record.backend for model in models for record in model.placement}


def test_a_float_remainder_is_exact(context, tmp_path):
    x, divisor = (floats(2000, seed=seed) * np.float32(10) ** integers(-6, 12, 2000, seed + 1)[:, 0] for seed in (0, 1))
    x, divisor = np.float32([*x, 1, 1e8, 0, 3, 6, 3.4e38]), np.float32([*divisor, 0.1, 3, 2, np.inf, -2, 1e-9])
    path, feeds = one_node(tmp_path, "Mod", [x, divisor], fed=(0, 1), fmod=1)
    np.testing.assert_array_equal(webnn.load_onnx(path, context).run(feeds)["out0"], np.fmod(x, divisor))


def test_where_onnx_runtime_departs_from_the_text(check):
    check("Slice", [floats(4), [-1], [2**63 - 1], [0], [-1]])
    check("Resize", [floats(1, 1, 8, 8), None, np.float32([1, 1, 1.05, 1.05])], mode="linear")
    check("AveragePool", [floats(1, 2, 7, 7)], kernel_shape=[8, 8], strides=[8, 8])
    check("MaxPool", [floats(1, 2, 7, 7)], kernel_shape=[64, 64], strides=[64, 64], ceil_mode=1)


@pytest.mark.parametrize("op", ["AveragePool", "LpPool", "MaxPool"])
def test_a_valid_pool_ignores_pads_and_not_ceil_mode(check, op):
    check(op, [floats(1, 2, 6, 7)], kernel_shape=[3, 2], strides=[2, 2], auto_pad="VALID", ceil_mode=1)
    check(op, [floats(1, 2, 7)], kernel_shape=[3], auto_pad="VALID", pads=[1, 2])


def test_a_transposed_convolution_is_not_filled_up_by_auto_pad(check):
    check("ConvTranspose", [floats(1, 2, 3, 3), floats(2, 2, 1, 3)], strides=[3, 2], auto_pad="SAME_UPPER")


def test_a_range_of_floats_drifts(check):
    check("Range", np.float32([1000, 0, -0.1]), fed=())


@pytest.mark.filterwarnings("ignore::webnn_native.FallbackWarning")
@pytest.mark.parametrize(
    ("op", "inputs", "options"),
    [
        ("Pow", [np.int64([4099, -50001, 2**26 + 1]), np.float32(2)], {}),
        ("Pow", [np.int32([46339**2, 46339**2 - 1]), np.float32(0.5)], {}),
        ("ConvInteger", [integers(200, 256, size, 64, 3, 3, dtype=np.uint8) for size in (1, 4)], {}),
        ("Conv", [floats(1, 1, 8), np.float32([[[2]]])], {"strides": [4], "auto_pad": "SAME_UPPER"}),
        ("MaxPool", [floats(1, 1, 8)], {"kernel_shape": [3], "dilations": [2], "auto_pad": "SAME_LOWER"}),
    ],
)
def test_no_digit_differs_from_baseline(backend, tmp_path, op, inputs, options):
    path, feeds = one_node(tmp_path, op, inputs, **options)
    found = webnn.load_onnx(path, webnn.create_context(backend=backend, device="cpu")).run(feeds)
    np.testing.assert_array_equal(found["out0"], baseline(path, feeds)["out0"], strict=True)


def test_empty_operands(check):
    check("MatMul", [floats(2, 0), floats(0, 4)])
    check("ReduceMax", [floats(2, 0), [1]])
