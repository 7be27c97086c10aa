"""What `generate` and `chat` share."""

from __future__ import annotations

import argparse
import contextlib
import re
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, cast

from ..text import printable
from . import options

if TYPE_CHECKING:
    from ..generate.language_model import LanguageModel, Prompt
    from ..generate.options import Options


def configure(parser: argparse.ArgumentParser, max_new_tokens: int) -> None:
    add = parser.add_argument
    add("--system", metavar="TEXT", help="a system message to begin with")
    add("--tokenizer", metavar="T", help="a tokenizer.json, its folder, or OWNER/REPO; by default the model's own")
    add("--max-new-tokens", type=int, default=max_new_tokens, metavar="N", help="in one answer (%(default)s)")
    add("--max-length", type=int, metavar="N", help="of the prompt and the answer together; by default the model's own")
    add("--stop", action="append", metavar="TEXT", help="ends the text, and is left out; repeatable")
    add("--json-schema", metavar="SCHEMA", help="the text is JSON that fits this: a file, or the schema itself")
    add("--no-speculate", action="store_false", dest="speculate", help="never check several guessed tokens in a step")
    add = parser.add_argument_group("sampling", "Unset, these come from generation_config.json.").add_argument
    add("--temperature", type=float, metavar="T", help="0 is greedy")
    add("--top-k", type=int, metavar="K", help="choose among the K likeliest tokens")
    add("--top-p", type=float, metavar="P", help="among the likeliest that add up to P")
    add("--min-p", type=float, metavar="P", help="among those that are at least P times as likely as the first")
    add("--repetition-penalty", type=float, metavar="R", help="above 1, tokens that the text has are less likely")
    add("--seed", type=int, metavar="N", help="makes a run repeatable")
    options.add_context_options(parser)


@contextlib.contextmanager
def language_model(args: argparse.Namespace) -> Iterator[tuple[LanguageModel, Options]]:
    """The model and the options of each answer. Inside, a `ValueError` is bad usage."""
    from ..generate.language_model import LanguageModel  # Other commands start without the decoder.
    from ..generate.options import Options, Request, Sampling

    if args.max_new_tokens < 1:
        raise options.UsageError(f"--max-new-tokens must be 1 or more; got {args.max_new_tokens}")
    try:
        given = {name: getattr(args, name) for name in Options.__annotations__}
        chosen = cast("Options", given | {"json_schema": _schema(args.json_schema)})
        Request.of(chosen, Sampling())  # A slip should not cost a download.
        with options.chosen_context(args) as context:
            model = options.load_model(args, context)
            with options.blaming_the_file():
                speaker = LanguageModel(model, max_length=args.max_length, tokenizer=args.tokenizer)
            yield speaker, chosen
    except ValueError as error:
        raise options.UsageError(error) from error


def opening(args: argparse.Namespace) -> list[dict[str, str]]:
    return [] if args.system is None else [{"role": "system", "content": args.system}]


def answer(model: LanguageModel, prompt: Prompt, chosen: Options) -> str:
    """Print the text as it is made, and then its length and speed on standard error."""
    (completion,) = model._start([prompt], chosen)
    text, first_step, start = [], 0, 0.0
    try:
        for pieces in model._steps(completion):
            if not start:  # The first step reads the prompt, and compiles.
                first_step, start = completion.new_tokens, time.perf_counter()
            text += pieces
            _show("".join(pieces))
    except BaseException:
        _show("\n" * bool(text))
        raise
    timed = completion.new_tokens - first_step
    speed = f", at {timed / (time.perf_counter() - start):.1f} tokens a second" if timed else ""
    limit = f" It stopped at --{completion.limit_reached.replace('_', '-')}." if completion.limit_reached else ""
    _show("\n")
    print(f"{completion.new_tokens} new tokens{speed}.{limit}", file=sys.stderr)
    return "".join(text)


def _show(text: str) -> None:
    """Line breaks and tabs stay. No other control character that a model makes reaches the terminal."""
    print(re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: printable(found[0]), text), end="", flush=True)


def _schema(given: str | None) -> str | None:
    from ..generate.model_files import read_text

    if given is None or given.lstrip().startswith("{"):
        return given
    with options.blaming_the_file():
        if (text := read_text(Path(given))) is None:
            raise options.UsageError(f"--json-schema: there is no file {given}")
    return text
