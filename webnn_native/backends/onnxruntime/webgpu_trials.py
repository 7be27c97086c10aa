"""What differs between WebGPU's devices. A shader is compiled when it first runs, so only a run tells."""

import functools
from collections.abc import Callable

import numpy as np

from ... import kernels
from ...errors import NotSupportedError, OperationError
from ...ir.graph import Graph
from ...ops.ir_builder import IRBuilder
from ...runtime.executable import DeviceLost, Executable

# From 32 queries on, attention takes another shader, which shuffles keys within a subgroup.
MOST_QUERIES_WITHOUT_TILES = 31


class WebGpuDevice:
    """Each trial runs when its answer is first needed."""

    def __init__(self, compile: Callable[[Graph], Executable]) -> None:
        self._compile = compile

    @functools.cached_property
    def has_float16(self) -> bool:
        b = IRBuilder()
        return self._is_right(b.finish({"y": b.cast(b.input("x", [4]), "float16")}))

    @functools.cached_property
    def attends_in_tiles(self) -> bool:
        """On Mesa's software driver, the result is wrong as soon as a query sees more than 8 keys."""
        b, length = IRBuilder(), MOST_QUERIES_WITHOUT_TILES + 9
        mask = np.zeros((1, 1, length, length), np.float32)
        mask[..., :3], mask[..., -3:] = -np.inf, np.finfo(np.float32).min
        q, k, v = (b.input(name, [1, length, 64]) for name in "qkv")
        return self._is_right(b.finish({"y": b._attention(q, k, v, heads=2, scale=0.2, mask=b.constant(mask))}))

    def _is_right(self, graph: Graph) -> bool:
        random, (node,) = np.random.default_rng(0), graph.nodes
        inputs = {name: random.standard_normal(value.sizes, np.float32) for name, value in graph.inputs.items()}
        try:
            result = self._compile(graph).run(inputs)["y"]
        except DeviceLost:
            raise
        except (NotSupportedError, OperationError):
            return False
        (expected,) = kernels.evaluate(node, [*inputs.values(), *(v.weight.array() for v in node.inputs if v.weight)])
        return bool(np.allclose(result, expected, rtol=2e-3, atol=1e-4))
