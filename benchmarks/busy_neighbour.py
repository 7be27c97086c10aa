"""How often `compare` cries wolf, and how often it catches 30% more work, beside a busy neighbour.

    python benchmarks/busy_neighbour.py

There are five pairs of a model and a backend. A round runs `bench` for each, in a new process, on the model and on one
with 13 layers for 10. During each run the neighbour is idle, computes, streams through memory, or comes and goes, as a
seeded draw decides. A model's result is compared with that of its next round, and with that of the larger model.
No round starts that would end after --seconds.
"""

import argparse
import collections
import contextlib
import io
import itertools
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import webnn_native as webnn
from webnn_native.cli import main as command

NEIGHBOURS = {
    "idle": "time.sleep(1)",
    "computing": "small @ small",
    "streaming": "large += 1",
    "in bursts": "[small @ small for _ in range(random.randrange(30_000))]; time.sleep(random.random() / 3)",
}
SETUP = "import random, time, numpy as np; small, large = np.ones((48, 48)), np.ones(1 << 24)\nwhile True: "
SHAPES = {"matmuls": (64, 384), "convolutions": (1, 32, 40, 40), "one row": (1, 768)}


def save_model(path: Path, kind: str, layers: int) -> None:
    b, draw = webnn.MLGraphBuilder(webnn.create_context(backend="reference")), np.random.default_rng(0)
    x, width = b.input("x", SHAPES[kind]), SHAPES[kind][1]
    for _ in range(layers):
        shape = (width, width, 3, 3) if kind == "convolutions" else (width, width)
        weights = b.constant((draw.standard_normal(shape) * (2 / np.prod(shape[1:])) ** 0.5).astype(np.float32))
        x = b.relu(b.conv2d(x, weights, padding=[1] * 4) if kind == "convolutions" else x @ weights)
    b.build({"y": x}).export(path)


def bench(model: Path, backend: str, neighbour: str, saved: Path) -> None:
    with subprocess.Popen([sys.executable, "-c", SETUP + NEIGHBOURS[neighbour]]) as process:
        try:
            arguments = ["bench", model, "--backend", backend, "--device", "cpu", "--no-cache", "--json", saved]
            subprocess.run([sys.executable, "-m", "webnn_native", *arguments], check=True, stdout=subprocess.DEVNULL)
        finally:
            process.kill()


def says(old: Path, new: Path) -> str:
    with contextlib.redirect_stdout(io.StringIO()) as text:
        command(["compare", str(old), str(new)])
    return text.getvalue()


def median(saved: Path) -> float:
    return json.loads(saved.read_text())["results"][0]["median"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--seconds", type=float, default=230)
    parser.add_argument("--backend", action="append", help="repeatable; onnxruntime and tflite by default")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep", type=Path, help="a folder for the models and results")
    args = parser.parse_args()
    started, draw, rounds = time.monotonic(), random.Random(args.seed), 0
    cases = list(zip(range(5), itertools.cycle(args.backend or ["onnxruntime", "tflite"]), itertools.cycle(SHAPES)))
    with tempfile.TemporaryDirectory() as temporary:
        folder = args.keep or Path(temporary)
        for kind, layers in itertools.product(SHAPES, (10, 13)):
            save_model(folder / f"{kind} {layers}.onnx", kind, layers)
        while rounds < 2 or (rounds < args.rounds and (time.monotonic() - started) * (1 + 1 / rounds) < args.seconds):
            for (case, backend, kind), layers in itertools.product(cases, (10, 13)):
                saved = folder / f"{case} {layers} {rounds}.json"
                bench(folder / f"{kind} {layers}.onnx", backend, draw.choice(list(NEIGHBOURS)), saved)
            rounds += 1
        counts = collections.Counter[str]()
        for (case, backend, kind), turn in itertools.product(cases, range(rounds)):
            names = (10, turn), (10, (turn + 1) % rounds), (13, turn)
            old, same, more = (folder / f"{case} {layers} {at}.json" for layers, at in names)
            alarm, catch = "REGRESSION" in says(old, same), ": slower: " in says(old, more)
            print(f"{backend}, {kind}: {'FALSE ALARM, ' * alarm}{'caught' if catch else 'MISSED'}")
            counts.update({"compare alarms": alarm, "compare catches": catch})
            counts["plain medians alarms"] += median(same) > 1.15 * median(old)
            counts["plain medians catches"] += median(more) > 1.15 * median(old)
    for way in ("compare", "plain medians"):
        alarms, catches = counts[f"{way} alarms"], counts[f"{way} catches"]
        print(f"{way}, of {rounds * len(cases)}: {alarms:d} false alarms, {catches:d} caught")


if __name__ == "__main__":
    main()
