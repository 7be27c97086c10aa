"""The error of one run, in the terms in which `optimize` limits it."""

import math
from collections.abc import Collection, Mapping

import numpy as np

from ..ir.data_types import Array
from ..padding import padding_of
from ..quantize.accuracy import Judge, Verdict
from ..signature import MLOperandDescriptor


def accuracy(
    results: Mapping[str, Array],
    exact: Mapping[str, Array],
    declared: Mapping[str, MLOperandDescriptor],
    feeds: Mapping[str, Array],
    steps: Collection[str] = (),
) -> Verdict:
    """Positions that an attention mask hides do not count. The outputs in `steps` are quantised numbers, not labels."""
    if any(name not in results or results[name].shape != array.shape for name, array in exact.items()):
        return Verdict(math.inf)
    padding, got, wanted, described = padding_of(feeds, declared), {}, {}, {}
    for name, array in exact.items():
        pair = [np.asarray(side[name], np.float32 if name in steps else None) for side in (results, exact)]
        shape = tuple(declared[name].shape) if name in declared else ()
        if padding and array.shape[:2] == padding.visible.shape and (array.ndim > 2 or name in padding.outputs):
            pair, shape = [side[padding.visible] for side in pair], (None, *shape[2:])
        (got[name], wanted[name]), described[name] = pair, MLOperandDescriptor(shape, "float32")
    judge = Judge(described, None)
    judge.observe(wanted)
    return judge.verdict([(got, wanted)], is_bound=False)
