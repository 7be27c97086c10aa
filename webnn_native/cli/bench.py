"""Measure models on each backend, device and precision, in turns, beside the baseline runtime.

Models with the same inputs and outputs are taken for forms of one original, and judged against its answers.
"""

import argparse
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from . import options, reports

if TYPE_CHECKING:
    from ..tools.bench import BenchReport
    from ..tools.bench.measure import Plan
    from ..tools.subjects import Subject

_FOR_A_MODEL = ("model", "inputs", "feed", "dim", "cut", "examples")


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_model_options(parser, several=True)
    parser.add_argument("--suite", action="store_true", help="in place of MODEL, a fixed set of small hub models")
    parser.add_argument(
        "--examples", type=Path, metavar="FOLDER", help="measure the error on each file in it; the first is timed"
    )
    parser.add_argument("--runs", type=int, metavar="N", help="for each row; by default 100, or 3 seconds' worth")
    parser.add_argument(
        "--batch", type=int, metavar="N", help="at which throughput is measured; by default the inputs' own, or 8 for 1"
    )
    reports.add_outputs(parser, "draw the times")
    reports.add_scheduler(parser)
    options.add_context_options(parser, several_backends=True, several_precisions=True)


def run(args: argparse.Namespace) -> int:
    from ..tools.bench import suite
    from ..tools.bench.measure import Plan

    reports.check_plotting(args)
    if args.suite and any(getattr(args, name) for name in _FOR_A_MODEL):
        raise options.UsageError("--suite has its own models and inputs, so it takes no MODEL and no options for one")
    if not (args.suite or args.model):
        raise options.UsageError("name one or more models, or --suite")
    context_options = options.context_options(args) | {"precision": None}
    plan = Plan.checked(args.backend, args.precision, args.runs, args.batch, context_options)
    with options.blaming_the_file():
        subjects = list(suite.subjects()) if args.suite else options.load_subjects(args)
    job = functools.partial(_job, plan=plan, suite=suite.VERSION if args.suite else None)
    if args.scheduler:
        return reports.run_on_cluster(args, "bench", job, subjects)
    report, is_ok = job(subjects, context_options["cache_dir"])
    reports.show_and_save(args, report)
    return int(not is_ok)


def _job(
    subjects: Sequence["Subject"], cache_dir: object, plan: "Plan", suite: int | None
) -> tuple["BenchReport", bool]:
    from ..tools.bench.measure import measure

    report = measure(subjects, plan._replace(options={**plan.options, "cache_dir": cache_dir}), suite)
    return report, report.ok and not (plan.backends and any(result.failure for result in report.results))
