"""`Decoder` beside a loop over ONNX Runtime, llama.cpp and onnxruntime-genai. Linux only.

Each reads a prompt and then makes greedy tokens, in a process of its own, and they take turns. A row is left out
unless its peer's file is given.
"""

import argparse
import functools
import json
import multiprocessing
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from tabulate import tabulate
from timing import baseline_session

THREADS, TOKENS, PROMPTS = 2, 64, (128, 1024)
MAX_LENGTH = 2048

Generate = Callable[[list[int]], Iterator[int]]


@functools.cache
def decoder(path: Path, backend: str, precision: str) -> Any:
    import webnn_native as webnn

    context = webnn.create_context(backend=backend, device="cpu", precision=precision, threads=THREADS)
    return webnn.Decoder(webnn.load(path, context), max_length=MAX_LENGTH)


def ours(path: Path, backend: str, precision: str) -> Generate:
    def generate(prompt: list[int]) -> Iterator[int]:
        decoder(path, backend, precision).reset()
        return decoder(path, backend, precision).generate(prompt, max_new_tokens=MAX_LENGTH)

    return generate


def baseline_loop(path: Path) -> Generate:
    session = baseline_session(path, THREADS)
    inputs, outputs = {found.name: found.shape for found in session.get_inputs()}, session.get_outputs()

    def generate(new: list[int]) -> Iterator[int]:
        past = 0
        cache = {name: np.zeros((1, s[1], 0, s[3]), np.float32) for name, s in inputs.items() if len(s) == 4}
        while True:
            total = past + len(new)
            made = {"input_ids": [new], "attention_mask": [[1] * total], "position_ids": [range(past, total)]}
            feeds = {name: np.array(made[name], np.int64) for name in inputs if name in made} | cache
            results = dict(zip((output.name for output in outputs), session.run(None, feeds)))
            cache = {name: results[name.replace("past_key_values", "present")] for name in cache}
            past, new = total, [int(results["logits"][0, -1].argmax())]
            yield new[0]

    return generate


def genai(folder: Path) -> Generate:
    import onnxruntime_genai as og

    config = og.Config(str(folder))
    config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": THREADS}}}}))
    model = og.Model(config)

    def generate(prompt: list[int]) -> Iterator[int]:
        parameters = og.GeneratorParams(model)
        parameters.set_search_options(max_length=MAX_LENGTH, min_length=len(prompt) + TOKENS + 2, do_sample=False)
        generator = og.Generator(model, parameters)
        generator.append_tokens(prompt)
        while True:
            generator.generate_next_token()
            yield int(generator.get_next_tokens()[0])

    return generate


@functools.cache
def started(make: Callable[..., Generate], *arguments: object) -> Generate:
    return make(*arguments)


def measure(prompt: list[int], *contender: Any) -> tuple[float, float, float | None]:
    """Tokens a second for the prompt and after it, and the resident megabytes, with mapped weights counted once."""
    generate, start = started(*contender), time.perf_counter()
    tokens = generate(prompt)
    next(tokens)
    read = time.perf_counter()
    for _ in range(TOKENS):
        next(tokens)
    end = time.perf_counter()
    time.sleep(0.2)  # Until its threads have stopped spinning.
    return len(prompt) / (read - start), TOKENS / (end - read), psutil.Process().memory_full_info().pss / 2**20


def llama_bench(prompt: list[int], program: str, gguf: Path) -> tuple[float, float, float | None]:
    def rate(*arguments: object) -> float:
        command = [program, "-m", gguf, "-t", THREADS, "-r", 1, "-o", "json", *arguments]
        return json.loads(subprocess.run(list(map(str, command)), capture_output=True, check=True).stdout)[0]["avg_ts"]

    return rate("-p", len(prompt), "-n", 0), rate("-p", 0, "-n", TOKENS, "-d", len(prompt)), None


def next_tokens(text: list[int], *options: Any) -> list[int]:
    """The likeliest token after each one of a text."""
    decoder(*options).reset()
    return [int(decoder(*options).feed([token]).argmax()) for token in text]


def winner(*options: Any) -> str:
    return statistics.mode(record.backend for record in decoder(*options).placement if record.backend)


def compare(name: str, options: tuple[Any, ...], peer: tuple[Any, ...], text: list[int], rounds: int) -> Iterator[list]:
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn) as own, ProcessPoolExecutor(1, spawn) as other:
        for length in PROMPTS:
            prompt = np.resize(text, length).tolist()
            turns = []
            for _ in range(rounds + 1):
                mine = own.submit(measure, prompt, ours, *options).result()
                turns.append((mine, other.submit(peer[0], prompt, *peer[1:]).result()))
            del turns[0]  # It has the builds.
            row = [name, own.submit(winner, *options).result(), length]
            for figure in (1, 0):
                row.append(statistics.median(mine[figure] for mine, _ in turns))
                row.append(statistics.median(mine[figure] / theirs[figure] for mine, theirs in turns))
            yield [*row, turns[-1][0][2], turns[-1][1][2]]


def main() -> None:
    from tokenizers import Tokenizer

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="SmolLM2 in float32, from PyTorch's exporter")
    parser.add_argument("tokenizer", type=Path, help="its tokenizer.json")
    parser.add_argument("--gguf", type=Path, help="the model in Q8_0, for llama.cpp")
    parser.add_argument("--llama-bench", default="llama-bench", help="the program")
    parser.add_argument("--genai", type=Path, help="the folder of onnxruntime-genai's int4 export")
    parser.add_argument("--no-exact", action="store_true", help="leave out the rows against ONNX Runtime")
    parser.add_argument("--backend", default="fastest")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    # English that is always at hand.
    english = (Path(__file__).parent.parent / "LICENSE").read_text()
    text = [int(token) for token in Tokenizer.from_file(str(args.tokenizer)).compile().encode(english).ids]

    exact, int8 = ((args.model, args.backend, precision) for precision in ("exact", "int8"))
    pairs = {} if args.no_exact else {"exact, over ONNX Runtime": (exact, (measure, baseline_loop, args.model))}
    if args.gguf:
        pairs["int8, over llama.cpp Q8_0"] = int8, (llama_bench, args.llama_bench, args.gguf)
    if args.genai:
        own = (args.genai / "model.onnx", args.backend, "exact")
        pairs["int4 file, over onnxruntime-genai"] = own, (measure, genai, args.genai)
    rows = [row for name, pair in pairs.items() for row in compare(name, *pair, text, args.rounds)]
    headers = ["", "backend", "prompt", "tokens/s", "ratio", "prompt tokens/s", "ratio", "MB", "peer's MB"]
    print(tabulate(rows, headers, floatfmt=".2f"))
    if args.gguf:
        same = np.equal(next_tokens(text, args.model, "onnxruntime", "exact"), next_tokens(text, *int8))
        print(f"\nAt int8 the next token is the exact one's after {same.mean():.1%} of {len(text)} tokens of English.")


if __name__ == "__main__":
    main()
