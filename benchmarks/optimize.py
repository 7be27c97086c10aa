"""Speed against error for one model: `optimize`, beside ONNX Runtime, its `quantize_dynamic`, OpenVINO and NNCF.

    pip install nncf

The search sees one folder of examples, each an .npz file, and the errors are measured on another. A speed is how many
times as fast as ONNX Runtime in float32. `optimize_chart.py` draws the saved results. Linux only.
"""

import argparse
import functools
import glob
import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

import numpy as np
from tabulate import tabulate
from timing import baseline_session, interleave, private_megabytes, speed

import webnn_native as webnn

Arrays = dict[str, Any]
Runner = Callable[[Arrays], Arrays]

BASELINE = "ONNX Runtime, float32"


def read_examples(folder: Path) -> list[Arrays]:
    return [dict(np.load(path)) for path in sorted(folder.glob("*.npz"))]


def on_baseline(path: Path, threads: int) -> Runner:
    session = baseline_session(path, threads)
    names = [output.name for output in session.get_outputs()]
    return lambda inputs: dict(zip(names, session.run(None, inputs)))


def with_quantize_dynamic(path: Path, folder: Path, threads: int) -> Runner:
    import onnx
    from onnxruntime.quantization import quantize_dynamic

    model = onnx.load(path)
    del model.graph.value_info[:]  # The quantiser transposes weights, and then trips over their recorded shapes.
    quantize_dynamic(model, folder / "dynamic.onnx")
    return on_baseline(folder / "dynamic.onnx", threads)


def on_openvino(path: Path, threads: int, examples: list[Arrays] | None = None) -> Runner:
    """With its default precision, which is bfloat16 where the processor has that. With `examples`, after NNCF."""
    sys.modules.setdefault("openvino_telemetry", None)  # Its import reports usage unless this is missing.
    os.environ["NNCF_CI"] = "1"  # And so would NNCF.
    import openvino

    model = openvino.Core().read_model(path)
    if examples is not None:
        import nncf

        is_transformer = any(op.get_type_name() == "Softmax" for op in model.get_ops())
        kind = nncf.ModelType.TRANSFORMER if is_transformer else None
        model = nncf.quantize(model, nncf.Dataset(examples), subset_size=len(examples), model_type=kind)
    # Pinning would hold for the thread that all the others run on too.
    compiled = openvino.Core().compile_model(
        model, "CPU", {"INFERENCE_NUM_THREADS": threads, "ENABLE_CPU_PINNING": False}
    )
    request = compiled.create_infer_request()
    return lambda inputs: {name: array for port, array in request.infer(inputs).items() for name in port.names}


def quality(got: list[Arrays], exact: list[Arrays]) -> tuple[str, float]:
    """Of the first output. It is worked out here, and not by the code under test."""
    name = next(iter(exact[0]))
    ours, theirs = (
        np.concatenate([found[name].reshape(-1, found[name].shape[-1]) for found in results], dtype=np.float64)
        for results in (got, exact)
    )
    if name != "logits":
        return "error of a channel", float(np.mean(np.square(ours - theirs).mean(0) / theirs.var(0)) ** 0.5)
    ours, theirs = (logits - np.logaddexp.reduce(logits, 1, keepdims=True) for logits in (ours, theirs))
    return "KL divergence", float((np.exp(theirs) * (theirs - ours)).sum(1).mean())


def agreement(examples: list[Arrays], got: list[Arrays], exact: list[Arrays]) -> tuple[str, float] | None:
    """What a user of this kind of model would notice, as the share of cases in which it is unchanged."""
    if "logits" in exact[0]:
        is_decoder = exact[0]["logits"].ndim == 3
        ours, theirs = (
            np.concatenate(
                [(found["logits"][:, -1] if is_decoder else found["logits"]).argmax(-1) for found in results]
            )
            for results in (got, exact)
        )
        return "next token" if is_decoder else "top class", float(np.mean(ours == theirs))
    if "attention_mask" in examples[0]:
        ours, theirs = (closer_sentences(examples, results) for results in (got, exact))
        return "sentence ranking", float(np.mean(ours == theirs))
    return None


