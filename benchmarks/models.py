"""Speed and error of whole models, beside ONNX Runtime and OpenVINO on the original file.

Each MODEL.onnx needs one set of inputs in MODEL.npz beside it. A speed is how many times as fast as ONNX Runtime.
"""

import argparse
import functools
import statistics
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from tabulate import tabulate
from timing import baseline_session, interleave, relative_error, speed

import webnn_native as webnn


def on_openvino(path: Path, inputs: dict[str, Any], threads: int) -> Callable[[], object]:
    """At the shapes of the inputs, as ours are built, and in float32, which it would otherwise leave for bfloat16."""
    sys.modules.setdefault("openvino_telemetry", None)  # Its import reports usage unless this is missing.
    import openvino

    core = openvino.Core()
    model = core.read_model(path)
    model.reshape({name: array.shape for name, array in inputs.items()})
    config = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads, "PERFORMANCE_HINT": "LATENCY"}
    config["ENABLE_CPU_PINNING"] = False  # It would pin the thread that all the others run on too.
    return functools.partial(core.compile_model(model, "CPU", config).create_infer_request().infer, inputs)


def measure(path: Path, args: argparse.Namespace) -> dict[str, Any]:
    inputs = dict(np.load(path.with_suffix(".npz")))
    baseline = baseline_session(path, args.threads)
    expected = dict(zip((output.name for output in baseline.get_outputs()), baseline.run(None, inputs)))
    ours, graphs = {}, {}
    for name in args.backend or ("fastest", "onnxruntime", "tflite", "openvino"):
        context = webnn.create_context(backend=name, device="cpu", threads=args.threads)
        graphs[name] = webnn.load_onnx(path, context).build(inputs=inputs)
        ours[name] = functools.partial(context.compute, graphs[name], inputs)
    model = webnn.load_onnx(path, webnn.create_context(backend="fastest", device="cpu", threads=args.threads))
    ours["Model.run"] = functools.partial(model.run, inputs)
    peers = {"baseline": functools.partial(baseline.run, None, inputs)}
    if not args.no_openvino:
        peers["OpenVINO"] = on_openvino(path, inputs, args.threads)
    times = interleave(ours | peers, args.rounds, args.repeats)
    row = {"model": path.stem, "baseline, ms": 1000 * statistics.median(times["baseline"])}
    row |= {name: speed(own, times["baseline"]) for name, own in times.items() if name != "baseline"}
    if "fastest" in graphs:
        row["fastest took"] = statistics.mode(r.backend for r in graphs["fastest"].placement if r.backend)
    return row | {"error": f"{max(relative_error(run(), expected) for run in ours.values()):.0e}"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path, metavar="MODEL.onnx")
    parser.add_argument("--backend", action="append", help="fastest, onnxruntime, tflite and openvino by default")
    parser.add_argument("--no-openvino", action="store_true")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--repeats", type=int, default=2, help="timed calls in each turn")
    args = parser.parse_args()
    warnings.simplefilter("ignore", webnn.FallbackWarning)
    rows = [measure(path, args) for path in args.models]
    speeds = [name for name, value in rows[0].items() if isinstance(value, float) and name != "baseline, ms"]
    mean = {"model": "geometric mean"} | {name: statistics.geometric_mean(row[name] for row in rows) for name in speeds}
    print(tabulate([*rows, mean], "keys", "github", floatfmt=".2f", disable_numparse=[len(rows[0]) - 1]))


if __name__ == "__main__":
    main()
