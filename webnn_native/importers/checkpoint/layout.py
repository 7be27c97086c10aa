"""The files that a checkpoint is made of."""

import contextlib
import re
from collections.abc import Collection
from pathlib import Path, PurePosixPath

from ...errors import OperationError
from .settings import read_json

CONFIG, WEIGHTS, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
ENTRANCES = (CONFIG, WEIGHTS, INDEX)  # Each of these stands for the checkpoint that it is a part of.
MAX_SHARDS = 4096

EXPORTED = (".onnx", ".tflite")
_USUAL_EXPORT = "onnx/model.onnx"
_PLAIN_PART = re.compile(r"[^/\\:\0]+")
_SPLIT = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE | re.ASCII)


def shards_in(index: Path) -> list[str]:
    """The files that an index names, each inside its folder. Links are followed: the hub's cache is made of them."""
    places = read_json(index).get("weight_map")
    if not isinstance(places, dict) or not places or not all(isinstance(name, str) for name in places.values()):
        raise OperationError(f"cannot read {index}: it has no weight_map from tensors to files")
    names = sorted(set(places.values()))
    if len(names) > MAX_SHARDS:
        raise OperationError(f"cannot read {index}: it names {len(names)} files, and the limit is {MAX_SHARDS}")
    for name in names:
        if not all(_PLAIN_PART.fullmatch(part) and part != ".." for part in name.split("/")):
            raise OperationError(f"cannot read {index}: it names {name[:200]!r}, which is not a file in its folder")
    return names


def gguf_parts(name: str) -> list[str]:
    """The names of all files of a model that llama.cpp has split, given any of them. Any other name stands alone."""
    found = _SPLIT.fullmatch(name)
    if found is None or not 1 <= int(found[2]) <= int(found[3]) <= MAX_SHARDS:
        return [name]
    return [f"{found[1]}-{part:05}-of-{found[3]}{found[4]}" for part in range(1, int(found[3]) + 1)]


def models_among(files: Collection[str]) -> list[str]:
    """Those that are a model by themselves, or the first part of one. A projector only adds images to another."""
    parts = (PurePosixPath(file) for file in files if file.lower().endswith((*EXPORTED, ".gguf")))
    return sorted(str(file) for file in parts if gguf_parts(file.name)[0] == file.name and "mmproj" not in file.name)


def exported_model(files: Collection[str], is_complete: bool = True) -> str | None:
    """The ONNX or TFLite file that a repository or a folder stands for, if that is plain."""
    models = [file for file in files if file.lower().endswith(EXPORTED)]
    if _USUAL_EXPORT in models:
        return _USUAL_EXPORT
    # A cache that holds only model_q4.onnx, say, must not make it stand for the model that it is a variant of.
    if len(models) == 1 and (is_complete or not PurePosixPath(models[0]).name.startswith("model_")):
        return models[0]
    return None


def local_model(path: Path) -> Path:
    """What a path stands for. A folder is its checkpoint, whatever was exported into it, or else its only model."""
    with contextlib.suppress(OSError):  # Opening it says what is wrong.
        if path.name in ENTRANCES and path.with_name(CONFIG).is_file():
            return path.parent
        if path.is_dir() and {WEIGHTS, INDEX}.isdisjoint(files := files_in(path)):
            models = [exported] if (exported := exported_model(files)) else models_among(files)
            return path / models[0] if len(models) == 1 else path
    return path


def files_in(folder: Path) -> list[str]:
    return [file.relative_to(folder).as_posix() for pattern in ("*", "onnx/*") for file in folder.glob(pattern)]


def why_no_weights(files: Collection[str]) -> str:
    """For a folder or a repository that has no checkpoint."""
    if models := models_among(files):
        return f"has the models {models}; name one"
    if CONFIG not in files:
        return f"has no .onnx or .tflite file, no .gguf file, and no {CONFIG} with safetensors"
    problem = f"has {CONFIG}, but neither {WEIGHTS} nor {INDEX}"
    if any(file.startswith("pytorch_model") for file in files):
        return (
            f"{problem}. Its PyTorch weights are a pickle, which can run code, and is not read. "
            "Save the model again with transformers' save_pretrained, which writes safetensors"
        )
    return problem