def closer_sentences(examples: list[Arrays], results: list[Arrays]) -> Any:
    """For each sentence and each pair of others, which of the two has the more similar mean embedding."""
    pooled = np.concatenate(
        [
            np.einsum("btc,bt->bc", found["last_hidden_state"], x["attention_mask"])
            for x, found in zip(examples, results)
        ]
    )
    pooled /= np.linalg.norm(pooled, axis=1, keepdims=True)
    first, second = np.triu_indices(len(pooled) - 1, 1)
    others = np.array([np.delete(row, index) for index, row in enumerate(pooled @ pooled.T)])
    return others[:, first] > others[:, second]


def with_peak_memory(job: Callable[[], Any]) -> tuple[Any, float]:
    """Its result, and the most bytes of private memory that it added."""
    peak = before = private_megabytes()
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(job)
        while wait([running], 0.02).not_done:
            peak = max(peak, private_megabytes())
    return running.result(), (peak - before) * 2**20


def measure(args: argparse.Namespace, folder: Path) -> dict[str, Any]:
    context = functools.partial(webnn.create_context, device="cpu", threads=args.threads)
    model, unseen = webnn.load(args.model, context()), read_examples(args.unseen)
    runners: dict[str, Runner] = {}
    searches = []
    for max_error in args.max_error or [0.05]:
        start, examples = time.perf_counter(), read_examples(args.examples)
        options = {
            "max_error": max_error,
            "backends": args.backend,
            "precisions": args.precision,
            "seconds": args.seconds,
        }
        fast, added = with_peak_memory(functools.partial(webnn.optimize, model, examples, **options))
        searches.append(
            {"max_error": max_error, "error": fast.optimization.error, "backend": fast.optimization.backend}
        )
        searches[-1] |= {"seconds": time.perf_counter() - start}
        print(fast.optimization, end="\n\n")
        runners[f"optimize, {max_error:g}"] = fast.run
        if len(searches) == 1:
            peak = added
            fast.save(saved := folder / "saved.onnx")
    runners["saved, and loaded again"] = webnn.load(saved, context()).run
    runners["saved, on ONNX Runtime"] = on_baseline(saved, args.threads)
    runners['precision="int8", no examples'] = webnn.load(args.model, context(backend="tflite", precision="int8")).run
    runners[BASELINE] = on_baseline(args.model, args.threads)
    runners["quantize_dynamic"] = with_quantize_dynamic(args.model, folder, args.threads)
    if not args.no_openvino:
        runners["OpenVINO's defaults"] = on_openvino(args.model, args.threads)
        runners["NNCF"] = on_openvino(args.model, args.threads, read_examples(args.examples))

    times = interleave({name: functools.partial(run, unseen[0]) for name, run in runners.items()}, args.rounds, 2)
    exact, rows = list(map(runners[BASELINE], unseen)), []
    for name, run in runners.items():
        got = list(map(run, unseen))
        same = agreement(unseen, got, exact)
        rows.append({"name": name, "speed": speed(times[name], times[BASELINE]), "error": quality(got, exact)[1]})
        rows[-1] |= {"same": same and same[1]}
    size = sum(path.stat().st_size for path in args.model.parent.glob(f"{glob.escape(args.model.name)}*"))
    return {
        "format_version": 1,
        "model": args.model.stem,
        "threads": args.threads,
        "baseline, ms": 1000 * statistics.median(times[BASELINE]),
        "private memory that the first search adds, over the model's size": peak / size,
        "saved size, over the model's": saved.stat().st_size / size,
        "error": quality(exact, exact)[0],
        "same": same and same[0],
        "searches": searches,
        "rows": rows,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, metavar="MODEL.onnx")
    parser.add_argument("examples", type=Path, help="the folder that the search sees")
    parser.add_argument("unseen", type=Path, help="the folder that errors are measured on")
    parser.add_argument("json", type=Path, metavar="RESULTS.json")
    parser.add_argument("--max-error", type=float, action="append", help="repeatable; 0.05 by default")
    parser.add_argument("--backend", action="append", help="narrows the search")
    parser.add_argument("--precision", action="append", help="narrows the search")
    parser.add_argument("--no-openvino", action="store_true", help="nor NNCF")
    parser.add_argument("--seconds", type=float, default=300, help="for each search")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=20)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        results = measure(args, Path(folder))
    args.json.write_text(json.dumps(results, indent=2) + "\n")
    print(tabulate(results.pop("rows"), "keys", "github", floatfmt=".3g"), json.dumps(results, indent=2), sep="\n\n")


if __name__ == "__main__":
    main()
