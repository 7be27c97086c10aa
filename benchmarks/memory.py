"""Private memory (`RssAnon`) with 512 MB of weights, and over many builds and runs. Linux only.

Each case has a process of its own, which has already run a small graph, so the runtime's import is not counted.
"""

import argparse
import functools
import multiprocessing
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import psutil
from tabulate import tabulate
from timing import interleave, private_megabytes, speed

import webnn_native as webnn
from webnn_native.tools.memory import PeakMemory

MEGABYTES, SIDE, LAYERS = 512, 2048, 32
TABLE = (LAYERS * SIDE, SIDE)


def chain(context: webnn.MLContext, weights: list[np.ndarray] | list[webnn.ExternalData]) -> Callable[[], object]:
    builder = webnn.MLGraphBuilder(context)
    x = builder.input("x", [1, weights[0].shape[0]])
    inputs = {"x": np.ones(x.shape, np.float32)}
    for weight in weights:
        x = builder.tanh(x @ builder.constant(weight))
    run = functools.partial(context.compute, builder.build({"y": x}), inputs)
    run()
    return run


def warm_context(backend: str, cache_dir: Path | None = None) -> webnn.MLContext:
    context = webnn.create_context(backend=backend, device="cpu", threads=2, cache_dir=cache_dir)
    chain(context, [np.ones((8, 8), np.float32)])
    return context


def gather(backend: str, path: Path, mapped: bool) -> str:
    context = warm_context(backend)
    table = webnn.ExternalData(path, TABLE, "float32") if mapped else np.ones(TABLE, np.float32)
    with PeakMemory() as memory:
        builder = webnn.MLGraphBuilder(context)
        graph = builder.build(
            {"y": builder.gather(builder.constant(table, copy=False), builder.input("i", [64], "int64"))}
        )
        context.compute(graph, {"i": np.arange(64) * 1000})
    return f"peak {memory.added / 2**20 / MEGABYTES:.3f} of the weights"


def matmuls(backend: str, path: Path) -> str:
    context = warm_context(backend, path.with_name("cache"))
    weights = [webnn.ExternalData(path, (SIDE, SIDE), "float32", 4 * SIDE * SIDE * n) for n in range(LAYERS)]
    with PeakMemory() as memory:
        cached = chain(context, weights)
    times = interleave({"cached": cached, "plain": chain(warm_context(backend), weights)}, rounds=30)
    return f"peak {memory.added / 2**20 / MEGABYTES:.2f} of the weights; {speed(*times.values()):.2f} of uncached speed"


def endurance(backend: str, path: Path) -> str:
    tempfile.tempdir = tempfile.mkdtemp(dir=path.parent)
    context, process = warm_context(backend), psutil.Process()

    def after(builds: int) -> np.ndarray:
        for index in range(builds):
            run = chain(context, [np.full((64, 64), index, np.float32)])
            for _ in range(100):
                run()
        return np.array([private_megabytes(), process.num_fds(), len(list(Path(tempfile.gettempdir()).iterdir()))])

    start = after(100)
    return "{:+.1f} MB, {:+.0f} descriptors, {:+.0f} temporary files".format(*after(1000) - start)


CASES = {
    "gather from a mapped table": functools.partial(gather, mapped=True),
    "gather from a borrowed table": functools.partial(gather, mapped=False),
    "matmuls, filling the cache": matmuls,
    "matmuls, in the next process": matmuls,
    "1,000 builds and 100,000 runs": endurance,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", action="append", help="onnxruntime and tflite by default")
    backends = parser.parse_args().backend or ["onnxruntime", "tflite"]
    with (
        tempfile.TemporaryDirectory() as folder,
        multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool,
    ):
        path = Path(folder, "weights.bin")
        (np.random.default_rng(0).standard_normal(TABLE, np.float32) / SIDE**0.5).tofile(path)
        rows = [(name, *(pool.apply(case, (backend, path)) for backend in backends)) for name, case in CASES.items()]
    print(tabulate(rows, ["case", *backends], "github"))


if __name__ == "__main__":
    main()
