"""What `"fastest"` picks while another process takes a core in bursts, beside each backend's time on a quiet machine.

Each MODEL.onnx needs one set of inputs in MODEL.npz beside it.
"""

import argparse
import collections
import functools
import multiprocessing
import random
import statistics
import time
from pathlib import Path

import numpy as np
from tabulate import tabulate
from timing import interleave, speed

import webnn_native as webnn

BACKENDS = ("onnxruntime", "tflite", "openvino")


def take_a_core_in_bursts() -> None:
    lengths = random.Random(0)
    while True:
        end = time.perf_counter() + lengths.uniform(0.05, 1)
        while time.perf_counter() < end:
            pass
        time.sleep(lengths.uniform(0.05, 1))


def measure(path: Path, races: int) -> list[list[object]]:
    inputs = dict(np.load(path.with_suffix(".npz")))
    contexts = {name: webnn.create_context(backend=name, device="cpu", threads=2) for name in (*BACKENDS, "fastest")}
    models = {name: webnn.load(path, context) for name, context in contexts.items()}
    runs = {n: functools.partial(contexts[n].compute, models[n].build(inputs=inputs), inputs) for n in BACKENDS}
    times = interleave(runs, 20, 2)
    best = min(times.values(), key=statistics.median)
    busy = multiprocessing.get_context("spawn").Process(target=take_a_core_in_bursts, daemon=True)
    busy.start()
    placements = (models["fastest"].build(inputs=inputs).placement for _ in range(races))
    picks = collections.Counter(statistics.mode(r.backend for r in placement if r.backend) for placement in placements)
    busy.kill()
    return [[path.stem, name, speed(best, times[name]), picks[name]] for name in BACKENDS]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path, metavar="MODEL.onnx")
    parser.add_argument("--races", type=int, default=20)
    args = parser.parse_args()
    rows = [row for path in args.models for row in measure(path, args.races)]
    print(tabulate(rows, ["model", "backend", "quiet time, over the best", "picked"], "github", floatfmt=".2f"))


if __name__ == "__main__":
    main()
