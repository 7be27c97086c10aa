"""Show how much of a run each operator of a model takes."""

import argparse

from ..tools.profile import profile
from . import options, reports


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_model_options(parser)
    reports.add_outputs(parser, "draw the slowest operators")
    options.add_context_options(parser)


def run(args: argparse.Namespace) -> int:
    reports.check_plotting(args)
    model = options.load_model(args)
    report = profile(model, options.load_inputs(args, model), backend=args.backend, **options.context_options(args))
    report._setting |= {"model": args.model.name, "inputs_made_up": not options.inputs_are_given(args)}
    reports.show_and_save(args, report)
    return 0
