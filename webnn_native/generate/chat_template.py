"""A model's chat template, found and rendered as transformers does it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..errors import OperationError, ValidationError
from .gguf_tokenizer import named_tokens
from .model_files import ModelFiles, read_json, read_text
from .model_settings import spelling_in

_DEEPEST_MESSAGE = 24
_GGUF_ROLES = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}


class ChatTemplate:
    """A damaged one is an error only once it is used, since a string needs none."""

    def __init__(self, source: object, tokens: Mapping[str, str], name: object) -> None:
        self._source, self._tokens, self._name = source, tokens, name

    def render(self, messages: Sequence[Mapping[str, Any]]) -> str:
        """The conversation, up to where the assistant's next answer begins."""
        if not messages:
            raise ValueError("the prompt is empty: it has no messages")
        given = [_message(message) for message in messages]
        return self._compiled(
            {**self._tokens, "messages": given, "tools": None, "documents": None, "add_generation_prompt": True}
        )

    @functools.cached_property
    def _compiled(self) -> Callable[[Mapping[str, Any]], str]:
        from .sandbox import SandboxedTemplate  # Jinja takes a while to import.

        source = self._source
        if isinstance(source, list):  # Of several, for tools and the like.
            source = {str(one.get("name")): one.get("template") for one in source if isinstance(one, dict)}
        if isinstance(source, dict):
            source = source.get("default")
        if not isinstance(source, str):
            raise OperationError(f"the chat template in {self._name} is not a text, nor a list with a default one")
        return SandboxedTemplate(source, self._name).render


def find_template(sources: Sequence[ModelFiles]) -> ChatTemplate | None:
    """The first that there is. It may name the special tokens of any source."""
    tokens = {role: text for files in reversed(sources) for role, text in _special_tokens(files).items()}
    for files in sources:
        if files.gguf and (source := files.gguf.get("tokenizer.chat_template")):
            return ChatTemplate(source, tokens, files.tokenizer)
        for name in ("chat_template.jinja", "additional_chat_templates/default.jinja"):
            if source := read_text(path := files.beside_tokenizer(name)):
                return ChatTemplate(source, tokens, path)
        for name in ("tokenizer_config.json", "chat_template.json"):
            if source := read_json(path := files.beside_tokenizer(name)).get("chat_template"):
                return ChatTemplate(source, tokens, path)
    return None


def _special_tokens(files: ModelFiles) -> dict[str, str]:
    if files.gguf:
        named = named_tokens(files.gguf).items()
        return {_GGUF_ROLES[r]: files.gguf["tokenizer.ggml.tokens"][token] for r, token in named if r in _GGUF_ROLES}
    settings = files.tokenizer_settings()
    found = {key: value for key, value in settings.items() if key.endswith("_token")}
    if isinstance(extra := settings.get("extra_special_tokens"), dict):
        found |= extra
    return {key: text for key, value in found.items() if (text := spelling_in(value)) is not None}


def _message(message: Mapping[str, Any]) -> dict[str, Any]:
    plain = {key: value for key, value in _plain(message, 0).items() if value is not None}
    content = plain.get("content", "" if "tool_calls" in plain else None)
    if not isinstance(plain.get("role"), str) or not isinstance(content, str | list):
        raise ValidationError(f"a message must have a role and a content, as strings; got {message!r:.200}")
    if isinstance(content, list):  # Most templates would print the list itself.
        texts = [part.get("text") if isinstance(part, dict) else None for part in content]
        if not all(isinstance(text, str) for text in texts):
            raise ValidationError(f"each part of a message's content must have a text; got {content!r:.200}")
        plain["content"] = "".join(map(str, texts))
    return plain


def _plain(value: object, depth: int) -> Any:
    """A template can call the methods of what it is given, so it gets only what JSON has."""
    if depth > _DEEPEST_MESSAGE:
        raise ValueError(f"a message may be nested {_DEEPEST_MESSAGE} deep at most")
    if value is None or type(value) in (bool, int, float):
        return value
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, Mapping):
        return {str(key): _plain(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, depth + 1) for item in value]
    raise ValidationError(f"a message can hold only what JSON can; got {type(value).__name__}")
