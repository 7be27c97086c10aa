"""What a model's files say of generation: where a text ends, how long it may be, and how to sample."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ..errors import OperationError, ValidationError
from ..model import Model
from .gguf_tokenizer import end_spellings
from .model_files import CONFIGURATIONS, TOKENIZER_SETTINGS, ModelFiles, read_json
from .options import Sampling
from .tokenizer import Tokenizer

UNKNOWN_LENGTH = 1 << 20  # A cache takes memory only as it fills.
_LENGTH_KEYS = ("max_position_embeddings", "n_positions", "context_length")
_GGUF_SAMPLING = {
    "temperature": "temp", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p", "repetition_penalty": "penalty_repeat",
}  # fmt: skip


def end_tokens(sources: Sequence[ModelFiles], tokenizer: Tokenizer) -> frozenset[int]:
    """All that any file names, since they often disagree. Where none does, each special token ends a text."""
    found: list[object] = []
    for files in sources:
        for section in _sections(files):
            ids = section.get("eos_token_id")
            found += ids if isinstance(ids, list) else [ids]
        settings = (read_json(files.beside_tokenizer(name)) for name in TOKENIZER_SETTINGS)
        spellings = [spelling_in(one.get(key)) for one in settings for key in ("eos_token", "eot_token")]
        spellings += end_spellings(files.gguf) if files.gguf else ()
        found += (tokenizer.id_of(text) for text in spellings if isinstance(text, str))
    return frozenset([token for token in found if type(token) is int and token >= 0] or tokenizer.special_tokens)


def spelling_in(setting: object) -> str | None:
    """A tokenizer's settings give a token as its text, or as an object with that."""
    text = setting.get("content") if isinstance(setting, Mapping) else setting
    return text if isinstance(text, str) else None


def context_length(model: Model, sources: Sequence[ModelFiles]) -> int:
    recorded = model.metadata.get("max_position_embeddings", "")
    found: list[object] = [int(recorded)] if recorded.isdecimal() and len(recorded) < 20 else []
    for files in reversed(sources):  # The model's own come first.
        found += (section.get(key) for section in _sections(files) for key in _LENGTH_KEYS)
        found += [files.gguf.get(f"{files.gguf.get('general.architecture')}.context_length")] if files.gguf else []
    found += (files.tokenizer_settings().get("model_max_length") for files in sources)
    return next((length for length in found if type(length) is int and 0 < length < 2**31), UNKNOWN_LENGTH)


def default_sampling(sources: Sequence[ModelFiles]) -> Sampling:
    for files in reversed(sources):
        if files.gguf:  # llama.cpp's converter copies them from generation_config.json.
            found = {name: files.gguf.get(f"general.sampling.{key}") for name, key in _GGUF_SAMPLING.items()}
            if any(value is not None for value in found.values()):
                return _sampling(found | {"do_sample": found["temperature"] is not None}, files.tokenizer)
        for found in files.configurations("generation_config.json"):
            return _sampling(found, "generation_config.json")
    return Sampling()


def _sampling(settings: Mapping[str, Any], name: object) -> Sampling:
    given = {key: settings[key] for key in _GGUF_SAMPLING if settings.get(key) is not None}
    if isinstance(top_k := given.get("top_k"), int) and top_k < 0:  # As llama.cpp and vLLM switch it off.
        given["top_k"] = 0
    try:
        return Sampling(do_sample=bool(settings.get("do_sample")), **given)
    except (ValidationError, ValueError) as error:
        raise OperationError(f"cannot use the sampling settings of {name}: {error}") from error


def _sections(files: ModelFiles) -> Iterator[Mapping[str, Any]]:
    """A model of text and images has a `text_config`, and onnxruntime-genai writes a `model`."""
    for name in CONFIGURATIONS:
        for content in files.configurations(name):
            parts = content, content.get("text_config"), content.get("model")
            yield from (part for part in parts if isinstance(part, dict))
