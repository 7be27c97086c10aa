"""What the benchmarks share: interleaved timing, and the ONNX Runtime session that they compare with."""

import os
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


def baseline_session(model: Path | bytes, threads: int) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    # Without this its threads spin after each run, and slow down whatever is timed next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def interleave(contenders: Mapping[str, Callable[[], object]], rounds: int, repeats: int = 1) -> dict[str, list[float]]:
    """Seconds a call, for each round. Taking turns, and changing who starts, spreads the machine's drift evenly.

    A turn of several `repeats` starts with an untimed call, during which the threads of the turn before go to sleep.
    """
    names = list(contenders)
    times: dict[str, list[float]] = {name: [] for name in names}
    for name in names:
        contenders[name]()
    for turn in range(rounds):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            if repeats > 1:
                contenders[name]()
            start = time.perf_counter()
            for _ in range(repeats):
                contenders[name]()
            times[name].append((time.perf_counter() - start) / repeats)
    return times


def speed(times: list[float], peer: list[float]) -> float:
    """The median over the rounds of how many times as fast as the peer."""
    return statistics.median(theirs / ours for ours, theirs in zip(times, peer))


def relative_error(actual: Mapping[str, Any], expected: Mapping[str, Any]) -> float:
    """The largest difference in any output, over that output's largest magnitude."""
    return max(
        float(np.abs(actual[name] - value.astype(np.float64)).max() / np.abs(value).max())
        for name, value in expected.items()
    )


def private_megabytes() -> float:
    """The process's `RssAnon`, which leaves out mapped files. Linux only."""
    fields = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return int(fields["RssAnon"].split()[0]) / 1024
