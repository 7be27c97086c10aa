"""Rank sentences against a question with MiniLM, which is downloaded (90 MB) the first time, then speed it up."""

import argparse
import functools
from collections.abc import Mapping, Sequence

import numpy as np

from ..autotune.timing import take_turns
from ..context import create_context
from ..generate.tokenizer import read_tokenizer
from ..importers.hub import HubName, download
from ..ir.data_types import Array
from ..loading import load_onnx
from ..model import Model
from ..optimizer import optimize
from ..text import printable, table
from ..tools.reports import milliseconds, shortened
from . import options
from .run import where_it_ran

_REPOSITORY = "Xenova/all-MiniLM-L6-v2"
_MAX_TOKENS = 256  # The length that the model was trained for.
_SEARCH_SECONDS = 30
_EXAMPLES, _SHOWN = 8, 5
_QUESTION = "How do I make my bread rise?"
_SENTENCES = (
    "The night train to Vienna leaves at half past eight.",
    "Leave the dough somewhere warm, so that the yeast can work.",
    "A spare key is under the blue flowerpot.",
    "Sourdough loaves keep for a week in a linen bag.",
    "Interest rates went up again this spring.",
    "Closed on Mondays.",
    "If the loaf comes out flat and heavy although you kneaded it well, the water may have been so hot that it killed "
    "the yeast, or the packet may simply have lain open in the cupboard since the winter before last.",
    "Who won the match?",
    "The bridge was built in 1894, and has been painted eleven times since.",
    "Add the salt last.",
    "Swifts sleep on the wing.",
    "Please send the invoice to our new address.",
    "The sun rises at six.",
    "My laptop will not wake up after the update.",
    "Bake for forty minutes, until it sounds hollow.",
)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("question", nargs="?", default=_QUESTION, help="your own question")
    parser.add_argument("sentences", nargs="*", default=_SENTENCES, metavar="sentence", help="your own sentences")
    options.add_context_options(parser)


def run(args: argparse.Namespace) -> int:
    tokenizer = read_tokenizer(download(HubName(_REPOSITORY, None, "tokenizer.json")))
    path = download(HubName(_REPOSITORY, None, "onnx/model.onnx"))
    tokens = [tokenizer.encode(text)[:_MAX_TOKENS] for text in (args.question, *args.sentences)]
    inputs, settings = _padded(tokens), options.context_options(args) | {"backend": args.backend}
    skipping, plain = (create_context(**{**settings, "skip_padding": skips}) for skips in (True, False))
    with skipping, plain:
        model = load_onnx(path, skipping)
        scores = _similarities(model, inputs)
        shown = np.argsort(-scores)[: _SHOWN if args.sentences is _SENTENCES else None]
        rows = [(f"{scores[i]:.3f}", shortened(args.sentences[i])) for i in shown]
        print(printable(args.question), table(("score", "sentence"), rows), where_it_ran(model.placement), sep="\n\n")
        models = {"the whole batch": load_onnx(path, plain), "skip_padding=True": model}
        if args.precision is None and args.backend in ("auto", "fastest"):  # The user has left the choice to us.
            models["and optimize"] = _optimized(model, tokens, scores)
        print(f"\n{1 - inputs['attention_mask'].mean():.0%} of this batch of {len(tokens)} sentences is padding.\n")
        print(_times(models, inputs))
    return 0


def _padded(tokens: Sequence[Sequence[int]]) -> dict[str, Array]:
    mask = np.arange(max(map(len, tokens))) < np.array([[len(row)] for row in tokens])
    ids = np.zeros(mask.shape, np.int64)
    ids[mask] = np.concatenate(tokens)
    return {"input_ids": ids, "attention_mask": mask.astype(np.int64), "token_type_ids": np.zeros_like(ids)}


def _similarities(model: Model, inputs: dict[str, Array]) -> Array:
    """The cosine between the first text's mean embedding and that of each other."""
    embeddings = (model.run(inputs)["last_hidden_state"] * inputs["attention_mask"][..., None]).sum(axis=1)
    embeddings /= np.linalg.norm(embeddings, axis=1, keepdims=True)
    return embeddings[1:] @ embeddings[0]


def _optimized(model: Model, tokens: Sequence[Sequence[int]], exact: Array) -> Model:
    print("\nLooking for a faster form with optimize(max_error=0.05) ...\n", flush=True)
    examples = [_padded(tokens[first::_EXAMPLES]) for first in range(min(_EXAMPLES, len(tokens)))]
    fast = optimize(model, examples, max_error=0.05, seconds=_SEARCH_SECONDS)
    scores = _similarities(fast, _padded(tokens))
    order = "the same" if np.array_equal(np.argsort(-scores)[:_SHOWN], np.argsort(-exact)[:_SHOWN]) else "different"
    print(fast.optimization, end="\n\n")
    print(f"Its ranking is {order} at the top, and no score moved by more than {np.abs(scores - exact).max():.3f}.")
    return fast


def _times(models: Mapping[str, Model], inputs: dict[str, Array]) -> str:
    times = take_turns({name: functools.partial(model.run, inputs) for name, model in models.items()}, 10, 1.0)
    best = {name: min(own) for name, own in times.items()}
    whole = next(iter(best.values()))
    return table(("", "ms", "speed"), ((name, milliseconds(own), f"{whole / own:.1f}") for name, own in best.items()))
