"""Run a model once, and show its outputs and where it ran."""

import argparse
import collections
import time

import numpy as np

from ..placement import Placement
from ..text import printable, table
from . import options
from .array_files import write_array_file


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_model_options(parser)
    options.add_output(parser, "--output", "FILE", "save the outputs: .json, .npy for one output, or else .npz")
    parser.add_argument("--placement", action="store_true", help="list where each operator ran, and why")
    options.add_context_options(parser)


def run(args: argparse.Namespace) -> int:
    with options.chosen_context(args) as context:
        model = options.load_model(args, context)
        if args.output and args.output.suffix.lower() == ".npy" and len(model.outputs) > 1:
            raise options.UsageError(
                f"an .npy file holds one array, and the model has the outputs {list(model.outputs)}; "
                "choose one with --cut, or write .npz or .json"
            )
        inputs = options.load_inputs(args, model)
        start = time.perf_counter()
        outputs = model.run(inputs)
        seconds = time.perf_counter() - start
    if args.output:
        with options.blaming_the_file():
            write_array_file(args.output, outputs)
    if args.placement:
        print(model.placement, end="\n\n")
    rows = [(name, model.outputs[name].data_type, *_summary(value)) for name, value in outputs.items()]
    print(table(("output", "data type", "shape", "min", "max"), rows))
    print(f"\n{where_it_ran(model.placement)} Building and running took {1000 * seconds:.0f} ms.")
    if args.output:
        print(printable(f"Wrote {args.output}"))
    return 0


def where_it_ran(placement: Placement) -> str:
    counts = collections.Counter((record.backend, record.device) for record in placement if record.backend)
    parts = [
        f"{count} on {backend} ({device or 'device unknown'})" for (backend, device), count in counts.most_common()
    ]
    return printable(f"Operators: {', '.join(parts) or 'all folded'}.")


def _summary(value: object) -> tuple[list[int] | None, str | None, str | None]:
    """The shape, the least and the greatest. An output may also be strings, a sequence or a map."""
    if not isinstance(value, np.ndarray):
        return None, None, None
    if not value.size or value.dtype.kind not in "biuf":
        return list(value.shape), None, None
    form = ".6g" if value.dtype.kind == "f" else ""
    return list(value.shape), format(value.min(), form), format(value.max(), form)
