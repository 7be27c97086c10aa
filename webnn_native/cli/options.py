"""The options that commands share, and what they stand for."""

import argparse
import contextlib
import json
import os
import shlex
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import platformdirs

from ..backends.base import DEVICES, PRECISIONS
from ..context import MLContext, create_context
from ..errors import WebNNError
from ..files import protect_inputs
from ..importers import hub
from ..importers.source import Source
from ..ir.data_types import Array
from ..loading import local_path
from ..model import Model
from ..signature import MLOperandDescriptor
from ..sources import open_source
from ..text import printable
from ..tools.inputs import dimension_names, made_up_inputs
from ..tools.targets import feeds_for
from .array_files import read_array_file
from .feeds import Feed, example_files, parse_feed, read_feeds

if TYPE_CHECKING:
    from ..tools.subjects import Subject

_MAX_LISTED = 6


class UsageError(Exception):
    """Bad usage or a bad file."""


@contextlib.contextmanager
def blaming_the_file() -> Iterator[None]:
    """Around the reading or writing of a file that the user named."""
    try:
        yield
    except WebNNError as error:
        raise UsageError(error) from error


def add_output(parser: argparse.ArgumentParser, name: str, metavar: str, help: str, **more: Any) -> None:
    """An argument that names a file to write. `load_model` checks all of them against the files that are read."""
    added = parser.add_argument(name, type=_output_path, metavar=metavar, help=help, **more)
    parser.set_defaults(output_arguments=(*(parser.get_default("output_arguments") or ()), added.dest))


def files_read(args: argparse.Namespace, model: Model) -> list[Path]:
    return _files_read(args, model._interface)


def _files_read(args: argparse.Namespace, source: Source) -> list[Path]:
    expected = vars(args).get("expected")
    return [*source.files, *(feed.path for feed in _feeds(args, source.inputs)), *filter(None, [expected])]


def _written(args: argparse.Namespace) -> list[Path]:
    return [path for name in vars(args).get("output_arguments", ()) if (path := getattr(args, name))]


def _protect_inputs(args: argparse.Namespace, source: Source) -> None:
    written = _written(args)
    protect_inputs(written, _files_read(args, source))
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


def add_context_options(
    parser: argparse.ArgumentParser, several_backends: bool = False, several_precisions: bool = False
) -> None:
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
    group.add_argument(
        "--precision",
        action="append" if several_precisions else "store",
        choices=PRECISIONS,
        help=f"{'repeatable; ' * several_precisions}exact by default, but float16 on an NPU",
    )
    group.add_argument("--threads", type=int, metavar="N", help="on the CPU; the runtime chooses by default")
    group.add_argument(
        "--skip-padding", action="store_true", help="give zeros where the attention mask hides a position"
    )
    group.add_argument("--no-fallback", action="store_true", help="fail rather than run anything on another backend")
    add_cache_dir(group)
    group.add_argument("--no-cache", action="store_true", help="neither read nor write compiled graphs")


class HubModel(str):
    """An `hf://` name, which `Path` would lose a slash of. Like a path, it has a `name` for reports."""

    @property
    def name(self) -> str:
        return str(self)


def add_model(parser: argparse.ArgumentParser, required: bool = True, several: bool = False) -> None:
    parser.add_argument(
        "model",
        type=lambda text: HubModel(text) if text.startswith(hub.SCHEME) else Path(text),
        nargs="*" if several else None if required else "?",
        metavar="MODEL",
        help="an .onnx, .tflite or .gguf file, a checkpoint's folder, or hf://OWNER/REPO[@REVISION][/FILE]",
    )


def add_model_options(parser: argparse.ArgumentParser, required: bool = True, several: bool = False) -> None:
    """The model, its inputs, its dimensions, and where it ends."""
    add_model(parser, required, several)
    parser.add_argument("--inputs", type=Path, metavar="FILE", help="an array for each input, by name: .npz or .json")
    parser.add_argument(
        "--dim",
        action="append",
        type=_dimension,
        default=[],
        metavar="NAME=N",
        help="fix a dynamic dimension; repeatable",
    )
    parser.add_argument(
        "--feed",
        action="append",
        default=[],
        metavar="[NAME=]FILE",
        help="one input, from .npy or .json; a model's only input needs no name; repeatable",
    )
    parser.add_argument(
        "--cut",
        action="extend",
        type=lambda text: text.split(","),
        default=[],
        metavar="NAME,...",
        help="end the model at these inner values",
    )


def context_options(args: argparse.Namespace) -> dict[str, Any]:
    """The arguments of `create_context`, but for `backend`."""
    return {
        "device": args.device,
        "precision": args.precision,
        "threads": args.threads,
        "skip_padding": args.skip_padding,
        "fallback": not args.no_fallback,
        "cache_dir": None if args.no_cache else args.cache_dir,
        "backend_options": dict(args.backend_option),
    }


