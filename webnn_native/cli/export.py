"""Write a model as .onnx, .tflite or .mlpackage, for its format's own runtime.

The last two need a number for every dimension, from --dim or from the shapes of --inputs or --feed.
"""

import argparse

from ..backends.base import PRECISIONS
from ..context import create_context
from ..errors import NotSupportedError, OperationError
from ..text import printable
from . import options


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_model_options(parser)
    options.add_output(parser, "out", "OUT", "the file to write; its suffix is the format")
    parser.add_argument("--precision", choices=PRECISIONS, help="exact by default")


def run(args: argparse.Namespace) -> int:
    # The file is the same whichever backend runs the graph, so it is built on the one that compiles nothing.
    with create_context(backend="reference", precision=args.precision) as context:
        model = options.load_model(args, context)
        graph = model.build(inputs=options.load_inputs(args, model) if options.inputs_are_given(args) else None)
        named = any(isinstance(size, str) for found in graph.inputs.values() for size in found.shape)
        try:
            graph.export(args.out)
        except (NotSupportedError, OperationError) as error:
            if isinstance(error, OperationError) or (named and args.out.suffix.lower() != ".onnx"):
                raise options.UsageError(error) from error
            raise
    print(printable(f"Wrote {args.out}"))
    return 0
