"""How a loop that appends to a sequence scales, and how many threads a long chain of host steps makes."""

import functools
import gc
import statistics
import warnings
from typing import Any

import numpy as np
import onnx.parser
import psutil
from tabulate import tabulate
from timing import baseline_session, interleave, speed

import webnn_native as webnn

APPENDING = """(int64 n, float[16] x) => (float[t, 16] y) <bool yes = {1}> {
    none = SequenceEmpty<dtype=1>()
    all = Loop(n, yes, none) <body = step (int64 i, bool go, seq(float[]) rows) => (bool on, seq(float[]) more) {
        on = Identity(go) factor = Cast<to=1>(i) row = Mul(x, factor) more = SequenceInsert(rows, row) }>
    y = ConcatFromSequence<axis=0, new_axis=1>(all) }"""


def parsed(graph: str) -> bytes:
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 20]> model {graph}').SerializeToString()


def appending(backend: str, steps: int) -> list[Any]:
    inputs = {"n": np.array(steps), "x": np.ones(16, np.float32)}
    ours = functools.partial(
        webnn.load(parsed(APPENDING), webnn.create_context(backend=backend, threads=2)).run, inputs
    )
    theirs = functools.partial(baseline_session(parsed(APPENDING), 2).run, None, inputs)
    np.testing.assert_array_equal(ours()["y"], theirs()[0])
    times = interleave({"ours": ours, "baseline": theirs}, rounds=7)
    return [backend, steps, 1e6 * statistics.median(times["ours"]) / steps, speed(times["ours"], times["baseline"])]


def threads_added(backend: str, steps: int = 300) -> list[Any]:
    nodes = " ".join(
        f"m{i} = Greater(x{i}, low) k{i} = Compress(x{i}, m{i}) x{i + 1} = Neg(k{i})" for i in range(steps)
    )
    source = parsed(f"(float[n] x0) => (float[m] x{steps}) <float low = {{-9}}> {{ {nodes} }}")
    gc.collect()  # Earlier models have threads too.
    before = psutil.Process().num_threads()
    model = webnn.load(source, webnn.create_context(backend=backend, threads=8))
    model.run({"x0": np.ones(5)})
    return [backend, steps, psutil.Process().num_threads() - before]


def main() -> None:
    warnings.simplefilter("ignore", webnn.FallbackWarning)
    rows = [appending(backend, steps) for backend in ("auto", "tflite") for steps in (300, 3000, 10_000)]
    print(tabulate(rows, ["backend", "steps", "µs a step", "speed"], "github", floatfmt=".2f"), end="\n\n")
    print(tabulate(map(threads_added, ("auto", "tflite")), ["backend", "host steps", "threads added, of 8"], "github"))


if __name__ == "__main__":
    main()