def chosen_context(args: argparse.Namespace) -> MLContext:
    return create_context(backend=args.backend, **context_options(args))


def model_path(args: argparse.Namespace) -> Path:
    """The model's file. One on the hub is downloaded first."""
    with blaming_the_file():
        return local_path(args.model)


def load_source(args: argparse.Namespace, context: MLContext | None = None) -> Source:
    """The model as it was read, with `--cut` and `--dim` applied. It may have operators that cannot run."""
    with blaming_the_file():
        source = open_source(model_path(args), vars(args).get("cut") or None, context or _reference())
        source = source.with_dims(dict(vars(args).get("dim", ())))
        _protect_inputs(args, source)
    return source


def load_model(args: argparse.Namespace, context: MLContext | None = None) -> Model:
    """Without a context it is on the reference, for a command that builds it elsewhere or not at all."""
    context = context or _reference()
    with blaming_the_file():
        return Model(load_source(args, context), context)


def _reference() -> MLContext:
    return create_context(backend="reference")


def inputs_are_given(args: argparse.Namespace) -> bool:
    return args.inputs is not None or bool(args.feed)


def load_inputs(args: argparse.Namespace, model: Model) -> dict[str, Array]:
    """Those of `--inputs` and `--feed`, or else made-up ones, which it then says."""
    if inputs_are_given(args):
        with blaming_the_file():
            return read_feeds(_feeds(args, model.inputs), model.inputs)
    inputs = made_up_inputs(model.inputs, dict(args.dim))
    shapes = [f"{name} {list(array.shape)}" for name, array in inputs.items()]
    more = f" and {len(shapes) - _MAX_LISTED} more" if len(shapes) > _MAX_LISTED else ""
    listed = ", ".join(shapes[:_MAX_LISTED]) + more
    print(printable(f"No --inputs were given, so seeded ones are made up: {listed}"), end="\n\n")
    args.advice = _advice_on_made_up(model, inputs)  # `main` adds it to the error, if the command fails.
    return inputs


def load_subject(args: argparse.Namespace, model: Model) -> "Subject":
    from ..tools.subjects import Subject

    files = example_files(args.examples) if vars(args).get("examples") else []
    with blaming_the_file():
        protect_inputs(_written(args), files)
    examples = [_read_example(path, model) for path in files]
    inputs = examples.pop(0) if examples and not inputs_are_given(args) else load_inputs(args, model)
    made_up = not files and not inputs_are_given(args)
    return Subject(args.model.name or model._name, model, feeds_for(model, inputs), made_up, examples)


def _read_example(path: Path, model: Model) -> dict[str, Array]:
    with blaming_the_file():
        given = read_feeds([Feed(None, path)], model.inputs)
    try:
        return feeds_for(model, given)
    except (TypeError, OverflowError) as error:
        raise UsageError(f"{path} does not fit {model._name}: {error}") from error


def load_subjects(args: argparse.Namespace) -> list["Subject"]:
    """For a list of models. Each gets the inputs, and those of `--dim` that it has."""
    each = [argparse.Namespace(**vars(args) | {"model": model, "dim": []}) for model in args.model]
    sources = [load_source(own) for own in each]
    has = [
        {
            called
            for name, found in s.inputs.items()
            for called in dimension_names(name, MLOperandDescriptor(found.shape or (), found.type))
        }
        for s in sources
    ]
    subjects, context = [], _reference()
    for own, source, names in zip(each, sources, has):
        own.dim = [(name, size) for name, size in args.dim if name in names or not any(name in of for of in has)]
        subjects.append(load_subject(own, Model(source.with_dims(dict(own.dim)), context)))
        args.advice = vars(own).get("advice")
    # Such as v1/model.onnx and v2/model.onnx.
    shared = {name for name, count in Counter(subject.name for subject in subjects).items() if count > 1}
    return [
        subject._replace(name=f"{source.path.parent.name}/{subject.name}") if subject.name in shared else subject
        for subject, source in zip(subjects, sources)
    ]


def _advice_on_made_up(model: Model, inputs: dict[str, Array]) -> str:
    guesses = {
        called: size
        for name, found in model.inputs.items()
        for called, size in zip(dimension_names(name, found), inputs[name].shape)
        if called
    }
    sizes = " ".join(f"--dim {shlex.quote(f'{name}={size}')}" for name, size in list(guesses.items())[:_MAX_LISTED])
    other_sizes = f", as with {sizes}; give other sizes, or" if sizes else "; give"
    return f"The inputs were made up{other_sizes} real inputs with --feed."


def _feeds(args: argparse.Namespace, inputs: Collection[str]) -> list[Feed]:
    whole = [Feed(None, path) for path in [vars(args).get("inputs")] if path]
    return [*whole, *(parse_feed(text, inputs) for text in vars(args).get("feed", ()))]


def read_outputs(path: Path, model: Model) -> dict[str, Array]:
    with blaming_the_file():
        return read_array_file(path, model.outputs.get).arrays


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
