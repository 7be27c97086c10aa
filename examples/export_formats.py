"""Export one ONNX model as .onnx, .tflite and .mlpackage. Each file runs in its own runtime, without this library.

Needs, for .mlpackage: pip install coremltools
"""

import argparse
import sys
from pathlib import Path

import webnn_native as webnn


def dimension(text: str) -> tuple[str, int]:
    name, _, size = text.rpartition("=")
    return name, int(size)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path, help="the .onnx file")
    parser.add_argument("folder", type=Path, help="where to write")
    parser.add_argument("--dim", type=dimension, action="append", default=[], metavar="NAME=N", help="fix a dimension")
    args = parser.parse_args()

    # Any backend can export, and the reference has nothing to compile first.
    graph = webnn.load_onnx(args.model, webnn.create_context(backend="reference"), dims=dict(args.dim)).build()
    args.folder.mkdir(parents=True, exist_ok=True)
    failed = False
    for suffix in (".onnx", ".tflite", ".mlpackage"):
        path = args.folder / f"{args.model.stem}-exported{suffix}"
        try:
            graph.export(path)
            print(f"wrote {path}")
        except webnn.NotSupportedError as error:
            failed = True
            print(f"no {suffix}: {error}", file=sys.stderr)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
