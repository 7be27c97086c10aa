"""Continue a text with a language model.

The model is a decoder with a key-value cache, as Hugging Face's exporters and onnxruntime-genai write it.
"""

import argparse
import itertools
import json
import re
import statistics
import time
from pathlib import Path

from ..decoding.decoder import Decoder
from ..generate.detokenizer import Detokenizer
from ..generate.tokenizer import read_tokenizer
from ..importers import hub
from ..text import printable
from . import options

_TOKENIZER = "tokenizer.json"
_CONFIGURATIONS = ("generation_config.json", "genai_config.json", "config.json")


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    parser.add_argument("prompt", metavar="PROMPT", help="the text to continue")
    parser.add_argument(
        "--tokenizer",
        metavar="T",
        help=f"a {_TOKENIZER}, its folder, or OWNER/REPO on the hub; by default the one beside the model",
    )
    parser.add_argument("--max-new-tokens", type=int, default=128, metavar="N", help="at most so many (%(default)s)")
    group = parser.add_argument_group("sampling")
    group.add_argument("--temperature", type=float, default=0.0, metavar="T", help="0 by default, which is greedy")
    group.add_argument("--top-k", type=int, metavar="K", help="choose among the K likeliest tokens")
    group.add_argument("--top-p", type=float, default=1.0, metavar="P", help="among the likeliest that add up to P")
    group.add_argument("--seed", type=int, metavar="N", help="makes a run repeatable")
    options.add_context_options(parser)


def run(args: argparse.Namespace) -> int:
    if args.max_new_tokens < 1:
        raise options.UsageError(f"--max-new-tokens must be 1 or more; got {args.max_new_tokens}")
    with options.chosen_context(args) as context:
        model = options.load_model(args, context)
        try:
            file = _find_tokenizer(args)
            with options.blaming_the_file():
                tokenizer = read_tokenizer(file)
            ids = tokenizer.encode(args.prompt)
            if not ids:
                raise options.UsageError("the prompt is empty")
            decoder, moments = Decoder(model, max_length=len(ids) + args.max_new_tokens), [time.perf_counter()]
            tokens = decoder.generate(
                ids,
                max_new_tokens=args.max_new_tokens,
                stop=_end_tokens([*_folders_of(args.model), file.parent]) or tokenizer.special_tokens,
                **{name: getattr(args, name) for name in ("temperature", "top_k", "top_p", "seed")},
            )
        except ValueError as error:
            raise options.UsageError(error) from error
        _show(args.prompt)
        text_of = Detokenizer(tokenizer, ids).add
        for token in tokens:
            moments.append(time.perf_counter())
            _show(text_of(token) or "")
    # The median leaves out reading the prompt, and the builds.
    gaps = [later - earlier for earlier, later in itertools.pairwise(moments)]
    rate = 1 / statistics.median(gaps) if gaps else 0
    print(f"\n\n{len(gaps)} new token{'s' * (len(gaps) != 1)}, at {rate:.1f} tokens a second.")
    return 0


def _show(text: str) -> None:
    """Line breaks and tabs stay. No other control character that a model makes reaches the terminal."""
    print(re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: printable(found[0]), text), end="", flush=True)


def _folders_of(model: Path | str) -> list[Path]:
    """On the hub, and so in its clones, the model lies in onnx/ and the tokenizer above it."""
    return [] if isinstance(model, str) else [model.parent, model.absolute().parent.parent]


def _find_tokenizer(args: argparse.Namespace) -> Path:
    named = args.tokenizer
    if named is None and isinstance(args.model, Path):
        found = next(filter(Path.is_file, (folder / _TOKENIZER for folder in _folders_of(args.model))), None)
        if found is None:
            raise options.UsageError(f"there is no {_TOKENIZER} beside {args.model}; name one with --tokenizer")
        return found
    if named is not None and not named.startswith(hub.SCHEME):
        if Path(named).exists() or named.endswith(".json") or not re.fullmatch(r"\w[\w.-]*/[\w.-]+(@.+)?", named):
            return Path(named, _TOKENIZER) if Path(named).is_dir() else Path(named)
        named = hub.SCHEME + named
    name = hub.HubName.parse(named or args.model)
    with options.blaming_the_file():
        return hub.download(name if named and name.file else name._replace(file=_TOKENIZER))


def _end_tokens(folders: list[Path]) -> list[int]:
    """Those that the model's configuration names, if there is one at hand."""
    for path in filter(Path.is_file, (folder / name for folder in folders for name in _CONFIGURATIONS)):
        try:
            content = json.loads(path.read_bytes())
        except (OSError, ValueError, RecursionError):  # It may be any program's config.json.
            continue
        match content:
            case {"eos_token_id": int() | list() as found} | {"model": {"eos_token_id": int() | list() as found}}:
                return found if isinstance(found, list) else [found]
    return []
