"""What the commands that measure a model share."""

import argparse
import importlib.util
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ..errors import OperationError
from ..text import printable
from ..tools.reports import save_json
from ..tools.targets import files_of
from . import options

if TYPE_CHECKING:
    from ..tools.bench import BenchReport
    from ..tools.cluster import Job
    from ..tools.profile import ProfileReport
    from ..tools.subjects import Subject


def add_outputs(parser: argparse.ArgumentParser, plot_help: str) -> None:
    options.add_output(parser, "--json", "FILE", "save the results")
    options.add_output(parser, "--plot", "FILE.png", plot_help)


def add_scheduler(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--scheduler", metavar="ADDRESS", help="run on each worker of this Dask cluster, and not here")


def require(module: str, needed_by: str, package: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise options.UsageError(f"{needed_by}; install it with: pip install {package}")


def check_plotting(args: argparse.Namespace) -> None:
    if args.plot:
        require("matplotlib", "--plot needs Matplotlib", "matplotlib")


def show_and_save(args: argparse.Namespace, report: "BenchReport | ProfileReport") -> None:
    print(report)
    with options.blaming_the_file():
        if args.json:
            report.save(args.json)
        if args.plot:
            report.plot(args.plot)


def run_on_cluster(args: argparse.Namespace, kind: str, job: "Job", subjects: Sequence["Subject"]) -> int:
    """A worker that dies is named, and the others' results are kept. A gate must not pass without it."""
    from ..tools.cluster import on_each_worker

    require("distributed", "--scheduler needs Dask", "distributed")
    if local := [name for name in ("plot", "reproduction") if vars(args).get(name)]:
        raise options.UsageError(f"--{local[0]} cannot be used with --scheduler; `report` draws a cluster's results")
    outcomes = on_each_worker(args.scheduler, job, subjects, caches=not args.no_cache)
    for worker, text, saved, _ in outcomes:
        print(
            printable(
                f"Worker {worker}" + (f": {saved['machine']['processor']}" if saved else f" gave no result: {text}")
            )
        )
        print(f"\n{text}\n" if saved else "")
    workers = [{"worker": found.worker, **found.saved} for found in outcomes if found.saved]
    if not workers:
        raise OperationError("no worker gave a result")
    is_ok = all(found.is_ok for found in outcomes)
    if args.json:
        lost = [{"worker": found.worker, "reason": found.text} for found in outcomes if not found.saved]
        read = [file for subject in subjects for file in files_of(subject.target)]
        with options.blaming_the_file():
            save_json(args.json, kind, {"ok": is_ok, "workers": workers, "lost": lost}, read)
    return int(not is_ok)
