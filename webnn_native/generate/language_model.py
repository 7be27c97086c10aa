"""Text in and text out."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, Unpack

from ..context import MLContext
from ..decoding.sampling import checked_count
from ..errors import ValidationError
from ..loading import load
from ..model import Model
from ..placement import Placement
from .batch import Batch
from .chat_template import find_template
from .completion import Completion
from .detokenizer import Detokenizer
from .model_files import TokenizerName, find_files
from .model_settings import context_length, default_sampling, end_tokens
from .options import Options, Request
from .tokenizer import tokenizer_in

if TYPE_CHECKING:
    import onnx

    from .json_schema import JsonConstraint, Vocabulary

BATCH_SIZE = 16
_MOST_CHARACTERS_PER_TOKEN = 256

Prompt = str | Sequence[Mapping[str, Any]]


class PromptTooLong(ValueError):
    """It leaves no room for a new token."""


class LanguageModel:
    """A language model with its tokenizer, chat template and end tokens.

    `source` is what `load` takes, or a `Model`. `max_length` limits a prompt and its answer together, in tokens, and is
    the source's own by default. `tokenizer` names another file, folder or repository to take the tokenizer from.

    A prompt is a string, which is continued as it is, or a list of `{"role", "content"}` messages, which goes through
    the chat template. What it shares with the prompt before is not computed again. Threads take turns.
    """

    def __init__(
        self,
        source: Model | str | os.PathLike[str] | bytes | onnx.ModelProto,
        context: MLContext | None = None,
        *,
        max_length: int | None = None,
        tokenizer: TokenizerName = None,
    ) -> None:
        if max_length is not None:
            max_length = checked_count("max_length", max_length, 1)
        if isinstance(source, Model) and context is not None and context is not source._context:
            raise ValidationError("a Model runs on the context that it was loaded on; give this one to load")
        self._model = source if isinstance(source, Model) else load(source, context)
        sources = find_files(self._model, tokenizer)
        with ThreadPoolExecutor(1) as pool:  # Reading a tokenizer takes a third of a warm start, and frees the GIL.
            reading = pool.submit(tokenizer_in, sources[0])
            self._template = find_template(sources)
            self._sampling = default_sampling(sources)
            self._max_length = max_length or context_length(self._model, sources)
            self._single = self._last_run = Batch(self._model, self._max_length, 1)
        self._tokenizer = reading.result()
        self._ends = end_tokens(sources, self._tokenizer)
        self._lock = threading.Lock()
        self._holder: object = None  # Stands for the stream whose tokens `_single` has.
        self._several: Batch | None = None

    @property
    def model(self) -> Model:
        """The `Model` that it runs."""
        return self._model

    @property
    def placement(self) -> Placement:
        """Where each of the model's operators ran in the last step."""
        with self._lock:
            return self._last_run.sequences.placement

    def generate(self, prompt: Prompt, **options: Unpack[Options]) -> str:
        """The new text. It ends at an end token, at a string in `stop`, or after `max_new_tokens`, 256 by default.

        `temperature`, `top_k`, `top_p`, `min_p` and `repetition_penalty` are as in transformers, and come from
        generation_config.json where they are unset. `temperature=0` is greedy, and a `seed` makes sampling repeatable.
        With a `json_schema` the text is JSON that fits it, and running out of tokens first is an `OperationError`.
        `speculate=False` never checks several guessed tokens in one step, which changes only the speed.
        """
        return self._texts(self._start([prompt], options))[0]

    def stream(self, prompt: Prompt, **options: Unpack[Options]) -> Iterator[str]:
        """The text of `generate` in pieces, as it is made. None splits a character or has a part of a stop string."""
        (completion,) = self._start([prompt], options)
        return (piece for pieces in self._steps(completion) for piece in pieces)

    def generate_batch(self, prompts: Iterable[Prompt], **options: Unpack[Options]) -> list[str]:
        """What `generate` gives for each prompt, in order. Up to 16 share each step."""
        if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
            raise ValidationError(f"prompts must be a list of prompts; got {type(prompts).__name__}")
        return self._texts(self._start(list(prompts), options))

    def __repr__(self) -> str:
        return f"<LanguageModel of {self._model._name}, for up to {self._max_length} tokens>"

    def _start(self, prompts: Sequence[Prompt], options: Options) -> list[Completion]:
        """All that can be refused is, before any of it runs."""
        self._model._live()
        request, schema = Request.of(options, self._sampling), options.get("json_schema")
        constraint: JsonConstraint | None = None if schema is None else self._vocabulary.constraint(schema)
        completions = []
        for index, prompt in enumerate(prompts):
            ids = self._encode(prompt, f"prompt {index}" if prompts[1:2] else "the prompt")
            # An answer is a text of its own, so it lacks the space that some tokenizers put before each word.
            text = Detokenizer(self._tokenizer, ids if isinstance(prompt, str) else (), request.stops)
            own = constraint and constraint.copy()
            completions.append(Completion(ids, request, self._max_length, self._ends, text, own))
        return completions

    def _encode(self, prompt: Prompt, name: str) -> list[int]:
        if isinstance(prompt, str):
            text = prompt
        elif not isinstance(prompt, list | tuple) or not all(isinstance(message, Mapping) for message in prompt):
            raise ValidationError(f"{name} must be a string, or a list of messages; got {prompt!r:.200}")
        elif self._template is None:
            raise ValueError("the model has no chat template, so it can only continue a string")
        else:
            text = self._template.render(prompt)
        limit = f"max_length is {self._max_length} tokens, with the answer"
        if len(text) > self._max_length * _MOST_CHARACTERS_PER_TOKEN:
            raise PromptTooLong(f"{name} is too long: it has {len(text)} characters, and {limit}")
        # A template writes the start token itself, if the model has one.
        ids = self._tokenizer.encode(text, add_special_tokens=isinstance(prompt, str))
        if len(ids) >= self._max_length:
            raise PromptTooLong(f"{name} is too long: it has {len(ids)} tokens, and {limit}")
        if not ids:
            raise ValueError(f"{name} is empty")
        if (count := self._single.sequences.vocabulary) is not None and max(ids) >= count:
            known = f"the model knows {count} tokens"
            raise ValueError(f"{name} has the token {max(ids)}, but {known}; this may be another model's tokenizer")
        return ids

    @functools.cached_property
    def _vocabulary(self) -> Vocabulary:
        from .json_schema import Vocabulary

        return Vocabulary(self._tokenizer, self._ends)

    def _texts(self, completions: list[Completion]) -> list[str]:
        size = min(len(completions), BATCH_SIZE)
        with self._lock:
            if size <= 1:
                self._holder, self._last_run = None, self._single
            else:
                if self._several is None or self._several.size != size:
                    self._several = Batch(self._model, self._max_length, size)
                self._last_run = self._several
            self._last_run.run(completions)
        return ["".join(completion.take_pieces()) for completion in completions]

    def _steps(self, completion: Completion) -> Iterator[list[str]]:
        """The text of each step. No lock is held between two, so a stream may be left at any point.

        A stream that goes on after another call took its cache gets one of its own. Otherwise two that take turns
        would compute each other's prompts again for every token.
        """
        batch, mark = None, object()
        while not completion.is_done:
            with self._lock:
                if batch is None:
                    batch = self._last_run = self._single
                    self._holder = mark
                    batch.admit(completion)
                elif batch is self._single and self._holder is not mark:
                    batch = Batch(self._model, self._max_length, 1)
                batch.step({0: completion})
            yield completion.take_pieces()
