"""Write a model as .onnx, .tflite, .mlpackage or .aimodel, for its format's own runtime.

Dynamic dimensions stay dynamic, unless --dim or the shapes of --inputs or --feed give them numbers.
"""

import argparse
import dataclasses

from ..backends.base import DEVICES, PRECISIONS
from ..context import create_context
from ..errors import NotSupportedError, OperationError
from ..export.images import ImageInput
from ..text import printable
from . import options


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_model_options(parser)
    options.add_output(parser, "out", "OUT", "the file to write; its suffix is the format")
    parser.add_argument("--precision", choices=PRECISIONS, help="exact by default, but float16 for Apple's NPU")
    parser.add_argument("--device", choices=DEVICES, help="npu writes Apple's formats for the Neural Engine")
    parser.add_argument(
        "--sizes",
        action="append",
        type=_sizes,
        default=[],
        metavar="NAME=LOW..HIGH|N,N,...",
        help="the sizes that Core ML allows for a dynamic dimension; repeatable",
    )
    group = parser.add_argument_group("pictures, which the model then prepares as (bytes * scale - mean) / std")
    group.add_argument("--image", action="append", default=[], metavar="INPUT", help="it takes bytes; repeatable")
    for name in ("mean", "std"):
        group.add_argument(f"--{name}", type=_numbers, metavar="X[,X,X]", help="one number, or one for each channel")
    group.add_argument("--scale", type=float, metavar="X", help="1/255 by default")
    group.add_argument("--layout", choices=("nchw", "nhwc"), help="of the model's own input, if its shape fits both")
    group.add_argument("--channel-order", choices=("rgb", "bgr"), help="that the model expects; rgb by default")


def _numbers(text: str) -> list[float]:
    try:
        return [float(part) for part in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected numbers with commas between them; got {text!r}") from None


def _sizes(text: str) -> tuple[str, range | list[int]]:
    name, _, sizes = text.rpartition("=")
    lowest, is_range, highest = sizes.partition("..")
    try:
        return name, range(int(lowest), int(highest) + 1) if is_range else [int(size) for size in sizes.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected NAME=LOW..HIGH or NAME=N,N,...; got {text!r}") from None


def _images(args: argparse.Namespace) -> dict[str, ImageInput]:
    fields = (field.name for field in dataclasses.fields(ImageInput))
    given = {name: value for name in fields if (value := getattr(args, name)) is not None}
    if given and not args.image:
        raise options.UsageError(f"--{next(iter(given)).replace('_', '-')} needs --image INPUT")
    return dict.fromkeys(args.image, ImageInput(**given))


def run(args: argparse.Namespace) -> int:
    # The file is the same whichever backend runs the graph, so it is built on the one that compiles nothing.
    with create_context(backend="reference", precision=args.precision) as context:
        model = options.load_model(args, context)
        graph = model.build(inputs=options.load_inputs(args, model) if options.inputs_are_given(args) else None)
        named = any(isinstance(size, str) for found in graph.inputs.values() for size in found.shape)
        try:
            graph.export(args.out, dims=dict(args.sizes), images=_images(args), device=args.device)
        except (NotSupportedError, OperationError) as error:
            if isinstance(error, OperationError) or (named and args.out.suffix.lower() != ".onnx"):
                raise options.UsageError(error) from error
            raise
    print(printable(f"Wrote {args.out}"))
    return 0
