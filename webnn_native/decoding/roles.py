"""What each input and output of a language model is for."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, NoReturn

import numpy as np

from ..errors import ValidationError
from ..ir import dims
from ..ir.data_types import FLOATS, STORAGE, Array
from ..ir.dims import Dim, Shape
from ..signature import MLOperandDescriptor

# How many tokens a step adds, how many came before them, and how many the cache's memory has capacity for.
NEW, PAST, CAPACITY = map(dims.named, ("_new", "_past", "_capacity"))
# How many sequences a step's tokens belong to, in equal shares, and for how many of the last ones it gives logits.
BATCH, SCORED = map(dims.named, ("_batch", "_scored"))
LENGTHS = frozenset({str(NEW), str(PAST)})

# Optimum's merged form is an `If` on this input: one branch starts a cache, and the other continues it.
BRANCH = "use_cache_branch"
_ALWAYS_ONE = (BRANCH, "num_logits_to_keep", "logits_to_keep")
_USUAL_IDS = ("decoder_input_ids", "input_ids")
_PAST, _PRESENT = "past_key_values", "present"
_DIRECTIONS = frozenset(
    [
        "in",
        "input",
        "init",
        "initial",
        "old",
        "past",
        "prev",
        "previous",
        "out",
        "output",
        "new",
        "next",
        "present",
        "updated",
    ]
)

_Descriptors = Mapping[str, MLOperandDescriptor]


class CacheInput(NamedTuple):
    output: str
    shape: Shape  # With `PAST` on one axis. Another may be a name that the file does not give the size of.
    data_type: str


@dataclass(frozen=True)
class Roles:
    ids: str
    logits: str
    vocabulary: int | None
    made: Mapping[str, tuple[Shape, str]]  # The ids, masks and positions, which the decoder makes at each step.
    constants: Mapping[str, Array]
    cache: Mapping[str, CacheInput]
    given: Mapping[str, Shape]  # The inputs that the user gives.
    encoder_cache: Mapping[str, str]  # Those of them that the model can also make by itself, with their outputs.
    state: Mapping[str, str]  # Those that only start a recurrent state, with the outputs that carry it on.
    zero_state: frozenset[str]  # The states that start as zeros unless they are given.
    unread: frozenset[str] = frozenset()  # The inputs that are needed only to make the encoder's cache.

    @property
    def takes_chunks(self) -> bool:
        return self.made[self.ids][0][-1] == NEW

    @property
    def continues_token_by_token(self) -> bool:
        """A graph that is exported only to continue a cache is traced with one token, and so lacks a causal mask."""
        return not self.takes_chunks or BRANCH in self.constants or any(".encoder." in name for name in self.given)

    def make(self, name: str, ids: Array, past: int) -> Array:
        shape, data_type = self.made[name]
        if name == self.ids:
            values = ids
        elif _is_mask(name):
            values = np.ones(past + len(ids), np.int8)
        else:
            values = np.arange(past, past + len(ids))
        made = np.empty((*dims.numbers(shape[:-1]), len(values)), STORAGE.get(data_type, data_type))
        made[...] = values
        return made


def find_roles(model: str, inputs: _Descriptors, outputs: _Descriptors, cache: Mapping[str, str] | None) -> Roles:
    """By their names, as Hugging Face's exporters and onnxruntime-genai give them."""
    usual = {name: re.sub(f"^({_PAST}|past)", _PRESENT, name) for name in inputs if name.startswith("past")}
    usual |= {name: name.replace("past", _PRESENT, 1) for name, output in usual.items() if output not in outputs}
    usual = {name: output for name, output in usual.items() if output in outputs}
    encoder_cache = {name: output for name, output in usual.items() if ".encoder." in name}
    _check_pairs(named := {} if cache is None else cache, inputs, outputs)
    pairs = {name: usual[name] for name in usual if name not in encoder_cache} | dict(named)
    rest = [name for name in inputs if name not in pairs and name not in _ALWAYS_ONE]
    # Multimodal rotary embeddings take three rows of positions, which are alike for text.
    integers = [
        name
        for name in rest
        if "int" in inputs[name].data_type and 1 <= len(inputs[name].shape) <= 2 + _is_positions(name)
    ]
    candidates = [name for name in _USUAL_IDS if name in integers] or [
        name for name in integers if not (_is_mask(name) or _is_positions(name))
    ]
    ids = next(iter(candidates), None)
    # Beside decoder_input_ids, a plain attention_mask is the encoder's.
    prefix = "decoder_" if ids == _USUAL_IDS[0] else ""
    made = [
        name
        for name in rest
        if name == ids
        or (_is_positions(name) and name in integers)
        or (_is_mask(name) and name.startswith(prefix) and len(inputs[name].shape) == 2)
    ]
    given = [name for name in rest if name not in made]

    def refuse(problem: str, unplaced: list[str] = given) -> NoReturn:
        placed = f"It could not place the inputs {unplaced}" if unplaced else f"Its inputs are {list(inputs)}"
        raise ValidationError(f"{model} is not a decoder: {problem}. {placed}")

    if ids is None:
        refuse("no input holds token ids")
    if not pairs:
        refuse(f"it has no inputs {_PAST}.* with outputs {_PRESENT}.*, and cache= names no others")
    scores = [name for name, found in outputs.items() if name not in pairs.values() and found.data_type in FLOATS]
    logits = "logits" if "logits" in outputs else next(iter(scores), None) or refuse("no output holds logits")
    *batch, length = inputs[ids].shape
    if any(isinstance(size, int) and size != 1 for size in (*batch, length)):
        refuse(f"{ids} has the fixed shape {list(inputs[ids].shape)}, and cannot take one token", [ids])
    if by_token := [name for name in given if isinstance(length, str) and length in inputs[name].shape]:
        refuse("it needs more than an id and a position for each token", by_token)

    def shape_of(name: str) -> Shape:
        """For one sequence."""
        return tuple(
            size
            if isinstance(size, int)
            else 1
            if _is_batch(size, axis, batch)
            else dims.named(size or f"{name}[{axis}]")
            for axis, size in enumerate(inputs[name].shape)
        )

    new: Dim = 1 if length == 1 else NEW
    shapes = {
        name: (*(size if isinstance(size, int) else 1 for size in inputs[name].shape[:-1]), new + PAST * _is_mask(name))
        for name in made
    }
    caches = {name: _cache_shape(shape_of(name), outputs[output]) for name, output in pairs.items()}
    fixed = {name: pairs.pop(name) for name, shape in caches.items() if PAST not in shape}
    if not pairs and any(
        isinstance(inputs[name].shape[-1], int) or _is_positions(name) for name in made if name != ids
    ):
        refuse("its cache has no dynamic dimension to grow along", list(fixed))
    others = {name: outputs[name] for name in outputs.keys() - {logits, *pairs.values(), *fixed.values()}}
    state = {}
    for name in given:
        if not name.startswith(("encoder", "cross", _PAST)) and not _is_mask(name):
            alike = sorted(output for output, found in others.items() if _may_carry(inputs[name], found))
            if matching := [output for output in alike if _stem(output) == _stem(name)]:
                state[name] = matching[0]
            elif alike and cache is None:
                refuse(f"one of its outputs {alike} may carry {name!r} on; say in cache= which pairs there are", [name])
    return Roles(
        ids,
        logits,
        next((size for size in outputs[logits].shape[-1:] if isinstance(size, int)), None),
        {name: (shapes[name], inputs[name].data_type) for name in made},
        {
            name: np.ones((1,) * len(found.shape), found.data_type)
            for name, found in inputs.items()
            if name in _ALWAYS_ONE
        },
        {name: CacheInput(pairs[name], caches[name], inputs[name].data_type) for name in inputs if name in pairs},
        {name: shape_of(name) for name in given} | {name: caches[name] for name in fixed},
        {name: output for name, output in encoder_cache.items() if name in given and BRANCH in inputs},
        state | fixed,
        frozenset(fixed),
    )


