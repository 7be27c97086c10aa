"""Speed of models as their makers ship them, beside ONNX Runtime, on one length and on ever new lengths.

Each MODEL.onnx needs one set of inputs in MODEL.npz beside it. A speed is how many times as fast as ONNX Runtime.
"""

import argparse
import functools
import math
import statistics
import warnings
from pathlib import Path
from typing import Any

import numpy as np
from tabulate import tabulate
from timing import baseline_session, interleave, relative_error, speed

import webnn_native as webnn

SECONDS_A_TURN = 0.01


def longer(model: webnn.Model, inputs: dict[str, Any], more: int) -> dict[str, Any] | None:
    """The inputs with a longer last axis, wherever that is free. A vector named for lengths follows it."""
    grown = {}
    for name, array in inputs.items():
        if array.ndim > 1 and not isinstance(model.inputs[name].shape[-1], int):
            step = 32 if array.ndim == 4 else 1  # Images come in multiples of their networks' stride.
            grown[name] = np.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, more * step)], "wrap")
    lengths = {name: array + more for name, array in inputs.items() if name.endswith("lengths")}
    return inputs | grown | lengths if grown else None


def measure(path: Path, backend: str, threads: int, rounds: int) -> list[Any]:
    inputs = {n: a.astype(object) if a.dtype.kind == "U" else a for n, a in np.load(path.with_suffix(".npz")).items()}
    model = webnn.load(path, webnn.create_context(backend=backend, threads=threads))
    runs = {"ours": model.run, "baseline": functools.partial(baseline_session(path, threads).run, None)}
    model.warmup(inputs)
    calls = {name: functools.partial(run, inputs) for name, run in runs.items()}
    seconds = min(interleave({"baseline": calls["baseline"]}, 2)["baseline"])
    same = interleave(calls, rounds, repeats=math.ceil(SECONDS_A_TURN / seconds))
    is_whole = all("the whole model" in r.reason or r.backend in (None, "host") for r in model.placement)
    results = dict(zip(model.outputs, calls["baseline"]()))
    floats = {name: a for name, a in results.items() if isinstance(a, np.ndarray) and a.dtype.kind == "f" and a.any()}
    try:
        error = f"{relative_error(calls['ours'](), floats):.0e}" if floats else ""
    except ValueError:  # A model that samples gives another length at each run.
        error = "random"
    row = [path.stem, "whole" if is_whole else "translated", error, 1000 * statistics.median(same["baseline"])]
    row.append(speed(same["ours"], same["baseline"]))
    try:
        batches = [longer(model, inputs, more) for more in range(1, rounds + 2)]
        runs["baseline"](batches[-1])
    except Exception:  # It has no free axis, or takes only some lengths.
        return [*row, None]
    queues = {name: iter(batches) for name in runs}
    new = interleave({name: lambda name=name: runs[name](next(queues[name])) for name in runs}, rounds)
    return [*row, speed(new["ours"], new["baseline"])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path, metavar="MODEL.onnx")
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=20)
    args = parser.parse_args()
    warnings.simplefilter("ignore", webnn.FallbackWarning)
    rows = [measure(path, args.backend, args.threads, args.rounds) for path in args.models]
    print(
        tabulate(
            rows,
            ["model", "runs", "error", "baseline, ms", "speed", "on a new length"],
            floatfmt=("", "", "", ".3g", ".2f", ".2f"),
            disable_numparse=[2],
        )
    )


if __name__ == "__main__":
    main()
