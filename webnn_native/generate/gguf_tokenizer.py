"""A GGUF file's vocabulary, written as the tokenizer.json that it was made from."""

from collections.abc import Mapping
from enum import IntEnum
from typing import Any, NamedTuple

from ..errors import NotSupportedError, OperationError

_PREFIX = "tokenizer.ggml."
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # As SentencePiece writes it.
_LONGEST_PIECE = 512  # SentencePiece trains none that is longer.
_NEXT_STEP = "Name the model's tokenizer.json or its repository with tokenizer=, or --tokenizer in a command"
# A file has room for one end token of each kind, so llama.cpp also knows these by their spelling.
_ENDS = ("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>", "<|endoftext|>", "<|end_of_text|>")


class _Type(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5


class _PreTokenizer(NamedTuple):
    """A file has only the name of this."""

    patterns: tuple[str, ...]  # Each splits the parts that the one before left.
    takes_whole_words: bool = False  # A word of the vocabulary is one token, whatever the merges would make of it.
    adds_start: bool = False  # Where the file does not say.
    normalizer: str | None = None


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _like_gpt4(number: str) -> tuple[str]:
    return ("|".join((_CONTRACTION, _LEAD + r"\p{L}+", number, r" ?[^\s\p{L}\p{N}]+[\r\n]*", _SPACES)),)


def _by_case(ending: str, number: str) -> tuple[str]:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}", f"{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return ("|".join((*words, number, r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _SPACES)),)


_DIGIT, _DIGITS = r"\p{N}", r"\p{N}{1,3}"
_PRE_TOKENIZERS = {
    "default": _PreTokenizer((r"[\p{P}\$\+<=>\^~\|]+", _GPT2, r"\p{N}+", "[0-9][0-9][0-9]")),
    "gpt-2": _PreTokenizer((_GPT2,)),
    "smollm": _PreTokenizer((_DIGIT, _GPT2)),
    **dict.fromkeys(("llama3", "llama-v3", "llama-bpe", "lfm2"), _PreTokenizer(_like_gpt4(_DIGITS), True, True)),
    "smaug-bpe": _PreTokenizer(_like_gpt4(_DIGITS), True),  # SmolLM3: Llama 3's, with no start token.
    "dbrx": _PreTokenizer(_like_gpt4(_DIGITS)),  # Phi-4.
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), _PreTokenizer(_like_gpt4(_DIGIT), normalizer="NFC")),
    "tekken": _PreTokenizer(_by_case("", _DIGIT), True, True),  # Mistral, from NeMo on.
    "gpt-4o": _PreTokenizer(_by_case(_CONTRACTION + "?", _DIGITS)),  # Phi-4-mini.
}


def describe_tokenizer(keys: Mapping[str, Any], name: object) -> dict[str, Any]:
    kind = keys.get(_PREFIX + "model")
    if kind not in ("gpt2", "llama"):
        what = "it has no tokenizer" if kind is None else f"the tokenizer model {kind!r:.80} is not implemented"
        raise NotSupportedError(f"{name}: {what}. {_NEXT_STEP}")
    pre_name = keys.get(_PREFIX + "pre") or ("gpt-2" if keys.get("general.architecture") == "gpt2" else "default")
    if kind == "gpt2" and str(pre_name) not in _PRE_TOKENIZERS:
        raise NotSupportedError(f"{name}: the pre-tokenizer {pre_name!r:.80} is not implemented. {_NEXT_STEP}")
    try:
        return _description(keys, _PRE_TOKENIZERS[pre_name] if kind == "gpt2" else None)
    except ValueError as error:
        raise OperationError(f"cannot read the tokenizer {name}: {error}") from error


def named_tokens(keys: Mapping[str, Any]) -> dict[str, int]:
    """Such as `bos`, with their ids."""
    usual = {"unknown": 0, "bos": 1, "eos": 2} if keys.get(_PREFIX + "model") == "llama" else {}
    roles, tokens = ("bos", "eos", "eot", "eom", "unknown", "padding"), keys.get(_PREFIX + "tokens")
    found = {role: keys.get(f"{_PREFIX}{role}_token_id", usual.get(role)) for role in roles}
    count = len(tokens) if isinstance(tokens, list) else 0
    return {role: token for role, token in found.items() if type(token) is int and 0 <= token < count}


def end_spellings(keys: Mapping[str, Any]) -> list[str]:
    ends = (token for role, token in named_tokens(keys).items() if role in ("eos", "eot", "eom"))
    return [*(keys[_PREFIX + "tokens"][token] for token in ends), *_ENDS]


