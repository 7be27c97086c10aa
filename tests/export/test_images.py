"""Exported files that take a picture's bytes."""

import numpy as np
import pytest

import webnn_native as webnn

from ..backends.coreml.evaluator import Package, allowed_shapes
from ..helpers import noise
from .baselines import SUFFIXES, baseline, require_format

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
PIXELS = np.random.default_rng(0).integers(0, 256, (1, 6, 5, 3), np.uint8)


def network(shape, layout="nchw", data_type="float32"):
    context = webnn.create_context(backend="reference")
    b = webnn.MLGraphBuilder(context)
    x = b.cast(b.input("image", shape, data_type), "float32")
    filter = b.constant(noise(4, shape[layout.index("c")], 3, 3))
    return context, b.build({"y": b.conv2d(x, filter, padding=[1] * 4, input_layout=layout)})


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize(
    ("shape", "layout", "order"),
    [([1, 3, 6, 5], "nchw", "rgb"), (["n", "h", "w", 3], "nhwc", "bgr"), ([1, 1, 6, 5], "nchw", "rgb")],
)
def test_the_file_prepares_the_picture(tmp_path, suffix, shape, layout, order):
    require_format(suffix)
    (context, graph), channels = network(shape, layout), shape[layout.index("c")]
    pixels, mean, std = PIXELS[..., :channels].copy(), MEAN[:channels], STD[:channels]
    path = tmp_path / f"m{suffix}"
    graph.export(path, images={"image": webnn.ImageInput(mean=mean, std=std, channel_order=order)})
    prepared = ((pixels[..., :: -1 if order == "bgr" else 1] / 255 - mean) / std).astype(np.float32)
    expected = context.compute(graph, {"image": prepared.transpose(["nhwc".index(axis) for axis in layout])})
    given = pixels.transpose(0, 3, 1, 2) if suffix == ".mlpackage" else pixels  # Core ML makes planes of a picture.
    np.testing.assert_allclose(baseline(path, {"image": given})["y"], expected["y"], atol=1e-4, strict=True)


def test_core_ml_is_told_that_it_is_a_picture(tmp_path):
    require_format(".mlpackage")
    path, images = tmp_path / "m.mlpackage", {"image": webnn.ImageInput()}
    network(["n", 3, "h", 5])[1].export(path, images=images, dims={"h": [6, 8]})
    (feature,) = Package.open(path).description.input
    assert feature.type.imageType.colorSpace == feature.type.imageType.RGB
    assert allowed_shapes(feature) == [(1, 3, 6, 5), (1, 3, 8, 5)]
    with pytest.raises(webnn.NotSupportedError, match="batch of 1"):
        network([2, 3, 6, 5])[1].export(path, images=images)


def test_tflite_transposes_no_picture(tmp_path):
    interpreter = pytest.importorskip("ai_edge_litert.interpreter").Interpreter
    network([1, 3, 6, 5])[1].export(tmp_path / "m.tflite", images={"image": webnn.ImageInput(mean=MEAN, std=STD)})
    codes = [op["op_name"] for op in interpreter(str(tmp_path / "m.tflite"))._get_ops_details()]
    assert "TRANSPOSE" not in codes[: codes.index("CONV_2D")]


@pytest.mark.parametrize(
    ("shape", "name", "options", "message"),
    [
        ([1, 3, 6, 5], "picture", {}, "the inputs are"),
        ([1, 3, 3, 3], "image", {}, "fits both"),
        ([1, 4, 6, 5], "image", {}, "neither 1 nor 3"),
        ([1, 1, 6, 5], "image", {"mean": MEAN}, "one channel"),
        ([1, 3, 6, 5], "image", {"std": [1, 0, 1]}, "must not be 0"),
        ([1, 3, 6, 5], "image", {"mean": [1, 2]}, "1 or 3 finite"),
        ([1, 3, 6, 5], "image", {"scale": "1"}, "a finite number"),
        ([1, 3, 6, 5], "image", {"layout": "chw"}, "layout must be"),
    ],
)
def test_bad_descriptions(tmp_path, shape, name, options, message):
    with pytest.raises(TypeError, match=message):
        network(shape)[1].export(tmp_path / "m.onnx", images={name: webnn.ImageInput(**options)})
    assert not list(tmp_path.iterdir())
