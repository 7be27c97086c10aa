"""Talk with a language model.

Each line of standard input is a turn. At a terminal, Ctrl-C drops the current turn, and Ctrl-D ends the chat.
"""

import argparse
import io
import sys
from collections.abc import Iterator

from . import generation, options


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    generation.configure(parser, max_new_tokens=256)


def run(args: argparse.Namespace) -> int:
    from ..generate.language_model import PromptTooLong  # Other commands start without the decoder.

    is_interactive = sys.stdin is not None and sys.stdin.isatty()
    with generation.language_model(args) as (model, chosen):
        if model._template is None:
            raise options.UsageError(f"{args.model} has no chat template; the command generate continues a text")
        opening = generation.opening(args)
        history: list[dict[str, str]] = []

        def fits(messages: list[dict[str, str]], room: int) -> bool:
            try:
                return len(model._encode([*opening, *messages], "the chat")) + room <= model._max_length
            except PromptTooLong:
                return False

        for line in _lines(is_interactive):
            messages = [*history, {"role": "user", "content": line}]
            if history and not fits(messages, min(args.max_new_tokens, model._max_length // 4)):
                # What is left has to be computed again, so this makes room for more than one turn.
                while len(messages) > 1 and not fits(messages, model._max_length // 2):
                    del messages[:2]
                _note("the chat has outgrown --max-length, so its oldest turns are left out")
            try:
                text = generation.answer(model, [*opening, *messages], chosen)
                history = [*messages, {"role": "assistant", "content": text}]
            except (KeyboardInterrupt, PromptTooLong) as error:
                if not is_interactive:
                    raise
                _note(str(error) or "this turn is left out of the chat")
    return 0


def _lines(is_interactive: bool) -> Iterator[str]:
    """Those that are not blank."""
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="replace")
    while sys.stdin is not None:
        print("> " * is_interactive, end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        if (text := line.removeprefix("\N{BYTE ORDER MARK}").rstrip("\r\n")).strip():
            yield text


def _note(text: str) -> None:
    print(f"webnn-native: note: {text}", file=sys.stderr)
