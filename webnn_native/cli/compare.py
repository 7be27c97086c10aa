"""Compare two saved results of bench, or of parity, and exit with 1 for a regression.

That is a slowdown, more memory, lost accuracy, an operator that left its device, or a backend that vanished.
"""

import argparse
import math
from pathlib import Path

from . import options


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("old", type=Path, metavar="OLD.json")
    parser.add_argument("new", type=Path, metavar="NEW.json")
    parser.add_argument(
        "--max-slowdown",
        type=amount,
        default=0.15,
        metavar="SHARE",
        help="how much longer a run may take (%(default)s)",
    )
    parser.add_argument(
        "--max-memory-growth", type=amount, default=0.2, metavar="SHARE", help="16 MB are always allowed (%(default)s)"
    )


def run(args: argparse.Namespace) -> int:
    from ..tools.regressions import Limits, compare
    from ..tools.saved import read_saved

    with options.blaming_the_file():
        old, new = read_saved(args.old), read_saved(args.new)
    findings = compare(old, new, Limits(args.max_slowdown, args.max_memory_growth))
    print(findings)
    return int(bool(findings.regressions))


def amount(text: str) -> float:
    if math.isnan(value := float(text)) or value < 0:
        raise argparse.ArgumentTypeError(f"expected a number that is not negative, such as 0.15; got {text!r}")
    return value
