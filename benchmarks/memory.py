"""Private memory that building and running a `gather` from a 512 MB table adds. Linux only."""

import argparse
import multiprocessing
import tempfile
from pathlib import Path

import numpy as np
from tabulate import tabulate
from timing import private_megabytes

import webnn_native as webnn

SHAPE = (131_072, 1024)


def gather(context: webnn.MLContext, table: np.ndarray | webnn.ExternalData) -> webnn.MLGraph:
    builder = webnn.MLGraphBuilder(context)
    rows = builder.gather(builder.constant(table, copy=False), builder.input("ids", [64], "int64"))
    graph = builder.build({"rows": rows})
    assert (context.compute(graph, {"ids": np.arange(64) * 2000})["rows"] == 1).all()
    return graph


def added(backend: str, source: str, path: Path) -> float:
    context = webnn.create_context(backend=backend, threads=2)
    gather(context, np.ones((8, 1024), np.float32))  # Imports the runtime, which is not the table's cost.
    table = webnn.ExternalData(path, SHAPE, "float32") if source == "mapped" else np.ones(SHAPE, np.float32)
    before = private_megabytes()
    with gather(context, table):
        return private_megabytes() - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", action="append")
    backends = parser.parse_args().backend or [info.name for info in webnn.available_backends() if info.available]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "table.bin")
        np.ones(SHAPE, np.float32).tofile(path)
        cases = [(backend, source, path) for backend in backends for source in ("mapped", "borrowed")]
        with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
            results = pool.starmap(added, cases, chunksize=1)
    rows = [(*case[:2], megabytes, megabytes / 5.12) for case, megabytes in zip(cases, results)]
    print(tabulate(rows, ["backend", "table", "added, MB", "% of the table"], floatfmt=".1f"))


if __name__ == "__main__":
    main()
