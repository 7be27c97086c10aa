"""Compare each backend with the reference, and name the first operator that goes wrong.

Without a model, it runs a built-in suite over every operator and type that each backend claims, and checks and
times three small networks on each device.
"""

import argparse
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..text import printable
from . import options, reports

if TYPE_CHECKING:
    from ..tools.parity.report import ParityReport
    from ..tools.parity.suite import SuiteReport
    from ..tools.subjects import Subject

_FOR_A_MODEL = ("inputs", "feed", "dim", "cut", "expected", "rtol", "atol", "reproduction")


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_model_options(parser, required=False)
    parser.add_argument(
        "--expected", type=Path, metavar="FILE.npz", help="outputs from elsewhere, in place of the baseline's"
    )
    parser.add_argument("--rtol", type=float, help="relative tolerance; by default it follows the type and precision")
    parser.add_argument("--atol", type=float, help="absolute tolerance; by default it follows the values' size too")
    options.add_output(parser, "--reproduction", "FILE.py", "save the faulty operator, and its inputs beside it")
    parser.add_argument("--operator", action="append", metavar="NAME", help="limit the built-in suite; repeatable")
    options.add_output(parser, "--json", "FILE", "save the results")
    reports.add_scheduler(parser)
    options.add_context_options(parser, several_backends=True)


def run(args: argparse.Namespace) -> int:
    return _run_suite(args) if args.model is None else _run_model(args)


def _run_model(args: argparse.Namespace) -> int:
    from ..tools.parity.reproduction import check_destination

    if args.operator:
        raise options.UsageError("--operator is for the built-in suite, which takes no model")
    model = options.load_model(args)
    if args.reproduction:
        with options.blaming_the_file():
            check_destination(args.reproduction, options.files_read(args, model))
    expected = None if args.expected is None else options.read_outputs(args.expected, model)
    subject, chosen = options.load_subject(args, model), options.context_options(args)
    job = functools.partial(_check_model, arguments=(args.backend, expected, args.rtol, args.atol), chosen=chosen)
    if args.scheduler:
        return reports.run_on_cluster(args, "parity", job, [subject])
    report, _ = job([subject], chosen["cache_dir"])
    print(report)
    with options.blaming_the_file():
        if args.json:
            report.save(args.json)
        faulty = next((c.mismatch for c in report._comparisons if c.mismatch and c.mismatch._operator), None)
        if args.reproduction and faulty:
            faulty.save_reproduction(args.reproduction)
            print(printable(f"To check that operator alone, run: python {args.reproduction}"))
        elif args.reproduction:
            print("No operator of a backend is at fault, so no reproduction was saved.")
    return int(not report.ok)


def _run_suite(args: argparse.Namespace) -> int:
    if given := [f"--{name}" for name in _FOR_A_MODEL if getattr(args, name) not in (None, [])]:
        raise options.UsageError(f"{', '.join(given)} can be used only with a model")
    job = functools.partial(_check_operators, arguments=(args.backend, options.context_options(args), args.operator))
    if args.scheduler:
        return reports.run_on_cluster(args, "parity-suite", job, [])
    report, _ = job([], None)
    print(report)
    if args.json:
        with options.blaming_the_file():
            report.save(args.json)
    return int(not report.ok)


def _check_model(
    subjects: Sequence["Subject"],
    cache_dir: Path | None,
    arguments: tuple[Any, Any, Any, Any],
    chosen: Mapping[str, Any],
) -> tuple["ParityReport", bool]:
    from ..tools.parity.compare import check

    report = check(subjects[0], *arguments, {**chosen, "cache_dir": cache_dir})
    return report, report.ok


def _check_operators(_: object, __: object, arguments: Sequence[Any]) -> tuple["SuiteReport", bool]:
    from ..tools.parity.suite import run_suite

    report = run_suite(*arguments)
    return report, report.ok
