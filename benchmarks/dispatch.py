"""A chain of graphs on the GPU: `dispatch`, whose tensors stay there, beside `compute`, which copies at each step."""

import argparse
import statistics

import numpy as np
from tabulate import tabulate
from timing import interleave, speed

import webnn_native as webnn


def measure(backend: str, size: int, steps: int, rounds: int) -> list[object]:
    context = webnn.create_context(backend=backend, device="gpu", fallback=False)
    builder = webnn.MLGraphBuilder(context)
    graph = builder.build({"y": builder.tanh(builder.input("x", [size, size]))})
    start = np.random.default_rng(0).standard_normal((size, size), np.float32)
    tensors = [context.create_tensor(start.shape, "float32", readable=True, writable=True) for _ in range(2)]

    def with_tensors() -> np.ndarray:
        context.write_tensor(tensors[0], start)
        for step in range(steps):
            context.dispatch(graph, {"x": tensors[step % 2]}, {"y": tensors[1 - step % 2]})
        return context.read_tensor(tensors[steps % 2])

    def with_arrays() -> np.ndarray:
        x = start
        for _ in range(steps):
            x = context.compute(graph, {"x": x})["y"]
        return x

    np.testing.assert_array_equal(with_tensors(), with_arrays())
    times = interleave({"dispatch": with_tensors, "compute": with_arrays}, rounds)
    return [backend, 1000 * statistics.median(times["dispatch"]), speed(times["dispatch"], times["compute"])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backends", nargs="+", metavar="BACKEND")
    parser.add_argument("--size", type=int, default=1024, help="the side of the square tensor")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--rounds", type=int, default=30)
    args = parser.parse_args()
    rows = [measure(backend, args.size, args.steps, args.rounds) for backend in args.backends]
    print(tabulate(rows, ["backend", "ms a chain", "speed over compute"], floatfmt=".2f"))


if __name__ == "__main__":
    main()
