"""Libraries that are written for ONNX Runtime, unchanged under `patch_onnxruntime`: their answers, and their speed.

    pip install rapidocr magika piper-tts fastembed
    python benchmarks/clients.py [--threads N] [--rounds N] [CLIENT ...]

Each does a whole job, its own pre- and post-processing included, on ONNX Runtime and under each patch in turn.
With `--rounds 0` it only compares the answers. Piper's voice and MiniLM come from the Hugging Face Hub.
"""

import argparse
import contextlib
import inspect
import statistics
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from huggingface_hub import hf_hub_download, snapshot_download
from timing import interleave, speed

import webnn_native as webnn

PATCHES = {
    "default": {},
    "fastest": {"backend": "fastest"},
    "int8": {"backend": "fastest", "precision": "int8"},
}
SENTENCES = [
    "The night train to Vienna leaves at half past eight.",
    "Leave the dough somewhere warm, so that the yeast can work.",
    "A spare key is under the blue flowerpot.",
    "Interest rates went up again this spring.",
]

Job = Callable[[], Any]  # Gives a list of strings, or an array.


def rapidocr() -> Job:
    from PIL import Image, ImageDraw, ImageFont
    from rapidocr import RapidOCR

    page = Image.new("RGB", (960, 320), "white")
    ImageDraw.Draw(page).multiline_text((24, 24), "\n".join(SENTENCES), "black", ImageFont.load_default(30), spacing=36)
    engine, pixels = RapidOCR(params={"Global.log_level": "error"}), np.asarray(page)
    return lambda: list(engine(pixels).txts)


def magika() -> Job:
    from magika import Magika

    root, engine = Path(__file__).parent.parent, Magika()
    files = [
        root / name for name in ("README.md", "pyproject.toml", "setup.py", "csrc/buffer.cpp", "docs/optimize.png")
    ]
    return lambda: [str(result.output.label) for result in engine.identify_paths(files)]


def piper() -> Job:
    from piper import PiperVoice, SynthesisConfig

    name = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    voice = PiperVoice.load(*(hf_hub_download("rhasspy/piper-voices", name + suffix) for suffix in ("", ".json")))
    without_noise = SynthesisConfig(noise_scale=0, noise_w_scale=0)
    return lambda: np.concatenate([chunk.audio_float_array for chunk in voice.synthesize(SENTENCES[0], without_noise)])


def fastembed(texts: list[str] = SENTENCES) -> Job:
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    name = "Xenova/all-MiniLM-L6-v2"
    if all(found["model"] != name for found in TextEmbedding.list_supported_models()):
        TextEmbedding.add_custom_model(name, PoolingType.MEAN, True, ModelSource(hf=name), dim=384)
    folder = snapshot_download(name, allow_patterns=["*.json", "onnx/model.onnx"])
    engine = TextEmbedding(name, specific_model_path=folder)
    return lambda: np.stack(list(engine.embed(texts, batch_size=32)))


CLIENTS = {client.__name__: client for client in (rapidocr, magika, piper, fastembed)}


@contextlib.contextmanager
def baseline_with(threads: int) -> Iterator[None]:
    """Baseline sessions at the same threads, which do not spin after a run and slow whatever is timed next."""
    import onnxruntime

    initialize = onnxruntime.InferenceSession.__init__

    def with_options(*args: Any, **kwargs: Any) -> None:
        bound = inspect.signature(initialize).bind(*args, **kwargs)
        options = bound.arguments["sess_options"] = bound.arguments.get("sess_options") or onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.add_session_config_entry("session.force_spinning_stop", "1")
        initialize(*bound.args, **bound.kwargs)

    with mock.patch.object(onnxruntime.InferenceSession, "__init__", with_options):
        yield


def compared(ours: Any, theirs: Any) -> str:
    if isinstance(theirs, list):
        return f"{sum(a == b for a, b in zip(ours, theirs))} of {max(len(ours), len(theirs))} the same"
    if ours.shape != theirs.shape:
        return f"shape {ours.shape}, not {theirs.shape}"
    return f"relative error {np.linalg.norm(ours - theirs) / np.linalg.norm(theirs):.1e}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("clients", nargs="*", default=list(CLIENTS), metavar="CLIENT", help=", ".join(CLIENTS))
    parser.add_argument("--patch", action="append", choices=PATCHES, help="repeatable; all by default")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=30)
    args = parser.parse_args()
    for client in args.clients:
        with baseline_with(args.threads):
            jobs = {"baseline": CLIENTS[client]()}
            answers = {"baseline": jobs["baseline"]()}
        for name in args.patch or PATCHES:
            with webnn.patch_onnxruntime(threads=args.threads, **PATCHES[name]):
                jobs[name] = CLIENTS[client]()
                answers[name] = jobs[name]()  # Inside, since a client may make its sessions when it first needs them.
        times = interleave(jobs, args.rounds) if args.rounds else {}
        for name in list(jobs)[1:]:
            line = f"{client:10} {name:8} {compared(answers[name], answers['baseline']):28}"
            if times:
                ours, baseline = times[name], times["baseline"]
                line += f"{1000 * statistics.median(ours):8.1f} ms, {speed(ours, baseline):.2f} times as fast"
            print(line, flush=True)


if __name__ == "__main__":
    main()
