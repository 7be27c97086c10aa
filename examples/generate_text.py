"""Continue a text greedily with a small language model, with a cache that grows and with one of fixed size.

The model is an .onnx file with the inputs and outputs that Hugging Face's exporter gives a decoder: input_ids,
attention_mask, position_ids and past_key_values.* in, logits and present.* out.

Needs: pip install huggingface-hub "tokenizers>=1"
"""

import argparse
import itertools
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import webnn_native as webnn

PAST, PRESENT = "past_key_values", "present"


def cache_layout(model: webnn.Model, length: int) -> dict[str, tuple[list, str]]:
    """The shape and type of each of the cache's tensors, when it holds `length` tokens."""
    caches = {name: found for name, found in model.inputs.items() if name.startswith(PAST)}
    return {name: ([1, found.shape[1], length, found.shape[3]], found.data_type) for name, found in caches.items()}


def with_growing_cache(model: webnn.Model, prompt: list[int]) -> Iterator[int]:
    """The simple way. It is fast on a backend that takes named dimensions, where one build serves every length."""
    cache = {name: np.zeros(*layout) for name, layout in cache_layout(model, 0).items()}
    new, seen = prompt, 0
    while True:
        total = seen + len(new)
        step = {"input_ids": [new], "attention_mask": [[1] * total], "position_ids": [list(range(seen, total))]}
        results = model.run({name: (step | cache)[name] for name in model.inputs})
        cache = {name: results[name.replace(PAST, PRESENT)] for name in cache}
        new, seen = [int(results["logits"][0, -1].argmax())], total
        yield new[0]


def with_fixed_cache(context: webnn.MLContext, model: webnn.Model, prompt: list[int], size: int) -> Iterator[int]:
    """For NPUs, which compile for one shape. Each step adds a token to the cache and drops its oldest slot."""
    b = webnn.MLGraphBuilder(context)
    layouts = cache_layout(model, size) | {"filled": ([1, size], "int64")}
    old = {name: b.input(name, *layout) for name, layout in layouts.items()}
    step = {name: b.input(name, [1, 1], "int64") for name in ("input_ids", "position_ids") if name in model.inputs}
    mask = b.concat([old["filled"], b.constant([[1]], "int64")], 1)  # Slots that are still empty are masked out.
    results = model.apply(b, {name: (old | step | {"attention_mask": mask})[name] for name in model.inputs})
    trimmed = {"next_filled": b.slice(mask, [0, 1], [1, size])}
    for name, (shape, _) in cache_layout(model, size).items():
        trimmed[f"next_{name}"] = b.slice(results[name.replace(PAST, PRESENT)], [0, 0, 1, 0], shape)
    graph = b.build({"token": b.arg_max(results["logits"], 2), **trimmed})

    # The cache never comes back to Python: two sets of tensors take turns as input and output.
    current, following = ({name: context.create_tensor(*layout) for name, layout in layouts.items()} for _ in range(2))
    fed = {name: context.create_tensor([1, 1], "int64", writable=True) for name in step}
    chosen, tokens = context.create_tensor([1, 1], "int32", readable=True), list(prompt)
    for position in itertools.count():
        for name, tensor in fed.items():
            context.write_tensor(tensor, [tokens[position] if name == "input_ids" else position])
        outputs = {f"next_{name}": tensor for name, tensor in following.items()}
        context.dispatch(graph, current | fed, {"token": chosen, **outputs})
        current, following = following, current
        if position + 1 >= len(prompt):
            tokens.append(context.read_tensor(chosen).item())
            yield tokens[-1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path, help="the .onnx file")
    parser.add_argument("tokenizer", help="a tokenizer.json, or the hub name of the model")
    parser.add_argument("--prompt", default="The capital of France is")
    parser.add_argument("--tokens", type=int, default=32, help="how many to generate")
    parser.add_argument("--cache", choices=["growing", "fixed"], action="append", help="both, unless given")
    parser.add_argument("--backend", default="auto")
    args = parser.parse_args()

    file = args.tokenizer if Path(args.tokenizer).is_file() else hf_hub_download(args.tokenizer, "tokenizer.json")
    tokenizer = Tokenizer.from_file(file).compile()
    prompt = [int(token) for token in tokenizer.encode(args.prompt).ids]
    if not prompt or args.tokens < 2:
        parser.error("give a prompt, and ask for 2 tokens or more")
    context = webnn.create_context(backend=args.backend)
    model = webnn.load_onnx(args.model, context)
    ways = {
        "growing": with_growing_cache(model, prompt),
        "fixed": with_fixed_cache(context, model, prompt, size=len(prompt) + args.tokens),
    }
    for way in args.cache or ways:
        first = next(ways[way])  # It builds the graph and reads the prompt, so it is not timed.
        start = time.perf_counter()
        rest = list(itertools.islice(ways[way], args.tokens - 1))
        print(f"{way} cache, {len(rest) / (time.perf_counter() - start):.1f} tokens a second:")
        print(tokenizer.decode([*prompt, first, *rest]), end="\n\n")


if __name__ == "__main__":
    main()
