"""Answer one prompt with a language model.

The prompt goes through the model's chat template, if it has one. The new text goes to standard output.
"""

import argparse

from . import generation, options


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    parser.add_argument("prompt", metavar="PROMPT", help="a question, or a text to continue")
    parser.add_argument("--raw", action="store_true", help="continue the prompt as it is, with no chat template")
    generation.configure(parser, max_new_tokens=128)


def run(args: argparse.Namespace) -> int:
    with generation.language_model(args) as (model, chosen):
        is_raw = args.raw or model._template is None
        if is_raw and args.system is not None:
            raise options.UsageError("--system needs a chat template, and cannot go with --raw")
        messages = [*generation.opening(args), {"role": "user", "content": args.prompt}]
        generation.answer(model, args.prompt if is_raw else messages, chosen)
    return 0
