"""Find the fastest form of a model on this machine, within an error, and save it as .onnx.

Each .npz, .npy or .json file in the folder of examples is one set of real inputs. For a model of text, each
.txt file may be one instead.
"""

import argparse
import importlib.util
from pathlib import Path
from typing import Any

from ..backends.base import DEVICES
from ..context import create_context
from ..files import protect_inputs
from ..generate.model_files import read_text
from ..model import Model
from ..optimizer import SEARCHED_PRECISIONS, optimize
from ..optimizer.examples import BadExample
from ..quantize.accuracy import NAMED_METRICS
from ..text import printable
from . import options
from .feeds import Feed, example_files, read_feeds

_SUFFIXES = (".npz", ".npy", ".json", ".txt")


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    options.add_output(parser, "out", "OUT", "the .onnx file to write")
    parser.add_argument("--examples", type=Path, required=True, metavar="FOLDER", help="a file for each example")
    parser.add_argument("--tokenizer", metavar="T", help="for .txt examples; by default the model's own")
    parser.add_argument("--max-error", type=float, default=0.05, metavar="E", help="of the worst output (%(default)s)")
    parser.add_argument("--metric", choices=NAMED_METRICS, help="what --max-error limits, in place of the default")
    parser.add_argument("--seconds", type=float, default=300, metavar="S", help="the time limit (%(default)s)")
    options.add_output(parser, "--json", "FILE", "save the report")
    options.add_output(parser, "--plot", "FILE.png", "draw speed against error")
    group = parser.add_argument_group("what is tried")
    group.add_argument("--backend", action="append", metavar="NAME", help="repeatable; every available one by default")
    group.add_argument(
        "--precision",
        action="append",
        choices=SEARCHED_PRECISIONS,
        help="repeatable; all by default. A single one is used even if it is slower here",
    )
    group.add_argument("--device", choices=DEVICES, help="the best one that there is, by default")
    group.add_argument(
        "--skip-padding", action="store_true", help="hidden positions cost no time and count in no error"
    )
    group.add_argument("--threads", type=int, metavar="N", help="on the CPU; the runtime chooses by default")


def run(args: argparse.Namespace) -> int:
    if args.out.suffix.lower() != ".onnx" or args.out.is_dir():
        raise options.UsageError(f"OUT must be a file whose name ends in .onnx; got {args.out}")
    if args.plot and importlib.util.find_spec("matplotlib") is None:
        raise options.UsageError("--plot needs Matplotlib; install it with: pip install matplotlib")
    files = example_files(args.examples, _SUFFIXES)
    model = options.load_model(
        args, create_context(device=args.device, threads=args.threads, skip_padding=args.skip_padding)
    )
    with options.blaming_the_file():
        protect_inputs(filter(None, (args.out, args.json, args.plot)), files)
        examples: list[Any] = [_read_example(path, model) for path in files]
    limits = {"max_error": args.max_error, "metric": args.metric, "seconds": args.seconds, "tokenizer": args.tokenizer}
    try:
        fast = optimize(model, examples, backends=args.backend, precisions=args.precision, **limits)
    except BadExample as error:
        raise options.UsageError(f"{files[error.index]} {error.problem}") from error
    assert fast.optimization is not None
    print(fast.optimization, end="\n\n")
    with options.blaming_the_file():
        fast.save(args.out)
        if args.json:
            fast.optimization.save(args.json)
        if args.plot:
            fast.optimization.plot(args.plot)
    print(printable(f"Wrote {args.out}"))
    return 0


def _read_example(path: Path, model: Model) -> Any:
    return read_text(path) or "" if path.suffix.lower() == ".txt" else read_feeds([Feed(None, path)], model.inputs)
