"""The cost of crossing into a runtime: narrowing int64 against NumPy, and one tiny operator against a session."""

import statistics
import tempfile
from pathlib import Path

import numpy as np
from tabulate import tabulate
from timing import baseline_session, interleave, speed

import webnn_native as webnn
from webnn_native.ir.arrays import convert
from webnn_native.ir.graph import Value
from webnn_native.signature import Signature


def narrowing() -> list[list[object]]:
    values = np.random.default_rng(0).integers(-(2**31), 2**31, 16_000_000)

    def with_numpy() -> object:
        assert values.min() >= -(2**31) and values.max() < 2**31
        return values.astype(np.int32)

    # What `compute` does with an int64 array for an int32 input. A graph's first run has to allocate the target.
    signature = Signature({"x": Value(values.shape, "int32")}, {})
    contenders = {
        "peer": with_numpy,
        "ours": lambda: signature.read({"x": values}),
        "first": lambda: convert(values, "int32", "x"),
    }
    times = interleave(contenders, rounds=60)
    peer = "NumPy min, max, astype"
    return [
        row("narrow 16 million values", peer, times),
        row("the same, into new memory", peer, times | {"ours": times["first"]}),
    ]


def one_operator() -> list[object]:
    context = webnn.create_context(backend="onnxruntime", threads=2)
    builder = webnn.MLGraphBuilder(context)
    graph = builder.build({"y": builder.relu(builder.input("x", [4]))})
    with tempfile.TemporaryDirectory() as folder:
        graph.export(Path(folder, "relu.onnx"))
        baseline = baseline_session(Path(folder, "relu.onnx"), threads=2)
    inputs = {"x": np.ones(4, np.float32)}
    times = interleave(
        {"peer": lambda: baseline.run(None, inputs), "ours": lambda: context.compute(graph, inputs)},
        rounds=60,
        repeats=500,
    )
    return row("compute, one operator", "session.run", times)


def row(job: str, peer: str, times: dict[str, list[float]]) -> list[object]:
    return [job, peer, 1e6 * statistics.median(times["peer"]), speed(times["ours"], times["peer"])]


if __name__ == "__main__":
    print(tabulate([*narrowing(), one_operator()], ["job", "peer", "peer, µs", "speed"], floatfmt=".2f"))
