"""Show or clear the compiled graphs that the commands keep."""

import argparse
import collections
import datetime

from ..cache.store import Entry, Store, size_limit
from ..errors import OperationError
from ..text import printable, table
from . import options


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", choices=("show", "clear"), default="show", help="show, by default")
    options.add_cache_dir(parser)


def run(args: argparse.Namespace) -> int:
    store = Store(args.cache_dir)
    if args.action == "clear":
        for entry in store.entries():
            store.remove(entry.folder)
        if left := store.entries():
            raise OperationError(f"{len(left)} entries in {store.root} are in use or read-only, and were left")
    entries = store.entries()
    if entries:
        rows = [
            (
                entry.model,
                entry.kind,
                f"{entry.size / 2**20:.1f}",
                f"{datetime.datetime.fromtimestamp(entry.last_used):%Y-%m-%d %H:%M}",
            )
            for entry in _by_model(entries)
        ]
        print(table(("model", "kind", "MB", "last used"), rows), end="\n\n")
    total = sum(entry.size for entry in entries)
    print(
        printable(
            f"{len(entries)} entries, {total / 2**20:.1f} of at most {size_limit() >> 20} MB, in {args.cache_dir}"
        )
    )
    return 0


def _by_model(entries: list[Entry]) -> list[Entry]:
    """The model that takes the most room first, and likewise within each."""
    groups = collections.defaultdict(list)
    for entry in sorted(entries, key=lambda entry: -entry.size):
        groups[entry.model].append(entry)
    largest_first = sorted(groups.values(), key=lambda group: -sum(entry.size for entry in group))
    return [entry for group in largest_first for entry in group]
