"""Whole models on the WebGPU and TFLite GPU paths, beside ONNX Runtime on the original file.

Each MODEL.onnx needs one set of inputs in MODEL.npz beside it. A time includes the copies to and from the GPU.
"""

import argparse
import functools
import statistics
import warnings
from pathlib import Path
from typing import Any

import numpy as np
from tabulate import tabulate
from timing import baseline_session, interleave, relative_error

import webnn_native as webnn


def baseline_on_webgpu(path: Path) -> Any:
    """With its default settings, so it puts on the CPU what it likes. Our context has registered the plug-in."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.add_session_config_entry("session.force_spinning_stop", "1")
    devices = [device for device in onnxruntime.get_ep_devices() if device.ep_name == "WebGpuExecutionProvider"]
    options.add_provider_for_devices(devices[:1], {})
    return onnxruntime.InferenceSession(path, options)


def measure(path: Path, contexts: dict[str, webnn.MLContext], threads: int, rounds: int) -> list[list[object]]:
    inputs = dict(np.load(path.with_suffix(".npz")))
    baseline = {"baseline, CPU": baseline_session(path, threads), "baseline, WebGPU": baseline_on_webgpu(path)}
    names = [output.name for output in baseline["baseline, CPU"].get_outputs()]
    runs = {
        name: lambda session=session: dict(zip(names, session.run(None, inputs))) for name, session in baseline.items()
    }
    shares = {}
    for name, context in contexts.items():
        graph = webnn.load_onnx(path, context).build(inputs=inputs)
        devices = [record.device for record in graph.placement if record.backend]
        shares[name] = f"{devices.count('gpu')} of {len(devices)}"
        runs[name] = functools.partial(context.compute, graph, inputs)
    expected, times = runs["baseline, CPU"](), interleave(runs, rounds, repeats=3)
    return [
        [path.stem, name, 1000 * statistics.median(times[name]), relative_error(run(), expected), shares.get(name)]
        for name, run in runs.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path, metavar="MODEL.onnx")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=30)
    args = parser.parse_args()
    warnings.simplefilter("ignore", webnn.FallbackWarning)  # The last column tells.
    contexts = {
        name: webnn.create_context(backend=name, device="gpu", threads=args.threads)
        for name in ("onnxruntime", "tflite")
    }
    rows = [row for path in args.models for row in measure(path, contexts, args.threads, args.rounds)]
    print(tabulate(rows, ["model", "path", "ms", "error", "operators on the GPU"], floatfmt=["", "", ".2f", ".1e"]))


if __name__ == "__main__":
    main()
