"""Classify a photo with ResNet-50. The graph takes the photo's bytes, and crops, resizes and normalises them itself.

Needs: pip install pillow
"""

import argparse
import json
from pathlib import Path

import numpy as np
from huggingface_hub import snapshot_download
from PIL import Image, ImageOps

import webnn_native as webnn

SIZE, CROP = 224, 0.875
MEAN, DEVIATION = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


def preprocess(b: webnn.MLGraphBuilder, photo: webnn.MLOperand) -> webnn.MLOperand:
    """From uint8 `[height, width, 3]` to the `[1, 3, 224, 224]` that the network was trained on."""
    height, width, _ = photo.shape
    side = max(1, round(min(height, width) * CROP))
    middle = b.slice(photo, [(height - side) // 2, (width - side) // 2, 0], [side, side, 3])
    x = b.reshape(b.cast(middle, "float32"), [1, side, side, 3])
    if (shrink := side // SIZE) > 1:  # Resampling alone would skip most pixels of a large photo.
        x = b.average_pool2d(x, window_dimensions=[shrink] * 2, strides=[shrink] * 2, layout="nhwc")
    x = b.resample2d(x, mode="linear", axes=[1, 2], sizes=[SIZE, SIZE])
    return b.transpose((x / 255 - MEAN) / DEVIATION, permutation=[0, 3, 1, 2])


def resnet(b: webnn.MLGraphBuilder, x: webnn.MLOperand, weights_file: Path, depths: list[int]) -> webnn.MLOperand:
    weights = webnn.load_weights(weights_file)

    def convolve(x, name, stride=1):
        kernel = b.constant(weights[f"{name}.convolution.weight"])
        parts = ("running_mean", "running_var", "weight", "bias")
        mean, variance, scale, bias = (b.constant(weights[f"{name}.normalization.{part}"]) for part in parts)
        y = b.conv2d(x, kernel, padding=[kernel.shape[2] // 2] * 4, strides=[stride] * 2, label=name)
        return b.batch_normalization(y, mean, variance, scale=scale, bias=bias)

    x = b.relu(convolve(x, "resnet.embedder.embedder", stride=2))
    x = b.max_pool2d(x, window_dimensions=[3, 3], strides=[2, 2], padding=[1] * 4)
    for stage, depth in enumerate(depths):
        for index in range(depth):
            block, stride = f"resnet.encoder.stages.{stage}.layers.{index}", 2 if stage > 0 and index == 0 else 1
            y = b.relu(convolve(x, f"{block}.layer.0"))
            y = b.relu(convolve(y, f"{block}.layer.1", stride))
            shortcut = convolve(x, f"{block}.shortcut", stride) if index == 0 else x
            x = b.relu(convolve(y, f"{block}.layer.2") + shortcut)
    kernel, bias = b.constant(weights["classifier.1.weight"]), b.constant(weights["classifier.1.bias"])
    return b.gemm(b.reduce_mean(x, axes=[2, 3]), kernel, c=bias, b_transpose=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photo", type=Path)
    parser.add_argument("--model", default="microsoft/resnet-50", help="a folder or a hub name")
    parser.add_argument("--backend", default="auto")
    args = parser.parse_args()

    try:
        # Phones store a photo on its side, with a note of how to turn it.
        image = ImageOps.exif_transpose(Image.open(args.photo))
        if image.mode.startswith("I;16"):  # Converting would clip 16 bits, not scale them.
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        pixels = np.asarray(image.convert("RGB"))
    except OSError as error:
        parser.error(str(error))
    files = ["config.json", "model.safetensors"]
    folder = Path(args.model if Path(args.model).is_dir() else snapshot_download(args.model, allow_patterns=files))
    config = json.loads((folder / "config.json").read_bytes())

    context = webnn.create_context(backend=args.backend)
    b = webnn.MLGraphBuilder(context)
    x = preprocess(b, b.input("photo", pixels.shape, "uint8"))
    graph = b.build({"chances": b.softmax(resnet(b, x, folder / "model.safetensors", config["depths"]), 1)})
    (chances,) = context.compute(graph, {"photo": pixels})["chances"]
    for index in np.argsort(-chances)[:5]:
        print(f"{chances[index]:6.1%}  {config['id2label'][str(index)]}")


if __name__ == "__main__":
    main()
