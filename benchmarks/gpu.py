"""All that there is to measure on a GPU: three encoders, a token of SmolLM2, and the conformance of each operator.

It downloads nothing: the models get random weights. A time includes the copies to and from the GPU.
"""

import argparse
import functools
import importlib.util
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import random_models
from tabulate import tabulate
from timing import baseline_session, interleave, relative_error, speed

import webnn_native as webnn
from webnn_native.backends.onnxruntime.providers import why_not_cuda

ENCODERS = random_models.minilm, random_models.resnet50, random_models.whisper_encoder
ON_WEBGPU, ON_CUDA = "ONNX Runtime on WebGPU", "ONNX Runtime on CUDA"
TRANSFORMERS, ON_CPU = "transformers on CUDA", "ours on the CPU"
# How many times as fast as its peer a path has to be.
FLOORS = {
    ("auto, exact", ON_WEBGPU): 2,
    ("auto, float16", ON_WEBGPU): 3,
    ("auto, exact", TRANSFORMERS): 3,
    ("auto, exact", ON_CPU): 1.5,
}
RUNS_TO_SETTLE = 6  # By then a shape has been captured.
PROMPT, TOKENS = list(range(1, 65)), list(range(100, 116))

Run = Callable[[], Mapping[str, Any]]
Row = list[object]


def baseline_on_webgpu(path: Path) -> Any:
    """With its default settings, so it puts on the CPU what it likes."""
    import onnxruntime

    webnn.create_context(backend="onnxruntime", device="gpu", backend_options={"provider": "WebGpu"})  # Registers it.
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.add_session_config_entry("session.force_spinning_stop", "1")
    devices = [device for device in onnxruntime.get_ep_devices() if device.ep_name == "WebGpuExecutionProvider"]
    options.add_provider_for_devices(devices[:1], {})
    return onnxruntime.InferenceSession(path, options)


def baselines_on_gpu(path: Path) -> dict[str, Any]:
    """On the provider that ours takes. CUDA's default is TF32, which rounds a matmul's factors as float16 does."""
    import onnxruntime

    if why_not_cuda():
        return {ON_WEBGPU: baseline_on_webgpu(path)}
    return {
        name: onnxruntime.InferenceSession(path, providers=[("CUDAExecutionProvider", options)])
        for name, options in {ON_CUDA: {}, f"{ON_CUDA}, without TF32": {"use_tf32": "0"}}.items()
    }


def transformers_on_cuda(folder: Path) -> Run | None:
    if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        return None
    import torch
    import transformers

    if not torch.cuda.is_available():
        return None
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).to("cuda")
    cache = transformers.DynamicCache()

    @torch.inference_mode()
    def feed(ids: list[int]) -> Any:
        return model(torch.tensor([ids], device="cuda"), past_key_values=cache).logits[0, -1].cpu().numpy()

    def run() -> dict[str, Any]:
        logits = [feed([token]) for token in TOKENS]
        cache.crop(-len(TOKENS))
        return {"logits": logits[-1]}

    feed(PROMPT)
    return run


def tokens_of(decoder: webnn.Decoder) -> Run:
    def run() -> dict[str, Any]:
        logits = [decoder.feed([token]) for token in TOKENS]
        decoder.reset(len(PROMPT))
        return {"logits": logits[-1].copy()}

    decoder.feed(PROMPT)
    return run


def place(placement: Any) -> str:
    places = [f"{record.backend}, {record.device}" for record in placement if record.backend]
    most = statistics.mode(places)
    return f"{most} ({places.count(most)} of {len(places)})"


def rows(
    work: str, runs: Mapping[str, Run], ours: Mapping[str, Any], peers: list[str], rounds: int, count: int = 1
) -> Iterator[Row]:
    """The first run gives the right answer. Each does `count` times the work, and `ours` have a placement."""
    expected = next(iter(runs.values()))()
    errors = {name: max(relative_error(run(), expected) for _ in range(RUNS_TO_SETTLE)) for name, run in runs.items()}
    times = interleave(runs, rounds, repeats=2)
    for name in runs:
        measured = work, name, 1000 * statistics.median(times[name]) / count, errors[name]
        if name not in ours:
            yield list(measured)
        for peer in peers if name in ours else ():
            ratio, floor = speed(times[name], times[peer]), FLOORS.get((name, peer))
            verdict = floor and f"{floor}: {'met' if ratio >= floor else 'MISSED'}"
            yield [*measured, peer, ratio, verdict, place(ours[name].placement)]


