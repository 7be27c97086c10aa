"""SmolLM2 beside llama.cpp and onnxruntime-genai: tokens a second, batches, speculation, the start, and quality.

Each side has a process of its own, and they take turns. Linux only. PEERS is a folder with smollm2-Q8_0.gguf,
smollm2-Q4_0.gguf, smollm2-Q4_K_M.gguf and onnxruntime-genai's export in genai-int4. llama.cpp's programs are on PATH.
"""

import argparse
import functools
import json
import multiprocessing
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import psutil
import safetensors.numpy
from tabulate import tabulate
from timing import interleave, speed

import webnn_native as webnn
from webnn_native.generate.tokenizer import read_tokenizer
from webnn_native.loading import local_path

THREADS, TOKENS, PROMPTS, SEQUENCES, JUDGED_TOKENS = 2, 64, (128, 1024), 16, 768
MAX_LENGTH = 2048
SPAWN = multiprocessing.get_context("spawn")
ENGLISH = " ".join(" ".join(topics.values()).split())[:20_000]

Generate = Callable[[list[int]], Iterator[int]]


def load(path: Path, precision: str, backend: str = "auto") -> Any:
    return webnn.load(path, webnn.create_context(backend=backend, device="cpu", precision=precision, threads=THREADS))


def ours(*options: Any) -> Generate:
    decoder = webnn.Decoder(load(*options), max_length=MAX_LENGTH)

    def generate(prompt: list[int]) -> Iterator[int]:
        decoder.reset()
        return decoder.generate(prompt, max_new_tokens=MAX_LENGTH)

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
    """Tokens a second for the prompt and after it, and the resident megabytes."""
    generate, start = started(*contender), time.perf_counter()
    tokens = generate(prompt)
    next(tokens)
    read = time.perf_counter()
    for _ in range(TOKENS):
        next(tokens)
    end = time.perf_counter()
    time.sleep(0.2)  # Until its threads have stopped spinning.
    return len(prompt) / (read - start), TOKENS / (end - read), psutil.Process().memory_info().rss / 2**20


def output_of(*command: object) -> str:
    return subprocess.run(list(map(str, command)), capture_output=True, check=True, text=True, input="").stdout


def llama_bench(prompt: list[int], gguf: Path) -> tuple[float, float, float | None]:
    def rate(*arguments: object) -> float:
        return json.loads(output_of("llama-bench", "-m", gguf, "-t", THREADS, "-r", 1, "-o", "json", *arguments))[0][
            "avg_ts"
        ]

    return rate("-p", len(prompt), "-n", 0), rate("-p", 0, "-n", TOKENS, "-d", len(prompt)), None


def one_sequence(args: argparse.Namespace, tokenizer: Any) -> None:
    q8, q4, int4 = (args.peers / name for name in ("smollm2-Q8_0.gguf", "smollm2-Q4_0.gguf", "genai-int4"))
    pairs = {
        "int8, over llama.cpp's Q8_0": ((args.model, "int8"), (llama_bench, q8)),
        "Q4_0 with int8 activations, over llama.cpp": ((q4, "int8"), (llama_bench, q4)),
        "Q4_0 with float activations, over llama.cpp": ((q4, "exact"), (llama_bench, q4)),
        "onnxruntime-genai's int4, over it": ((int4, "exact"), (measure, genai, int4)),
    }
    text, rows = tokenizer.encode(ENGLISH), []
    for name, (options, (measure_peer, *peer)) in pairs.items():
        with ProcessPoolExecutor(1, SPAWN) as own, ProcessPoolExecutor(1, SPAWN) as other:
            for length in PROMPTS:
                turns = []
                for _ in range(args.rounds + 1):
                    mine = own.submit(measure, text[:length], ours, *options, args.backend).result()
                    turns.append((mine, other.submit(measure_peer, text[:length], *peer).result()))
                del turns[0]  # It has the builds.
                rows.append(row := [name, length])
                for figure in (1, 0):
                    row.append(statistics.median(mine[figure] for mine, _ in turns))
                    row.append(statistics.median(mine[figure] / theirs[figure] for mine, theirs in turns))
                row += turns[-1][0][2], turns[-1][1][2]
    headers = ["", "prompt", "tokens/s", "ratio", "prompt tokens/s", "ratio", "MB", "peer's MB"]
    print(tabulate(rows, headers, floatfmt=".2f"))


def batch(args: argparse.Namespace, tokenizer: Any) -> None:
    """After the first call the prompts are in the cache, so later ones time the new tokens alone, as the peer does."""
    model, text = webnn.LanguageModel(load(args.model, "int8", args.backend)), tokenizer.encode(ENGLISH)
    pieces = [tokenizer.bytes_of(token, None).decode(errors="ignore") for token in text]
    prompts = ["".join(pieces[start : start + 128]) for start in range(0, 128 * SEQUENCES, 128)]
    options = "-c", 4096, "-npp", 128, "-ntg", TOKENS, "-npl", SEQUENCES, "-t", THREADS, "--output-format", "jsonl"
    turns = []
    for _ in range(args.rounds + 1):
        start = time.perf_counter()
        texts = model.generate_batch(prompts, max_new_tokens=TOKENS, temperature=0, speculate=False)
        rate = sum(len(tokenizer.encode(new)) for new in texts) / (time.perf_counter() - start)
        printed = output_of("llama-batched-bench", "-m", args.peers / "smollm2-Q8_0.gguf", *options)
        turns.append((rate, rate / json.loads(printed[printed.index("{") :])["speed_tg"]))
    print("{} sequences at int8: {:.0f} tokens/s, {:.2f} of llama.cpp's".format(SEQUENCES, *np.median(turns[1:], 0)))


