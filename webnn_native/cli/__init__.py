"""The `webnn-native` command. Each subcommand is a module with `configure` and `run`, and its docstring is its help."""

import argparse
import faulthandler
import io
import os
import sys
import warnings
from collections.abc import Sequence

from ..backends.logs import SHOW_VARIABLE
from ..errors import WebNNError
from ..machine import package_versions
from ..text import printable
from . import bench, cache, chat, compare, demo, export, generate, info, inspect, optimize, parity, profile, report, run
from .options import UsageError

_COMMANDS = (demo, info, inspect, run, chat, generate, optimize, export, bench, profile, parity, compare, report, cache)
_FAILED, _BAD_USAGE, _INTERRUPTED = 1, 2, 130


def program() -> int:
    """The command as a process of its own, whose descriptors it may redirect."""
    return main(owns_process=True)


def main(argv: Sequence[str] | None = None, *, owns_process: bool = False) -> int:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # A console's encoding may lack a label's characters.
            stream.reconfigure(errors="backslashreplace")
    args = _parser().parse_args(argv)
    if args.verbose:
        os.environ[SHOW_VARIABLE] = "1"
    elif owns_process and sys.stderr is not None:
        _silence_native_logs()
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _say("warning", message)
            return args.command.run(args)
    except (UsageError, TypeError, OverflowError, IndexError) as error:
        _say("error", error)
        _advise(args)
        return _BAD_USAGE
    except (WebNNError, MemoryError) as error:
        _say("error", str(error) or "out of memory")
        _advise(args)
        return _FAILED
    except BrokenPipeError:  # As when the output goes to `head`.
        sys.stdout = io.StringIO()
        return _FAILED
    except KeyboardInterrupt:
        return _INTERRUPTED


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="webnn-native",
        description="Run, speed up, export and measure ONNX, TFLite and language models through WebNN.",
        epilog="Exit status: 0 fine, 1 a mismatch, a regression or a failed run, 2 bad usage or a bad file.",
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {package_versions().get('webnn-native')}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in _COMMANDS:
        text = command.__doc__ or ""
        subparser = commands.add_parser(
            command.__name__.rpartition(".")[2], help=text.partition("\n")[0], description=text
        )
        subparser.set_defaults(command=command)
        command.configure(subparser)
        subparser.add_argument("--verbose", action="store_true", help="show the runtimes' own logs")
    return parser


def _silence_native_logs() -> None:
    """Runtimes and drivers log to standard error, with no switch. Python's messages move to a copy of that stream."""
    sys.stderr = os.fdopen(os.dup(2), "w", buffering=1, encoding=sys.stderr.encoding, errors="backslashreplace")
    faulthandler.enable(sys.stderr)  # A runtime that crashes must not do so unseen.
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


def _advise(args: argparse.Namespace) -> None:
    """A run on made-up inputs leaves word of what to give in their place."""
    if advice := vars(args).get("advice"):
        _say("note", advice)


def _say(kind: str, message: object) -> None:
    print(f"webnn-native: {kind}: {printable(str(message))}", file=sys.stderr)
