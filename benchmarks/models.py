"""Speed and error of whole models against stock ONNX Runtime on the original file.

Each MODEL.onnx needs one set of inputs in MODEL.npz beside it.
"""

import argparse
import functools
import statistics
from pathlib import Path

import numpy as np
from tabulate import tabulate
from timing import interleave, relative_error, speed, stock_session

import webnn_native as webnn


def measure(path: Path, context: webnn.MLContext, threads: int, rounds: int) -> list[object]:
    inputs = dict(np.load(path.with_suffix(".npz")))
    stock = stock_session(path, threads)
    expected = dict(zip((output.name for output in stock.get_outputs()), stock.run(None, inputs)))
    model = webnn.load_onnx(path, context)
    fixed = functools.partial(context.compute, model.build(inputs=inputs), inputs)
    times = interleave(
        {"stock": lambda: stock.run(None, inputs), "run": lambda: model.run(inputs), "fixed": fixed}, rounds
    )
    error = max(relative_error(model.run(inputs), expected), relative_error(fixed(), expected))
    speeds = [speed(times[name], times["stock"]) for name in ("run", "fixed")]
    return [path.stem, 1000 * statistics.median(times["stock"]), *speeds, error]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path, metavar="MODEL.onnx")
    parser.add_argument("--backend", default="onnxruntime")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--fallback", action="store_true")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=60)
    args = parser.parse_args()
    context = webnn.create_context(
        backend=args.backend, device=args.device, threads=args.threads, fallback=args.fallback
    )
    rows = [measure(path, context, args.threads, args.rounds) for path in args.models]
    headers = ["model", "stock, ms", "speed of Model.run", "speed at fixed shapes", "error"]
    print(tabulate(rows, headers, floatfmt=["", ".1f", ".2f", ".2f", ".1e"]))


if __name__ == "__main__":
    main()
