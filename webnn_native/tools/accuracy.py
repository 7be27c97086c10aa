"""The error of some runs, in the terms in which `optimize` limits it."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ..ir.data_types import Array
from ..padding import MASK, padding_of
from ..quantize.accuracy import Judge, Verdict
from ..signature import MLOperandDescriptor


class Example(NamedTuple):
    feeds: Mapping[str, Array]
    exact: Mapping[str, Array]
    results: Mapping[str, Array]


def accuracy(
    examples: Sequence[Example], declared: Mapping[str, MLOperandDescriptor], steps: Collection[str] = ()
) -> Verdict:
    """Positions that an attention mask hides do not count. The outputs in `steps` are quantised numbers, not labels."""
    # The parts of a sequence may differ from one example to the next.
    names = [name for name in examples[0].exact if all(name in example.exact for example in examples)]
    described, pairs = {}, []
    for feeds, exact, results in examples:
        if any(name not in results or results[name].shape != exact[name].shape for name in names):
            return Verdict(math.inf)
        padding, got, wanted = padding_of(feeds, declared), {}, {}
        for name in names:
            pair = [np.asarray(side[name], np.float32 if name in steps else None) for side in (results, exact)]
            shape, sizes = tuple(declared[name].shape) if name in declared else (), exact[name].shape
            if (
                MASK in feeds
                and sizes[:2] == feeds[MASK].shape
                and (len(sizes) > 2 or (padding and name in padding.outputs))
            ):
                rows = padding.visible if padding else np.ones(sizes[:2], bool)
                pair, shape = [side[rows] for side in pair], (None, *shape[2:])
            (got[name], wanted[name]), described[name] = pair, MLOperandDescriptor(shape, "float32")
        pairs.append((got, wanted))
    judge = Judge(described, None)
    for _, wanted in pairs:
        judge.observe(wanted)
    return judge.verdict(pairs, is_bound=False)