def contexts(backends: list[str], precisions: list[str], threads: int | None) -> dict[str, webnn.MLContext]:
    """`"auto"` gets no device, as a user's would not."""
    return {
        f"{name}, {precision}": webnn.create_context(
            backend=name, device=None if name == "auto" else "gpu", precision=precision, threads=threads
        )
        for name in backends
        for precision in precisions
    }


def encoder_rows(path: Path, inputs: random_models.Inputs, backends: list[str], args: Any) -> Iterator[Row]:
    peers = baselines_on_gpu(path)
    sessions = {"ONNX Runtime on the CPU": baseline_session(path, args.threads or 0), **peers}
    runs: dict[str, Run] = {
        name: functools.partial(lambda session: {"y": session.run(None, inputs)[0]}, session)
        for name, session in sessions.items()
    }
    chosen = contexts(["auto", *backends], ["exact", "float16"], args.threads)
    models = {name: webnn.load(path, context) for name, context in chosen.items()}
    for name, model in models.items():
        model.warmup(inputs)
        runs[name] = functools.partial(model.run, inputs)
    return rows(path.stem, runs, models, list(peers), args.rounds)


def decoder_rows(folder: Path, backends: list[str], args: Any) -> Iterator[Row]:
    chosen = {ON_CPU: webnn.create_context(device="cpu", threads=args.threads)} | contexts(
        ["auto"], ["exact"], args.threads
    )
    chosen |= contexts([name for name in backends if name != "tflite"], ["exact", "float16", "int4"], args.threads)
    decoders = {name: webnn.Decoder(webnn.load(folder, context), max_length=256) for name, context in chosen.items()}
    runs = {name: tokens_of(decoder) for name, decoder in decoders.items()}
    if peer := transformers_on_cuda(folder):
        runs[TRANSFORMERS] = peer
    else:
        print("Leaving out transformers on CUDA, which is not installed.", file=sys.stderr)
    del decoders[ON_CPU]
    peers = [name for name in (TRANSFORMERS, ON_CPU) if name in runs]
    return rows("a token of SmolLM2", runs, decoders, peers, max(1, args.rounds // 3), len(TOKENS))


def conformance(backends: list[str], small: bool, seconds: float) -> int:
    command = [sys.executable, "-m", "webnn_native", "parity", "--device", "gpu", *["--operator", "softmax"] * small]
    try:
        return subprocess.run([*command, *(f"--backend={name}" for name in backends)], timeout=seconds).returncode
    except subprocess.TimeoutExpired:
        print("The time ran out during the conformance run. Allow more with --minutes.")
        return 1


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--minutes", type=float, default=9.5, help="after which the conformance run is stopped")
    parser.add_argument("--small", action="store_true", help="tiny models and one operator, to check the command")
    args, start = parser.parse_args(), time.monotonic()
    warnings.simplefilter("ignore", webnn.FallbackWarning)  # The last column tells.
    found = [info.name for info in webnn.available_backends() if "gpu" in info.devices]
    if not (backends := [name for name in found if name in ("directml", "onnxruntime", "tflite")]):
        parser.error("there is no GPU here; `webnn-native info` says why")

    def show(table: Iterator[Row]) -> None:
        headers = ["work", "path", "ms", "error", "peer", "times as fast", "floor", "runs on"]
        print(tabulate(list(table), headers, floatfmt=["", "", ".2f", ".1e", "", ".2f"]), end="\n\n", flush=True)

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
        for make in ENCODERS:
            path = Path(name, f"{make.__name__}.onnx")
            show(encoder_rows(path, make(path, args.small), backends, args))
        random_models.smollm2(Path(name, "smollm2"), args.small)
        show(decoder_rows(Path(name, "smollm2"), backends, args))
    return conformance(backends, args.small, 60 * args.minutes - (time.monotonic() - start))


if __name__ == "__main__":
    sys.exit(main())
