"""The options that commands share, and what they stand for."""

import argparse
import contextlib
import json
import os
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs

from ..backends.base import DEVICES
from ..context import MLContext, create_context
from ..errors import WebNNError
from ..files import protect_inputs
from ..ir.data_types import Array
from ..loading import load_onnx
from ..model import Model
from ..text import printable
from ..tools.inputs import made_up_inputs


class UsageError(Exception):
    """Bad usage or a bad file."""


@contextlib.contextmanager
def blaming_the_file() -> Iterator[None]:
    """Around the reading or writing of a file that the user named."""
    try:
        yield
    except WebNNError as error:
        raise UsageError(error) from error


def add_output(parser: argparse.ArgumentParser, name: str, metavar: str, help: str) -> None:
    """An argument that names a file to write. `load_model` checks all of them against the files that are read."""
    added = parser.add_argument(name, type=_output_path, metavar=metavar, help=help)
    parser.set_defaults(output_arguments=(*(parser.get_default("output_arguments") or ()), added.dest))


def files_read(args: argparse.Namespace, model: Model) -> list[Path]:
    named = (vars(args).get(name) for name in ("inputs", "expected"))
    return [*model._source.files, *filter(None, named)]


def _protect_inputs(args: argparse.Namespace, model: Model) -> None:
    written = [path for name in vars(args).get("output_arguments", ()) if (path := getattr(args, name))]
    protect_inputs(written, files_read(args, model))
    if len({os.path.realpath(path) for path in written}) < len(written):
        raise UsageError(f"each result needs a file of its own; got {', '.join(map(str, written))}")


def _output_path(text: str) -> Path:
    """Checked before the work, so that none is lost to a slip in the name."""
    path = Path(text)
    if not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"there is no folder {str(path.parent)!r}")
    return path


def add_cache_dir(parser: argparse._ActionsContainer) -> None:
    default = platformdirs.user_cache_path("webnn-native", appauthor=False)
    parser.add_argument(
        "--cache-dir", type=Path, default=default, metavar="FOLDER", help="where compiled graphs are kept (%(default)s)"
    )


def add_context_options(parser: argparse.ArgumentParser, several_backends: bool = False) -> None:
    """With `several_backends`, `args.backend` is a list, or None for all."""
    group = parser.add_argument_group("where it runs")
    if several_backends:
        group.add_argument(
            "--backend", action="append", metavar="NAME", help="repeatable; every available one by default"
        )
    else:
        group.add_argument(
            "--backend", default="auto", metavar="NAME", help="auto (the default), fastest, or a name from `info`"
        )
    group.add_argument(
        "--backend-option",
        action="append",
        type=_backend_option,
        default=[],
        metavar="KEY=VALUE",
        help="an option that only this backend has; the value is JSON, or else text",
    )
    group.add_argument("--device", choices=DEVICES, help="the best one that there is, by default")
    group.add_argument("--precision", choices=("exact", "float16"), help="exact by default, but float16 on an NPU")
    group.add_argument("--threads", type=int, metavar="N", help="on the CPU; the runtime chooses by default")
    group.add_argument("--no-fallback", action="store_true", help="fail rather than run anything on another backend")
    add_cache_dir(group)
    group.add_argument("--no-cache", action="store_true", help="neither read nor write compiled graphs")


def add_model_options(parser: argparse.ArgumentParser, required: bool = True) -> None:
    parser.add_argument("model", type=Path, nargs=None if required else "?", metavar="MODEL.onnx")
    parser.add_argument("--inputs", type=Path, metavar="FILE.npz", help="an array for each input, by name")
    parser.add_argument(
        "--dim",
        action="append",
        type=_dimension,
        default=[],
        metavar="NAME=N",
        help="fix a named dimension; repeatable",
    )


def context_options(args: argparse.Namespace) -> dict[str, Any]:
    """The arguments of `create_context`, but for `backend`."""
    return {
        "device": args.device,
        "precision": args.precision,
        "threads": args.threads,
        "fallback": not args.no_fallback,
        "cache_dir": None if args.no_cache else args.cache_dir,
        "backend_options": dict(args.backend_option),
    }


def chosen_context(args: argparse.Namespace) -> MLContext:
    return create_context(backend=args.backend, **context_options(args))


def load_model(args: argparse.Namespace, context: MLContext | None = None) -> Model:
    """Without a context it is on the reference, for a command that builds it elsewhere or not at all."""
    with blaming_the_file():
        model = load_onnx(args.model, context or create_context(backend="reference"), dims=dict(args.dim))
        _protect_inputs(args, model)
    return model


def load_inputs(args: argparse.Namespace, model: Model) -> dict[str, Array]:
    """Those of `--inputs`, or else made-up ones, which it then says."""
    if args.inputs is not None:
        return read_arrays(args.inputs)
    inputs = made_up_inputs(model.inputs, dict(args.dim))
    shapes = ", ".join(f"{name} {list(array.shape)}" for name, array in list(inputs.items())[:6])
    more = f" and {len(inputs) - 6} more" if len(inputs) > 6 else ""
    print(printable(f"No --inputs were given, so seeded ones are made up: {shapes}{more}"), end="\n\n")
    return inputs


def read_arrays(path: Path) -> dict[str, Array]:
    try:
        with path.open("rb") as file:
            if not zipfile.is_zipfile(file):
                raise UsageError(f"{path} is not an .npz file; numpy.savez(path, name=array) writes one")
            file.seek(0)
            return dict(np.load(file))
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise UsageError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error


def _dimension(text: str) -> tuple[str, int]:
    name, _, size = text.rpartition("=")
    if not name or not size.isdecimal():
        raise argparse.ArgumentTypeError(f"expected NAME=N, such as batch=1; got {text!r}")
    return name, int(size)


def _backend_option(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not key or not equals:
        raise argparse.ArgumentTypeError(f"expected KEY=VALUE; got {text!r}")
    try:
        return key, json.loads(value)
    except ValueError:
        return key, value
