"""Keeps a graph that has an input's value built in from answering for another value."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ..errors import ValidationError
from ..ir.data_types import Array


class FixedInputs(NamedTuple):
    inputs: Mapping[str, Array]

    def verify(self, inputs: Mapping[str, Array], sizes: Mapping[str, int]) -> None:
        for name, built_in in self.inputs.items():
            if not np.array_equal(inputs[name], built_in, equal_nan=True):
                raise ValidationError(
                    f"input {name!r} decides a shape or a branch, so this graph is only for its example value "
                    f"{built_in}; got {inputs[name]}. Build the model again for that, or use Model.run"
                )
