"""Show or clear the compiled graphs that the commands keep."""

import argparse
import datetime

from ..cache.store import Store, size_limit
from ..errors import OperationError
from ..text import printable, table
from . import options


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", choices=("show", "clear"), default="show", help="show, by default")
    parser.add_argument("--clear", action="store_true", help="the same as clear")
    options.add_cache_dir(parser)


def run(args: argparse.Namespace) -> int:
    store = Store(args.cache_dir)
    if args.clear or args.action == "clear":
        for entry in store.entries():
            store.remove(entry.folder)
        if left := store.entries():
            raise OperationError(f"{len(left)} entries in {store.root} are in use or read-only, and were left")
    entries = store.entries()
    if entries:
        rows = [
            (
                entry.kind,
                f"{entry.size / 2**20:.1f}",
                f"{datetime.datetime.fromtimestamp(entry.last_used):%Y-%m-%d %H:%M}",
            )
            for entry in entries
        ]
        print(table(("kind", "MB", "last used"), rows), end="\n\n")
    total = sum(entry.size for entry in entries)
    print(
        printable(
            f"{len(entries)} entries, {total / 2**20:.1f} of at most {size_limit() >> 20} MB, in {args.cache_dir}"
        )
    )
    return 0
