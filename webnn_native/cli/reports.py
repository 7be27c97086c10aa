"""What the commands that time a model share."""

import argparse
import importlib.util

from ..tools.bench import BenchReport
from ..tools.profile import ProfileReport
from . import options


def add_outputs(parser: argparse.ArgumentParser, plot_help: str) -> None:
    options.add_output(parser, "--json", "FILE", "save the results")
    options.add_output(parser, "--plot", "FILE.png", plot_help)


def check_plotting(args: argparse.Namespace) -> None:
    if args.plot and importlib.util.find_spec("matplotlib") is None:
        raise options.UsageError("--plot needs Matplotlib; install it with: pip install matplotlib")


def show_and_save(args: argparse.Namespace, report: BenchReport | ProfileReport) -> None:
    report._setting |= {"model": args.model.name, "inputs_made_up": not options.inputs_are_given(args)}
    print(report)
    with options.blaming_the_file():
        if args.json:
            report.save(args.json)
        if args.plot:
            report.plot(args.plot)
