"""`Model.run` on inputs whose shapes keep changing, beside one ONNX Runtime session. Linux only.

An encoder gets batches of mixed sizes and lengths. A decoder gets a prompt, and then generates greedy tokens.
"""

import argparse
import functools
import multiprocessing
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from tabulate import tabulate
from timing import baseline_session, interleave, private_megabytes, relative_error, speed

import webnn_native as webnn

Run = Callable[[dict[str, Any]], dict[str, Any]]

THREADS, BATCHES, TOKENS, ROUNDS = 2, 120, 64, 9
# Each is a backend, and after a comma a precision.
CONTEXTS = ("auto", "tflite", "fastest", "fastest,int8")


def runner(kind: str, path: Path) -> Run:
    if kind != "baseline":
        backend, _, precision = kind.partition(",")
        options = {"backend": backend, "precision": precision or None, "device": "cpu", "threads": THREADS}
        return webnn.load(path, webnn.create_context(**options)).run
    session = baseline_session(path, THREADS)
    names = [output.name for output in session.get_outputs()]
    return lambda inputs: dict(zip(names, session.run(None, inputs)))


def batches() -> list[dict[str, Any]]:
    random = np.random.default_rng(0)
    ids = [random.integers(1000, 9000, (random.integers(1, 9), random.integers(8, 129))) for _ in range(BATCHES)]
    return [{"input_ids": x, "attention_mask": np.ones_like(x), "token_type_ids": np.zeros_like(x)} for x in ids]


def memory_after_batches(kind: str, path: Path) -> float:
    run = runner(kind, path)
    for batch in batches()[:40]:
        run(batch)
    return private_megabytes()


def encode(path: Path) -> list[list[object]]:
    runs = {kind: runner(kind, path) for kind in ("baseline", *CONTEXTS)}
    feeds = {kind: iter([batches()[0], *batches()]) for kind in runs}  # The first is the untimed call.
    times = interleave({kind: lambda kind=kind: runs[kind](next(feeds[kind])) for kind in runs}, BATCHES)
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        memory = dict(zip(runs, pool.starmap(memory_after_batches, [(kind, path) for kind in runs], chunksize=1)))
    rows = []
    for kind in CONTEXTS:
        error = max(relative_error(runs[kind](batch), runs["baseline"](batch)) for batch in batches()[::20])
        note = f"error {error:.0e}; private memory {memory[kind] / memory['baseline']:.2f} of the baseline's"
        rows.append([path.stem, f"{BATCHES} mixed batches, on {kind}", sum(times["baseline"]) / sum(times[kind]), note])
    return rows


def generate(run: Run, empty_cache: dict[str, Any]) -> list[int]:
    tokens, cache, seen = list(range(500, 516)), empty_cache, 0
    for _ in range(TOKENS):
        step = {
            "input_ids": np.array([tokens[seen:]]),
            "attention_mask": np.ones((1, len(tokens)), np.int64),
            "position_ids": np.arange(seen, len(tokens))[None],
        }
        results, seen = run(step | cache), len(tokens)
        cache = {name: results[name.replace("past_key_values", "present")] for name in cache}
        tokens.append(int(results["logits"][0, -1].argmax()))
    return tokens


def decode(path: Path) -> list[object]:
    declared = webnn.load_onnx(path).inputs
    empty = {
        name: np.zeros((1, found.shape[1], 0, found.shape[3]), found.data_type)
        for name, found in declared.items()
        if name.startswith("past_key_values")
    }
    runs = {kind: functools.partial(generate, runner(kind, path), empty) for kind in ("auto", "baseline")}
    times = interleave(runs, ROUNDS)
    note = "the same tokens" if runs["auto"]() == runs["baseline"]() else "OTHER TOKENS"
    return [path.stem, f"a prompt and {TOKENS} tokens, on auto", speed(times["auto"], times["baseline"]), note]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--encoder", action="append", type=Path, default=[], metavar="MODEL.onnx")
    parser.add_argument("--decoder", action="append", type=Path, default=[], metavar="MODEL.onnx")
    args = parser.parse_args()
    rows = [*(row for path in args.encoder for row in encode(path)), *map(decode, args.decoder)]
    print(tabulate(rows, ["model", "job", "speed", ""], "github", floatfmt=".2f"))


if __name__ == "__main__":
    main()
