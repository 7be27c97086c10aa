"""`skip_padding=True` on MiniLM, with batches of real sentences in the order they came, beside ONNX Runtime.

    pip install fastembed

MiniLM comes from the Hugging Face Hub.
"""

import argparse
import functools
import re
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
from clients import baseline_with, fastembed
from huggingface_hub import hf_hub_download
from tabulate import tabulate
from timing import baseline_session, interleave, speed

import webnn_native as webnn
from webnn_native.generate.tokenizer import read_tokenizer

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


def under_the_patch(sentences: list[str], rounds: int) -> str:
    """fastembed's whole job, with its tokenising and pooling."""
    with baseline_with(THREADS):
        jobs = {"baseline": fastembed(sentences)}
    with webnn.patch_onnxruntime(threads=THREADS, skip_padding=True):
        jobs["patched"] = fastembed(sentences)
        difference = np.abs(jobs["patched"]() - jobs["baseline"]()).max()
    times = interleave(jobs, rounds)
    gain = speed(times["patched"], times["baseline"])
    return (
        f"fastembed is {gain:.2f} times as fast under the patch, and its embeddings move by {difference:.1e} at most."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=180, help="for the search")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    path, tokenizer = (
        Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", n)) for n in ("onnx/model.onnx", "tokenizer.json")
    )
    # English that is always at hand.
    sentences = re.split(r"(?<=\.) (?=[A-Z])", " ".join(" ".join(topics.values()).split()))
    rows = [row[:LONGEST] for row in map(read_tokenizer(tokenizer).encode, sentences[: 3 * SENTENCES])]
    padded, session = batches(rows[:SENTENCES]), baseline_session(path, THREADS)

    def load(**options: Any) -> webnn.Model:
        return webnn.load(path, webnn.create_context(device="cpu", threads=THREADS, **options))

    def states(model: webnn.Model) -> Callable[[Batch], Any]:
        return lambda batch: model.run(batch)["last_hidden_state"]

    fast = webnn.optimize(load(skip_padding=True), batches(rows[SENTENCES:]), seconds=args.seconds)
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

    # Rows that are all as long, where there is nothing to skip.
    full = batches([row[:16] for row in rows if len(row) >= 16][:BATCH])
    jobs = {
        name: functools.partial(visible_states, states(load(skip_padding=name == "on")), full) for name in ("on", "off")
    }
    times = interleave(jobs, 4 * args.rounds)
    print(f"With no padding, skip_padding runs at {speed(times['on'], times['off']):.2f} of the plain speed.")
    print(under_the_patch(sentences[:SENTENCES], args.rounds))


if __name__ == "__main__":
    main()
