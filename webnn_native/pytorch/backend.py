"""The backend of `torch.compile(module, backend="webnn")`. PyTorch finds it through an entry point.

AOTAutograd turns Dynamo's graph into ATen operators that write to nothing, and redoes the writes and the aliasing
around it. `partition` then gives WebNN the operators that it computes as PyTorch does, and leaves the rest eager.
"""

import contextlib
import copy
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.exc import RestartAnalysis
from torch._functorch.aot_autograd import make_boxed_func
from torch.fx import GraphModule
from torch.utils._pytree import tree_leaves

from ..context import MLContext, create_context
from ..errors import FallbackWarning
from .fast_paths import expand_fast_paths
from .hazards import Hazards, cannot_be_traced, changes_layouts, overlap
from .partition import partition
from .piece import fall_back


def compile_graph(
    graph: GraphModule, example_inputs: Sequence[Any], options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Callable[..., Any]:
    """`mode` tunes Inductor, and means nothing here."""
    context = create_context(**(options or {}))
    if _records_gradients(graph):
        warnings.warn(
            'torch.compile(backend="webnn") leaves to PyTorch what needs gradients. Use torch.no_grad() for inference',
            FallbackWarning,
            stacklevel=1,
        )
        return graph.forward
    try:
        return graph.forward if cannot_be_traced(graph, example_inputs) else _compile(graph, example_inputs, context)
    except RestartAnalysis:  # Dynamo is asked to trace again, with a Python float as a constant.
        raise
    except Exception as error:
        fall_back(context, error)
        return graph.forward


def _compile(graph: GraphModule, example_inputs: Sequence[Any], context: MLContext) -> Callable[..., Any]:
    written: list[int] = []
    hazards, is_faithful = Hazards(), False

    def compile_aten(aten: GraphModule, inputs: Sequence[Any]) -> Any:
        nonlocal is_faithful
        facts = torch._guards.TracingContext.get().fw_metadata
        written.extend(index for index, fact in enumerate(facts.input_info) if fact.mutates_data)
        # AOTAutograd unwraps tensor subclasses, after which positions mean other things.
        is_faithful = len(inputs) == len(example_inputs) and hazards.survive(aten.graph)
        is_faithful = is_faithful and not changes_layouts(graph.graph, aten.graph, written, facts.output_info)
        weights = [i for i, example in enumerate(example_inputs) if _is_weight(example) and i not in written]
        return make_boxed_func(partition(aten, weights, context) if is_faithful else aten)

    plain = GraphModule(graph, copy.deepcopy(graph.graph))
    plain.meta = graph.meta
    expand_fast_paths(plain)
    with contextlib.ExitStack() as watching:
        # From inside the graph, so that AOTAutograd's own operators are not seen.
        with plain.graph.inserting_before(next(node for node in plain.graph.nodes if node.op != "placeholder")):
            plain.graph.call_function(lambda: watching.enter_context(hazards.start()))
        with plain.graph.inserting_before(plain.graph.output_node()):
            plain.graph.call_function(lambda: watching.close())
        plain.recompile()
        compiled = aot_autograd(fw_compiler=compile_aten)(plain, example_inputs)
    if not is_faithful:
        return graph.forward
    if not written:
        return compiled
    # Nothing guards a graph that was traced with separate inputs against a call in which they share memory.
    return lambda *args: (graph.forward if overlap(args, written) else compiled)(*args)


def _records_gradients(graph: GraphModule) -> bool:
    computed = [node.meta.get("example_value") for node in graph.graph.nodes if node.op != "placeholder"]
    return any(_has_history(value) for value in tree_leaves(computed) if isinstance(value, torch.Tensor))


def _has_history(tensor: torch.Tensor) -> bool:
    try:
        return tensor.grad_fn is not None
    except RuntimeError:  # It is a view of a parameter that was made under `no_grad`, and then written to.
        return False


def _is_weight(example: Any) -> bool:
    """Dynamo marks a module's buffers as static inputs."""
    return isinstance(example, torch.nn.Parameter) or hasattr(example, "_dynamo_static_input_type")
