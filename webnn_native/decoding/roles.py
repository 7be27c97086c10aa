"""What each input and output of a language model is for."""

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
NEW, PAST, CAPACITY = map(dims.named, ("_new", "_past", "_room"))
LENGTHS = frozenset({str(NEW), str(PAST)})

# Optimum's merged form is an `If` on this input: one branch starts a cache, and the other continues it.
BRANCH = "use_cache_branch"
_ALWAYS_ONE = (BRANCH, "num_logits_to_keep", "logits_to_keep")
_USUAL_IDS = ("decoder_input_ids", "input_ids")
_PAST, _PRESENT = "past_key_values", "present"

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
    unread: frozenset[str] = frozenset()  # Those that are needed only for that.

    @property
    def takes_chunks(self) -> bool:
        return self.made[self.ids][0][-1] == NEW

    def make(self, name: str, ids: Array, past: int) -> Array:
        shape, data_type = self.made[name]
        if name == self.ids:
            values = ids
        elif _is_mask(name):
            values = np.ones(past + len(ids), np.int8)
        else:
            values = np.arange(past, past + len(ids))
        return values.astype(STORAGE.get(data_type, data_type)).reshape((1,) * (len(shape) - 1) + (-1,))


def find_roles(model: str, inputs: _Descriptors, outputs: _Descriptors, cache: Mapping[str, str] | None) -> Roles:
    """By their names, as Hugging Face's exporters and onnxruntime-genai give them."""
    usual = {name: name.replace(_PAST, _PRESENT, 1) for name in inputs if name.startswith(_PAST)}
    usual = {name: output for name, output in usual.items() if output in outputs}
    encoder_cache = {name: output for name, output in usual.items() if ".encoder." in name}
    pairs = {name: usual[name] for name in usual if name not in encoder_cache} if cache is None else cache
    _check_pairs(pairs, inputs, outputs)
    rest = [name for name in inputs if name not in pairs and name not in _ALWAYS_ONE]
    integers = [name for name in rest if "int" in inputs[name].data_type and len(inputs[name].shape) in (1, 2)]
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
    shapes = {name: (*(1,) * (len(inputs[name].shape) - 1), PAST + new if _is_mask(name) else new) for name in made}
    caches = {name: _cache_shape(shape_of(name), outputs[output]) for name, output in pairs.items()}
    if fixed := [name for name, shape in caches.items() if PAST not in shape]:
        refuse("its cache has no dynamic dimension to grow along", fixed)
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
        {name: shape_of(name) for name in given},
        {name: output for name, output in encoder_cache.items() if name in given and BRANCH in inputs},
    )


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
        shape = tuple(theirs if isinstance(theirs, int) else own for own, theirs in zip(shape, output.shape))
    named = [axis for axis, size in enumerate(shape) if not isinstance(size, int)]
    growing = len(shape) - 2 if len(shape) - 2 in named else next(reversed(named), None)
    return tuple(PAST if axis == growing else size for axis, size in enumerate(shape))
