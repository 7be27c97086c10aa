"""Every operator in plain NumPy, for the reference backend and for folding.

A kernel takes the arguments of the builder's method, with arrays for operands. Kernels share no code with the
decompositions, so that comparing the two can find a mistake in either.
"""

from collections.abc import Sequence

import numpy as np

from ..ir.data_types import STORAGE, Array
from ..ir.graph import Node
from . import elementwise, images, low_precision, movement, private, recurrent, reduction, transformer
from .table import Kernel

KERNELS: dict[str, Kernel] = {
    **elementwise.KERNELS,
    **images.KERNELS,
    **low_precision.KERNELS,
    **movement.KERNELS,
    **private.KERNELS,
    **recurrent.KERNELS,
    **reduction.KERNELS,
    **transformer.KERNELS,
}


def evaluate(node: Node, inputs: Sequence[Array]) -> list[Array]:
    """The node's results, which may be views of its inputs."""
    kernel = KERNELS[node.op]
    if kernel.in_float64:
        inputs = [array.astype(np.float64) if array.dtype.kind == "f" else array for array in inputs]
    arguments = node.arguments(dict(zip(node.inputs, inputs)).__getitem__)
    if node.op == "quantize_linear":  # An array cannot tell int4 from int8.
        arguments["data_type"] = node.outputs[0].data_type
    with np.errstate(all="ignore"):
        results = kernel.function(**arguments)
        return [
            np.asarray(result).astype(STORAGE[value.data_type], copy=False)
            for result, value in zip(results if isinstance(results, list) else [results], node.outputs, strict=True)
        ]
