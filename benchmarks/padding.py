"""`skip_padding=True` on MiniLM, with batches of real sentences in the order they came, beside ONNX Runtime."""

import argparse
import functools
import re
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
from tabulate import tabulate
from timing import baseline_session, interleave, speed
from webnn_native.cli.tokenizer import Tokenizer

import webnn_native as webnn

THREADS, BATCH, SENTENCES, LONGEST = 2, 32, 128, 128

Batch = dict[str, Any]


def batches(rows: list[list[int]]) -> list[Batch]:
    made = []
    for some in (rows[start : start + BATCH] for start in range(0, len(rows), BATCH)):
        mask = np.arange(max(map(len, some))) < np.array([[len(row)] for row in some])
        ids = np.zeros(mask.shape, np.int64)
        ids[mask] = np.concatenate(some)
        made.append({"input_ids": ids, "attention_mask": mask.astype(np.int64), "token_type_ids": np.zeros_like(ids)})
    return made


def visible_states(run: Callable[[Batch], Any], given: list[Batch]) -> Any:
    return np.concatenate([run(batch)[batch["attention_mask"] == 1] for batch in given], dtype=np.float64)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, metavar="MODEL.onnx")
    parser.add_argument("tokenizer", type=Path, help="its tokenizer.json")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    # English that is always at hand.
    sentences = re.split(r"(?<=\.) (?=[A-Z])", " ".join(" ".join(topics.values()).split()))
    rows = [row[:LONGEST] for row in map(Tokenizer(args.tokenizer).encode, sentences[: 3 * SENTENCES])]
    padded, session = batches(rows[:SENTENCES]), baseline_session(args.model, THREADS)

    def load(**options: Any) -> webnn.Model:
        return webnn.load(args.model, webnn.create_context(device="cpu", threads=THREADS, **options))

    def states(model: webnn.Model) -> Callable[[Batch], Any]:
        return lambda batch: model.run(batch)["last_hidden_state"]

    fast = webnn.optimize(load(skip_padding=True), batches(rows[SENTENCES:]))
    print(fast.optimization, end="\n\n")
    runs = {
        "ONNX Runtime": lambda batch: session.run(None, batch)[0],
        "skip_padding": states(load(skip_padding=True)),
        'skip_padding on "fastest"': states(load(skip_padding=True, backend="fastest")),
        "skip_padding and optimize": states(fast),
    }
    jobs = {name: functools.partial(visible_states, run, padded) for name, run in runs.items()}
    in_order = batches(sorted(rows[:SENTENCES], key=len))
    times = interleave(jobs | {"sorted": lambda: visible_states(runs["ONNX Runtime"], in_order)}, args.rounds)
    exact, table = jobs["ONNX Runtime"](), []
    for name, job in jobs.items():
        error = np.mean(np.square(job() - exact).mean(0) / exact.var(0)) ** 0.5
        table.append([name, speed(times[name], times["ONNX Runtime"]), speed(times[name], times["sorted"]), error])
    print(tabulate(table, ["", "speed", "over a caller who sorts", "error of a channel"], "github", floatfmt=".3g"))
    print(f"\n{1 - len(exact) / sum(batch['input_ids'].size for batch in padded):.0%} of the positions are padding.")


if __name__ == "__main__":
    main()
