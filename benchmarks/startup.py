"""From starting Python to the first answer, beside ONNX Runtime.

Each MODEL.onnx needs one set of inputs in MODEL.npz beside it. "Cold" fills an empty cache, and "warm" finds it full.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from tabulate import tabulate
from timing import interleave, speed

START = "import sys, numpy; inputs = dict(numpy.load(sys.argv[1].removesuffix('.onnx') + '.npz')); "
BASELINE = """import onnxruntime as ort; options = ort.SessionOptions(); options.intra_op_num_threads = 2
ort.InferenceSession(sys.argv[1], options).run(None, inputs)"""
OURS = """import webnn_native as webnn
webnn.load(sys.argv[1], webnn.create_context(threads=2, cache_dir=sys.argv[2] or None)).run(inputs)"""


def measure(path: Path, rounds: int) -> list[object]:
    def start(code: str, cache: str = "") -> None:
        subprocess.run([sys.executable, "-c", START + code, path, cache], check=True, capture_output=True)

    def cold() -> None:
        with tempfile.TemporaryDirectory() as empty:
            start(OURS, empty)

    with tempfile.TemporaryDirectory() as full:
        times = interleave({"baseline": lambda: start(BASELINE), "warm": lambda: start(OURS, full)}, rounds)
    slow = interleave({"baseline": lambda: start(BASELINE), "no cache": lambda: start(OURS), "cold": cold}, 3)
    ratios = [
        speed(times["baseline"], times["warm"]),
        *(speed(slow["baseline"], slow[name]) for name in ("no cache", "cold")),
    ]
    return [path.stem, statistics.median(times["baseline"]), *ratios]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path, metavar="MODEL.onnx")
    parser.add_argument("--rounds", type=int, default=11)
    args = parser.parse_args()
    # pip compiles what it installs to bytecode, but not a checkout. So both sides get theirs from an untimed start.
    with tempfile.TemporaryDirectory() as bytecode:
        os.environ |= {"PYTHONPYCACHEPREFIX": bytecode, "PYTHONDONTWRITEBYTECODE": ""}
        rows = [measure(path, args.rounds) for path in args.models]
    print(tabulate(rows, ["model", "baseline, s", "warm", "no cache", "cold"], "github", floatfmt=".2f"))


if __name__ == "__main__":
    main()
