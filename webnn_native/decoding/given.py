"""The inputs that the user gives a decoder, such as an encoder's output."""

from collections.abc import Mapping

import numpy as np

from ..errors import ValidationError
from ..importers.source import inner_type
from ..ir import arrays, dims
from ..ir.data_types import Array
from ..model import Model
from .as_written import empty_cache, run_once
from .roles import Roles, sizes_of


def checked(model: Model, roles: Roles, inputs: object) -> dict[str, Array]:
    """Copies of them, since they hold beyond the call."""
    if not isinstance(inputs, Mapping):
        raise ValidationError(f"inputs must be a dict with keys among {list(roles.given)}; got {type(inputs).__name__}")
    if unknown := [name for name in inputs if name not in roles.given]:
        raise ValidationError(f"inputs may have {list(roles.given)}, and the decoder makes the others; got {unknown}")
    copies = {}
    for name, value in inputs.items():
        what, shape = f"input {name!r}", roles.given[name]
        array = arrays.as_array(value, what)
        fits = (size == own if isinstance(size, int) else own for size, own in zip(shape, array.shape))
        if array.ndim != len(shape) or not all(fits):
            raise ValidationError(f"{what} must have the shape {list(shape)}, with no 0; got {list(array.shape)}")
        copies[name] = arrays.convert(array, inner_type(model.inputs[name].data_type), what).copy()
    return copies


def completed(model: Model, roles: Roles, given: dict[str, Array]) -> dict[str, Array]:
    """With the keys and values of cross-attention, which Optimum's merged form computes only when it has no past."""
    zeros = {name: roles.given[name] for name in roles.zero_state if name not in given}
    given = given | {name: np.zeros(dims.numbers(shape), model.inputs[name].data_type) for name, shape in zeros.items()}
    lacking = [name for name in roles.given if name not in given]
    if roles.unread.issuperset(lacking):
        return given
    if missing := [name for name in lacking if name not in roles.encoder_cache]:
        raise ValidationError(f"the decoder could not place the model's inputs {missing}; give them in inputs")
    sizes = sizes_of(roles, given)
    placeholders = {
        name: np.zeros(
            [size if isinstance(size, int) else sizes.get(str(size), 0) for size in roles.given[name]],
            model.inputs[name].data_type,
        )
        for name in lacking
    }
    results = run_once(model, roles, np.zeros(1, np.int64), 0, given | placeholders | empty_cache(roles))
    return given | {name: results[roles.encoder_cache[name]] for name in lacking}
