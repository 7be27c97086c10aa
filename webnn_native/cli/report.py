"""Write saved results of any kind, from one machine or several, as one page that says what to ship.

An .html page is self-contained and works offline. An .md page suits a pull request.
"""

import argparse
from pathlib import Path

from ..files import protect_inputs, staged
from ..text import printable
from . import options, reports
from .compare import amount

MAX_FILES = 100
_HTML, _MARKDOWN = (".html", ".htm"), (".md", ".markdown")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", type=Path, nargs="+", metavar="FILE.json", help="from any command's --json")
    options.add_output(parser, "--output", "FILE", "the page to write: .html or .md", required=True)
    parser.add_argument(
        "--max-error", type=amount, default=0.05, metavar="E", help="of what it advises, as in optimize (%(default)s)"
    )


def run(args: argparse.Namespace) -> int:
    from ..tools.page import page
    from ..tools.saved import read_saved

    if (suffix := args.output.suffix.lower()) not in (*_HTML, *_MARKDOWN):
        raise options.UsageError(f"--output must end in .html or .md; got {args.output}")
    if len(paths := list(dict.fromkeys(args.files))) > MAX_FILES:
        raise options.UsageError(f"a page takes at most {MAX_FILES} files; got {len(paths)}")
    with options.blaming_the_file():
        protect_inputs([args.output], paths)
        files = [read_saved(path) for path in paths]
        if suffix in _HTML and any(file.kind == "bench" for file in files):
            reports.require("matplotlib", "the charts of an .html page need Matplotlib", "matplotlib")
        if len({file.name for file in files}) < len(files):  # As when each machine's result is in its own folder.
            files = [
                file._replace(name=f"{path.absolute().parent.name}/{file.name}") for file, path in zip(files, paths)
            ]
        text = page(files, suffix in _HTML, args.max_error)
        with staged(args.output) as target:
            target.write_text(text, encoding="utf-8")
    print(printable(f"Wrote {args.output}"))
    return 0
