"""Which graphs are worth capturing, and the form that they need.

WebGPU records its shaders but not its copies, so a replay would leave an earlier run's data wherever a kernel copies.
"""

import functools
import threading
from collections.abc import Callable, Container
from typing import TypeVar

from ...errors import OperationError
from ...formats.onnx.emitter import ELEMENT_TYPES
from ...ir.data_types import Array
from ...ir.graph import Graph
from ...runtime.executable import Buffers, Executable
from .session import Prepared
from .vendors import WEBGPU

_Result = TypeVar("_Result")
_LEAST_NODES = 8  # Below this, launching the kernels costs less than the copies into fixed buffers.
_COPYING = ("scatter_elements", "scatter_nd")  # Their input, before they change it.
_EXPANDED = [ELEMENT_TYPES[name] for name in ("float16", "float32", "int32", "uint32")]


def can_be_captured(graph: Graph, provider: str) -> bool:
    copies = provider == WEBGPU and any(node.op in _COPYING for node in graph.nodes)
    return len(graph.nodes) >= _LEAST_NODES and not copies


class CapturingIfAble(Executable):
    """Some kernels tell only when they run that they cannot be captured. A plain session then takes over."""

    def __init__(self, capturing: Executable, plain: Callable[[], Executable]) -> None:
        self._serving, self._plain = capturing, functools.cache(plain)

    def run(self, inputs: dict[str, Array]) -> dict[str, Array]:
        return self._on_either(lambda executable: executable.run(inputs))

    def dispatch(self, inputs: Buffers, outputs: Buffers) -> None:
        self._on_either(lambda executable: executable.dispatch(inputs, outputs))

    def _on_either(self, call: Callable[[Executable], _Result]) -> _Result:
        try:
            return call(self._serving)
        except OperationError as error:
            if "graph capture" not in str(error).lower():
                raise
        self._serving = self._plain()
        return call(self._serving)


def is_only_thread() -> bool:
    """While CUDA records, it fails the allocations of every other thread, whichever library makes them."""
    return sum(not type(thread).__module__.startswith("tqdm") for thread in threading.enumerate()) == 1


def for_capture(prepared: Prepared, provider: str, in_place: Container[str]) -> Prepared:
    prepared.options.enable_mem_pattern = False
    return _with_outputs_from_shaders(prepared, in_place) if provider == WEBGPU else prepared


def _with_outputs_from_shaders(prepared: Prepared, in_place: Container[str]) -> Prepared:
    """A `Reshape` into an output is a copy, and the runtime's own rewrites add some. So each gets an `Expand` last."""
    import onnx

    assert isinstance(prepared.model, bytes)
    model = onnx.ModelProto.FromString(prepared.model)
    graph, names = model.graph, dict(prepared.output_names)
    taken = [name for node in graph.node for name in (*node.input, *node.output)]
    one = max([*taken, *(found.name for found in graph.input)], key=len) + "_"
    graph.initializer.add(name=one, data_type=ELEMENT_TYPES["int64"], dims=[1], int64_data=[1])
    for index, (name, output) in enumerate(zip(names, graph.output)):
        if (
            name not in in_place
            and output.type.tensor_type.elem_type in _EXPANDED
            and output.type.tensor_type.shape.dim
        ):
            graph.node.add(op_type="Expand", input=[output.name, one], output=[f"{one}{index}"])
            names[name] = output.name = f"{one}{index}"
    disabled = [*prepared.disabled_optimizers, "ExpandElimination"]
    return prepared._replace(model=model.SerializeToString(), output_names=names, disabled_optimizers=disabled)