def speculation(args: argparse.Namespace, tokenizer: Any) -> None:
    model = webnn.LanguageModel(load(args.model, "int8", args.backend))
    passage = ENGLISH[:500]
    prompts = {
        "text that repeats its prompt": f"{passage}\n\nOnce more:\n\n{passage[:40]}",
        "other text": [{"role": "user", "content": "Why is the sky blue?"}],
    }
    for name, prompt in prompts.items():
        generate = functools.partial(model.generate, prompt, max_new_tokens=TOKENS, temperature=0)
        contenders = {str(flag): functools.partial(generate, speculate=flag) for flag in (True, False)}
        print(f"Speculation on {name}: {speed(*interleave(contenders, 3 * args.rounds).values()):.2f}")


def warm_start(args: argparse.Namespace, tokenizer: Any) -> None:
    with tempfile.TemporaryDirectory() as cache:
        own = sys.executable, "-m", "webnn_native", "generate", args.model, "Hello", "--raw", "--max-new-tokens", 1
        peer = "llama-completion", "-m", args.peers / "smollm2-Q8_0.gguf", "-p", "Hello", "-n", 1, "-no-cnv"
        contenders = {
            "ours": lambda: output_of(*own, "--precision", "int8", "--threads", THREADS, "--cache-dir", cache),
            "peer": lambda: output_of(*peer, "-t", THREADS),
        }
        mine, theirs = interleave(contenders, args.rounds).values()
    print(
        f"A warm start to the first token: {statistics.median(mine):.2f} s, {speed(theirs, mine):.1f} times llama.cpp's"
    )


def quality(args: argparse.Namespace, tokenizer: Any) -> None:
    def log_probabilities(path: Path, precision: str) -> np.ndarray:
        decoder = webnn.Decoder(load(path, precision, args.backend), max_length=MAX_LENGTH)
        logits = np.stack([decoder.feed([token]).copy() for token in tokenizer.encode(ENGLISH)[:JUDGED_TOKENS]])
        logits -= logits.max(1, keepdims=True)
        return logits - np.log(np.exp(logits).sum(1, keepdims=True))

    forms = {precision: (args.model, precision) for precision in ("int8", "int4")}
    forms |= {kind: (args.peers / f"smollm2-{kind}.gguf", "int8") for kind in ("Q8_0", "Q4_0")}
    forms |= {"Q4_K_M": (args.peers / "smollm2-Q4_K_M.gguf", "exact"), "genai": (args.peers / "genai-int4", "exact")}
    exact, rows = log_probabilities(args.model, "exact"), []
    for name, options in forms.items():
        found = log_probabilities(*options)
        rows.append(
            [name, (np.exp(exact) * (exact - found)).sum(1).mean(), np.mean(found.argmax(1) == exact.argmax(1))]
        )
    print(tabulate(rows, ["", "KL divergence", "same top token"], floatfmt=".3f"))


def write_random_llama(folder: Path, scale: int, layers: int) -> int:
    """SmolLM2's shape, `scale` times as wide. It gives the number of parameters."""
    width, inner, keys, vocabulary = 576 * scale, 1536 * scale, 192 * scale, 49152
    layer = {"input_layernorm": [width], "post_attention_layernorm": [width], "mlp.down_proj": [width, inner]}
    layer |= {f"mlp.{name}_proj": [inner, width] for name in ("gate", "up")}
    layer |= {f"self_attn.{name}_proj": [width if name in "qo" else keys, width] for name in "qkvo"}
    shapes = {f"layers.{index}.{name}": shape for index in range(layers) for name, shape in layer.items()}
    shapes |= {"embed_tokens": [vocabulary, width], "norm": [width]}
    noise = np.random.default_rng(0).normal(0, 0.02, 1_000_003).astype(np.float16)
    weights = {f"model.{name}.weight": np.resize(np.roll(noise, n), s) for n, (name, s) in enumerate(shapes.items())}
    safetensors.numpy.save_file(weights, folder / "model.safetensors")
    config = {
        "model_type": "llama", "vocab_size": vocabulary, "hidden_size": width, "intermediate_size": inner,
        "num_hidden_layers": layers, "num_attention_heads": 9 * scale, "num_key_value_heads": 3 * scale,
        "tie_word_embeddings": True,
    }  # fmt: skip
    (folder / "config.json").write_text(json.dumps(config))
    return sum(weight.size for weight in weights.values())


def cold_start(*options: Any) -> list[float]:
    start = time.perf_counter()
    started(ours, *options)
    seconds, (_, rate, megabytes) = time.perf_counter() - start, measure(list(range(128)), ours, *options)
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return [seconds, 1000 / rate, megabytes or 0, int(status["VmHWM"].split()[0]) / 1024]


def scaling(args: argparse.Namespace, tokenizer: Any) -> None:
    rows = []
    for size in ((1, 30), (3, 40)):
        with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, SPAWN) as pool:
            count = write_random_llama(Path(folder), *size)
            rows.append([count / 1e6, *pool.submit(cold_start, Path(folder), "int8", args.backend).result()])
    print(tabulate(rows, ["million parameters", "cold start, s", "ms a token", "MB", "peak MB"], floatfmt=".1f"))


def main() -> None:
    parts = {part.__name__: part for part in (one_sequence, batch, speculation, warm_start, quality, scaling)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", type=Path)
    parser.add_argument("--model", type=local_path, default="hf://HuggingFaceTB/SmolLM2-135M-Instruct/config.json")
    parser.add_argument("--only", choices=parts, action="append")
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    for name in args.only or parts:
        parts[name](args, read_tokenizer(args.model / "tokenizer.json"))


if __name__ == "__main__":
    main()