def sizes_of(roles: Roles, given: Mapping[str, Array]) -> dict[str, int]:
    """What their dynamic dimensions stand for."""
    sizes: dict[str, int] = {}
    for name, array in given.items():
        for size, own in zip(roles.given[name], array.shape):
            if not isinstance(size, int) and sizes.setdefault(str(size), own) != own:
                raise ValidationError(f"{size} is {own} in the input {name!r}, but {sizes[str(size)]} in another")
    return sizes


def _may_carry(input: MLOperandDescriptor, output: MLOperandDescriptor) -> bool:
    if (input.data_type, len(input.shape)) != (output.data_type, len(output.shape)):
        return False
    return all(a == b or not (isinstance(a, int) and isinstance(b, int)) for a, b in zip(input.shape, output.shape))


def _stem(name: str) -> list[str]:
    """What `state_in` and `new_state` have in common."""
    return [word for word in re.split(r"[\W_]+", name.lower()) if word not in _DIRECTIONS]


def _is_mask(name: str) -> bool:
    return "mask" in name.lower() and not name.startswith(("encoder", "cross"))


def _is_positions(name: str) -> bool:
    return "position" in name.lower() or name.lower() in ("pos", "input_pos", "pos_ids")


def _is_batch(size: str | None, axis: int, batch: list[int | str | None]) -> bool:
    return axis == 0 if size is None else size in batch or size in ("batch", "batch_size")


def _check_pairs(pairs: object, inputs: _Descriptors, outputs: _Descriptors) -> None:
    if not isinstance(pairs, Mapping):
        raise ValidationError(f"cache must be a dict from input names to output names; got {type(pairs).__name__}")
    for kind, names, known in (("inputs", pairs.keys(), inputs), ("outputs", pairs.values(), outputs)):
        if unknown := [name for name in names if not isinstance(name, str) or name not in known]:
            raise ValidationError(f"cache names the {kind} {unknown}, but the model has {list(known)}")


def _cache_shape(shape: Shape, output: MLOperandDescriptor) -> Shape:
    """The output may have numbers where the input has names, as for the head size in onnxruntime-genai's files."""
    if len(output.shape) == len(shape):
        # Along the tokens of keys and values, the output's number is the window that the model keeps.
        told = [None if (len(shape), axis) == (4, 2) else size for axis, size in enumerate(output.shape)]
        shape = tuple(theirs if isinstance(theirs, int) else own for own, theirs in zip(shape, told))
    named = [axis for axis, size in enumerate(shape) if not isinstance(size, int)]
    growing = len(shape) - 2 if len(shape) - 2 in named else next(reversed(named), None)
    return tuple(PAST if axis == growing else size for axis, size in enumerate(shape))