def _description(keys: Mapping[str, Any], pre: _PreTokenizer | None) -> dict[str, Any]:
    tokens = _array(keys, "tokens", {str})
    types = _array(keys, "token_type", {int}, [_Type.NORMAL] * len(tokens))
    vocabulary = {text: token for token, text in enumerate(tokens)}
    if len(vocabulary) < len(tokens):  # Each id needs a spelling of its own. No text is made of the earlier one.
        tokens = [text if vocabulary[text] == token else f"[UNUSED_{token}]" for token, text in enumerate(tokens)]
        vocabulary = {text: token for token, text in enumerate(tokens)}
    named = named_tokens(keys)
    description = _byte_level(keys, pre) if pre else _sentencepiece(keys, tokens, types)
    unknown = tokens[named["unknown"]] if not pre and "unknown" in named else None
    description["model"] |= {"type": "BPE", "vocab": vocabulary, "unk_token": unknown}

    for text in vocabulary.keys() & _ENDS:
        types[vocabulary[text]] = _Type.CONTROL
    # Phi-3's markers take the white space after them, which a file has no key for.
    strips = not pre and keys.get("general.architecture") == "phi3"
    added_types = {_Type.UNKNOWN, _Type.CONTROL, _Type.USER_DEFINED, _Type.UNUSED}
    description["added_tokens"] = [
        dict.fromkeys(("single_word", "lstrip", "normalized"), False)
        | {"id": token, "content": text, "special": kind != _Type.USER_DEFINED}
        | {"rstrip": strips and text not in ("<unk>", "<s>", "<|endoftext|>")}
        for token, (text, kind) in enumerate(zip(tokens, types))
        if kind in added_types and text
    ]
    if keys.get(_PREFIX + "add_bos_token", not pre or pre.adds_start) and "bos" in named:
        single = [{"SpecialToken": {"id": "start", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
        description["post_processor"] = {
            "type": "TemplateProcessing",
            "single": single,
            "pair": [*single, {"Sequence": {"id": "B", "type_id": 1}}],
            "special_tokens": {"start": {"id": "start", "ids": [named["bos"]], "tokens": [tokens[named["bos"]]]}},
        }
    return {"version": "1.0", **description}


def _byte_level(keys: Mapping[str, Any], pre: _PreTokenizer) -> dict[str, Any]:
    as_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    splits = [{"type": "Split", "pattern": {"Regex": p}, "behavior": "Isolated", "invert": False} for p in pre.patterns]
    return {
        "normalizer": pre.normalizer and {"type": pre.normalizer},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, as_bytes]},
        "model": {"merges": _array(keys, "merges", {str}), "ignore_merges": pre.takes_whole_words},
        "decoder": as_bytes,
    }


def _sentencepiece(keys: Mapping[str, Any], tokens: list[str], types: list[int]) -> dict[str, Any]:
    """It joins the two neighbours that make the piece with the highest score, so each way to split one is a merge."""
    scores = _array(keys, "scores", {float, int}, [0.0] * len(tokens))
    pieces = {text: score for text, score, kind in zip(tokens, scores, types) if kind == _Type.NORMAL}
    ranked = [
        (-score, -cut, -len(text), text[:cut], text[cut:])
        for text, score in pieces.items()
        if len(text) <= _LONGEST_PIECE
        for cut in range(1, len(text))
        if text[:cut] in pieces and text[cut:] in pieces
    ]
    ranked.sort(key=lambda merge: merge[:3])
    normalizers: list[dict[str, Any]] = [{"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}]
    decoders: list[dict[str, Any]] = [{"type": "Replace", "pattern": {"String": _SPACE}, "content": " "}]
    decoders += [{"type": "ByteFallback"}, {"type": "Fuse"}]
    if keys.get(_PREFIX + "add_space_prefix", True):
        normalizers.insert(0, {"type": "Prepend", "prepend": _SPACE})
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "model": {"merges": [merge[3:] for merge in ranked], "byte_fallback": "<0x00>" in tokens, "fuse_unk": True},
        "decoder": {"type": "Sequence", "decoders": decoders},
    }


def _array(keys: Mapping[str, Any], key: str, kinds: set[type], default: list[Any] | None = None) -> list[Any]:
    """One that has a default has an item for each token."""
    if _PREFIX + key not in keys and default is not None:
        return default
    items = keys.get(_PREFIX + key)
    if not isinstance(items, list) or not kinds.issuperset(map(type, items)):
        raise ValueError(f"{_PREFIX}{key} is missing, or is not an array of the right type")
    if default is not None and len(items) != len(default):
        raise ValueError(f"{_PREFIX}{key} has {len(items)} items for {len(default)} tokens")
    return items.copy()
