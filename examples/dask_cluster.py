"""Spread a large batch over a Dask cluster: a local one, unless a scheduler is named.

A model pickles as its path and its options. Each worker loads it once, and maps the same weight files.

Needs: pip install "dask[distributed]"
"""

import argparse
from pathlib import Path

import numpy as np
from dask.distributed import Client

import webnn_native as webnn


def run_in_chunks(client: Client, model: webnn.Model, inputs: dict, rows: int) -> dict[str, np.ndarray]:
    """Split each input along its first axis, and join the results in order."""
    count = max(map(len, inputs.values()))
    chunks = [{name: array[start : start + rows] for name, array in inputs.items()} for start in range(0, count, rows)]
    results = client.gather(client.map(model.run, client.scatter(chunks, hash=False), pure=False))
    return {name: np.concatenate([result[name] for result in results]) for name in model.outputs}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path, help="an .onnx file, at the same path on every machine")
    parser.add_argument("inputs", type=Path, help="an .npz file with an array for each input")
    parser.add_argument("outputs", type=Path, help="the .npz file to write")
    parser.add_argument("--rows", type=int, default=32, help="how many to run at a time")
    parser.add_argument("--workers", type=int, default=2, help="of the local cluster")
    parser.add_argument("--scheduler", help="the address of a running cluster")
    parser.add_argument("--backend", default="auto")
    args = parser.parse_args()

    # One thread each, since the workers already fill the cores.
    model = webnn.load_onnx(args.model, webnn.create_context(backend=args.backend, threads=1))
    local = {"n_workers": args.workers, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with Client(args.scheduler) if args.scheduler else Client(**local) as client:
        results = run_in_chunks(client, model, dict(np.load(args.inputs)), args.rows)
    np.savez(args.outputs, **results)
    for name, array in results.items():
        print(f"{name}: {array.dtype} {list(array.shape)}")


if __name__ == "__main__":
    main()
