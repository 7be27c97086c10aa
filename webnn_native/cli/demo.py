"""Rank sentences against a question with MiniLM, which is downloaded (90 MB) the first time, then speed it up."""

import argparse
import time

import numpy as np

from ..generate.tokenizer import read_tokenizer
from ..importers.hub import HubName, download
from ..ir.data_types import Array
from ..loading import load_onnx
from ..model import Model
from ..optimizer import optimize
from ..text import printable, table
from . import options
from .run import where_it_ran

_REPOSITORY = "Xenova/all-MiniLM-L6-v2"
_MAX_TOKENS = 256  # The length that the model was trained for.
_SEARCH_SECONDS = 30
_QUESTION = "How do I make my bread rise?"
_SENTENCES = (
    "The night train to Vienna leaves at half past eight.",
    "Leave the dough somewhere warm, so that the yeast can work.",
    "A spare key is under the blue flowerpot.",
    "Sourdough loaves keep for a week in a linen bag.",
    "Interest rates went up again this spring.",
)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("question", nargs="?", default=_QUESTION, help="your own question")
    parser.add_argument("sentences", nargs="*", default=_SENTENCES, metavar="sentence", help="your own sentences")
    options.add_context_options(parser)


def run(args: argparse.Namespace) -> int:
    with options.chosen_context(args) as context:
        tokenizer = read_tokenizer(download(HubName(_REPOSITORY, None, "tokenizer.json")))
        model_path = download(HubName(_REPOSITORY, None, "onnx/model.onnx"))
        tokens = [tokenizer.encode(text)[:_MAX_TOKENS] for text in (args.question, *args.sentences)]
        mask = np.arange(max(map(len, tokens))) < np.array([[len(row)] for row in tokens])
        ids = np.zeros(mask.shape, np.int64)
        ids[mask] = np.concatenate(tokens)
        inputs = {"input_ids": ids, "attention_mask": mask.astype(np.int64), "token_type_ids": np.zeros_like(ids)}

        start = time.perf_counter()
        model = load_onnx(model_path, context)
        model.run(inputs)
        ready = time.perf_counter()
        scores = _similarities(model, inputs)
        done = time.perf_counter()

        rows = [(f"{scores[i]:.3f}", args.sentences[i]) for i in np.argsort(-scores)]
        print(printable(args.question), table(("score", "sentence"), rows), where_it_ran(model.placement), sep="\n\n")
        first, later = 1000 * (ready - start), 1000 * (done - ready)
        print(f"Loading and the first run took {first:.0f} ms; a run takes {later:.1f} ms.", flush=True)
        if args.precision is None and args.backend in ("auto", "fastest"):  # The user has left the choice to us.
            _show_the_gain(model, inputs, scores)
    return 0


def _similarities(model: Model, inputs: dict[str, Array]) -> Array:
    """The cosine between the first text's mean embedding and that of each other."""
    embeddings = (model.run(inputs)["last_hidden_state"] * inputs["attention_mask"][..., None]).sum(axis=1)
    embeddings /= np.linalg.norm(embeddings, axis=1, keepdims=True)
    return embeddings[1:] @ embeddings[0]


def _show_the_gain(model: Model, inputs: dict[str, Array], exact: Array) -> None:
    print("\nLooking for a faster form with optimize(max_error=0.05) ...\n", flush=True)
    sentences = [{name: rows[None, index] for name, rows in inputs.items()} for index in range(len(exact) + 1)]
    with optimize(model, sentences, max_error=0.05, seconds=_SEARCH_SECONDS) as fast:
        scores = _similarities(fast, inputs)
        print(fast.optimization, end="\n\n")
    order = "the same" if np.array_equal(np.argsort(-scores), np.argsort(-exact)) else "different"
    print(f"Its ranking is {order}, and no score moved by more than {np.abs(scores - exact).max():.3f}.")
