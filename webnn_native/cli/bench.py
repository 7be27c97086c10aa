"""Time a model on each backend and device, in turns."""

import argparse
import importlib.util

from ..tools.bench import bench
from . import options


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_model_options(parser)
    parser.add_argument("--runs", type=int, metavar="N", help="for each backend; by default 100, or 3 seconds' worth")
    options.add_output(parser, "--json", "FILE", "save the results")
    options.add_output(parser, "--plot", "FILE.png", "draw the times")
    options.add_context_options(parser, several_backends=True)


def run(args: argparse.Namespace) -> int:
    if args.plot and importlib.util.find_spec("matplotlib") is None:
        raise options.UsageError("--plot needs Matplotlib; install it with: pip install matplotlib")
    model = options.load_model(args)
    inputs = options.load_inputs(args, model)
    report = bench(model, inputs, backends=args.backend, runs=args.runs, **options.context_options(args))
    report._setting |= {"model": args.model.name, "inputs_made_up": args.inputs is None}
    print(report)
    with options.blaming_the_file():
        if args.json:
            report.save(args.json)
        if args.plot:
            report.plot(args.plot)
    failed = [result.failure is not None for result in report.results]
    return int(any(failed) if args.backend else all(failed))
