"""What building costs: from a file to the first answer beside ONNX Runtime, and how our passes scale.

Each MODEL.onnx needs one set of inputs in MODEL.npz beside it.
"""

import argparse
import functools
import statistics
import tempfile
from pathlib import Path

import numpy as np
from tabulate import tabulate
from timing import baseline_session, interleave, speed

import webnn_native as webnn


def first_answer(path: Path) -> list[object]:
    inputs, context = dict(np.load(path.with_suffix(".npz"))), webnn.create_context(backend="onnxruntime", threads=2)
    runs = {
        "ours": lambda: webnn.load_onnx(path, context).run(inputs),
        "baseline": lambda: baseline_session(path, threads=2).run(None, inputs),
    }
    times = interleave(runs, rounds=5)
    return [f"first answer, {path.stem}", "baseline", statistics.median(times["baseline"]), 1 / speed(*times.values())]


def chain(operators: int, backend: str) -> webnn.MLGraph:
    b = webnn.MLGraphBuilder(webnn.create_context(backend=backend, threads=2))
    x, random = b.input("x", [1, 4, 6, 6]), np.random.default_rng(0)
    for _ in range(operators // 10):
        y = b.relu(b.conv2d(x, b.constant(random.standard_normal((4, 4, 1, 1)))))
        y = b.transpose(y * b.sigmoid(y), permutation=[0, 1, 3, 2])
        x = b.softmax(b.reshape(b.reshape(y + x, [4, 36]), x.shape), 3) - 0.5
    return b.build({"y": x})


def scaling(target: str) -> list[object]:
    """To a backend, or to a file. Exporting leaves the runtime's own compiler out."""

    def compile(operators: int) -> object:
        if not target.startswith("."):
            return chain(operators, target)
        with tempfile.TemporaryDirectory() as folder:
            return chain(operators, "reference").export(Path(folder, f"chain{target}"))

    times = interleave({str(n): functools.partial(compile, n) for n in (50_000, 5_000)}, rounds=3)
    return [f"50,000 operators to {target}", "5,000", statistics.median(times["5000"]), 1 / speed(*times.values())]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", type=Path, metavar="MODEL.onnx")
    rows = [
        *map(first_answer, parser.parse_args().models),
        *map(scaling, ("onnxruntime", "tflite", ".onnx", ".tflite")),
    ]
    print(tabulate(rows, ["job", "peer", "peer, s", "times as long"], "github", floatfmt=".2f"))


if __name__ == "__main__":
    main()
