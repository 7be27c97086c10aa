"""Plain texts as the examples of a language model, or of an encoder of sentences."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..decoding.as_written import empty_cache
from ..decoding.roles import BRANCH, Roles, find_roles
from ..errors import ValidationError
from ..generate.model_files import TokenizerName, find_files
from ..generate.model_settings import context_length
from ..generate.tokenizer import tokenizer_in
from ..ir.data_types import Array
from ..model import Model

MAX_TOKENS, MAX_PIECES = 128, 32

_MOST_TEXTS = 128
_CHARACTERS_READ = 16 * MAX_TOKENS * MAX_PIECES  # Of one text.
_LEAST_PIECES, _LEAST_TOKENS = 8, 32
_JUDGED_POSITIONS = 64  # Each has a whole vocabulary of logits.
_SHORT_TOKENS, _TIMED_PAST = 24, 64
_IDS = "input_ids"
_BESIDE_IDS = ("attention_mask", "position_ids", "token_type_ids")


class Texts:
    def __init__(self, model: Model, tokenizer: TokenizerName) -> None:
        self._inputs, self._roles = model.inputs, None
        if not (_IDS in self._inputs and self._inputs.keys() <= {_IDS, *_BESIDE_IDS}):
            self._roles = _roles_of(model)
        sources = find_files(model, tokenizer)
        self._tokenizer = tokenizer_in(sources[0])
        self._length = min(MAX_TOKENS, context_length(model, sources))
        self.is_decoder = self._roles is not None
        self.judged_outputs = {n: o for n, o in model.outputs.items() if not self._roles or n == self._roles.logits}

    def examples(self, texts: Sequence[str]) -> list[dict[str, Any]]:
        """A decoder's texts are joined and cut into pieces of one length, which one executable serves."""
        distinct = [text for text in dict.fromkeys(texts) if text.strip()]
        spread = distinct[:: len(distinct) // (_MOST_TEXTS + 1) + 1]
        encoded = [ids for text in spread if (ids := self._tokenizer.encode(text[:_CHARACTERS_READ]))]
        if not encoded:
            raise TypeError("optimize: the texts are empty; give some that are like those the model will get")
        if not self.is_decoder:
            return [self._feeds(ids[:-1][: self._length - 1] + ids[-1:]) for ids in encoded]
        start = [token for token in self._tokenizer.encode("")[:1] if encoded[0][0] == token]
        share = max(MAX_TOKENS * MAX_PIECES // len(encoded), MAX_TOKENS)
        stream = [token for ids in encoded for token in ids[:share]][len(start) :]
        # Short ones, if there would otherwise be too few to judge by.
        length = max(min(self._length - len(start), max(len(stream) // _LEAST_PIECES, _LEAST_TOKENS), len(stream)), 1)
        firsts = range(0, max(len(stream) - length, 0) + 1, length)
        return [self._feeds(start + stream[i : i + length]) for i in firsts[:: (len(firsts) - 1) // MAX_PIECES + 1]]

    def judged(self, results: Mapping[str, Array]) -> dict[str, Array]:
        """A decoder's later logits tell what its cache has suffered."""
        if self._roles is None:
            return dict(results)
        logits = results[self._roles.logits]
        step = -(-logits.shape[1] // _JUDGED_POSITIONS) if logits.ndim == 3 else 1
        return {self._roles.logits: logits[:, ::-step].copy() if step > 1 else logits}

    def shortened(self, example: Mapping[str, Any]) -> Mapping[str, Any]:
        """For measuring each of hundreds of operators."""
        return example if self._roles is None else self._feeds(example[self._roles.ids].ravel()[:_SHORT_TOKENS])

    def timed(self, exact: Model, examples: Sequence[Mapping[str, Any]]) -> Mapping[str, Any]:
        """A decoder's speed is that of one more token."""
        if (roles := self._roles) is None or roles.state:
            return examples[0]
        ids = examples[0][roles.ids].ravel()[:_TIMED_PAST]
        if len(ids) == 1:
            return examples[0]
        results = exact.run(self._feeds(ids[:-1]))
        made = {name: roles.make(name, ids[-1:], len(ids) - 1) for name in roles.made}
        return {**roles.constants, **made, **{name: results[cache.output] for name, cache in roles.cache.items()}}

    def _feeds(self, tokens: Sequence[int] | Array) -> dict[str, Any]:
        ids = np.asarray(tokens)
        if (roles := self._roles) is None:
            rows = {_IDS: ids} | dict(zip(_BESIDE_IDS, (np.ones_like(ids), np.arange(len(ids)), np.zeros_like(ids))))
            return {name: rows[name].astype(found.data_type)[None] for name, found in self._inputs.items()}
        constants = {name: np.zeros_like(value) if name == BRANCH else value for name, value in roles.constants.items()}
        return {**constants, **empty_cache(roles), **{name: roles.make(name, ids, 0) for name in roles.made}}


def _roles_of(model: Model) -> Roles:
    advice = "optimize: the examples have to be input dicts, and not texts, since"
    try:
        roles = find_roles(model._name, model.inputs, model.outputs, None)
    except ValidationError as error:
        raise ValidationError(f"{advice} {error}") from error
    if more := sorted(roles.given.keys() - roles.zero_state):
        raise ValidationError(f"{advice} the model also needs {more}")
    if not roles.takes_chunks:
        raise ValidationError(f"{advice} the model takes one token at a time")
    return roles
