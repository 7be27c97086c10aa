"""Time a model on each backend and device, in turns, beside the baseline runtime."""

import argparse

from ..tools.bench import bench
from . import options, reports


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_model_options(parser)
    parser.add_argument("--runs", type=int, metavar="N", help="for each backend; by default 100, or 3 seconds' worth")
    reports.add_outputs(parser, "draw the times")
    options.add_context_options(parser, several_backends=True)


def run(args: argparse.Namespace) -> int:
    reports.check_plotting(args)
    model = options.load_model(args)
    inputs = options.load_inputs(args, model)
    report = bench(model, inputs, backends=args.backend, runs=args.runs, **options.context_options(args))
    reports.show_and_save(args, report)
    failed = [result.failure is not None for result in report.results]
    return int(any(failed) if args.backend else all(failed))
