"""The backend of `torch.compile(module, backend="webnn")`. PyTorch finds it through an entry point.

Dynamo hands over a graph whose arguments are everything that it reads: the data, the weights, and any size or number
that has varied. Runtimes are fast only with constant weights, so those are frozen into the exported model, which is
exported again if they change.
"""

import threading
import weakref
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NoReturn

import torch

from ..compile.shape_cache import ShapeCache
from ..context import MLContext, create_context
from ..errors import NotSupportedError
from .arguments import Arguments, FrozenWeight
from .export import load_torch
from .fast_paths import expand_fast_paths

_NO_GRADIENTS = (
    'torch.compile(backend="webnn") is for inference, and computes no gradients. '
    "Call the module under torch.no_grad(), or train it with another backend"
)


def compile_graph(
    graph: torch.fx.GraphModule, example_inputs: Sequence[Any], options: Mapping[str, Any] | None = None
) -> "CompiledFxGraph":
    expand_fast_paths(graph)
    return CompiledFxGraph(graph, Arguments(graph, example_inputs), create_context(**(options or {})))


class CompiledFxGraph:
    def __init__(self, graph: torch.fx.GraphModule, arguments: Arguments, context: MLContext) -> None:
        self._graph, self._arguments, self._context = graph, arguments, context
        # Dynamo gives one graph to every instance of a class, so there is an entry for each set of weights.
        self._by_weights: dict[Hashable, _ForWeights] = {}
        self._lock = threading.Lock()

    def __call__(self, *args: Any) -> Sequence[Any]:
        if torch.is_grad_enabled():
            if any(args[i].requires_grad and args[i].is_leaf for i in self._arguments.data):
                raise NotSupportedError(_NO_GRADIENTS)
            # Weights ask for gradients by default, even if nobody will use them. So only `backward` fails.
            if tracked := [arg for arg in args if isinstance(arg, torch.Tensor) and arg.requires_grad]:
                return _WithoutGradients.apply(lambda: self._run(args), *tracked)
        return self._run(args)

    def _run(self, args: Sequence[Any]) -> tuple[Any, ...]:
        kept, arguments = self._for_weights(args), self._arguments

        def export() -> _Export:
            return _Export(self._graph, arguments, args, self._context)

        constants = arguments.constant_values(args)
        exported = kept.builds.get(lambda: constants, export)
        if not exported.takes(args):  # The exporter fixed a size that Dynamo lets vary.
            exported = kept.builds.get(lambda: (constants, *(args[i].shape for i in arguments.data)), export)
        return exported.run(args)

    def _for_weights(self, args: Sequence[Any]) -> "_ForWeights":
        weights = [args[i] for i in self._arguments.weights]
        key = tuple(map(id, weights))
        with self._lock:
            kept = self._by_weights.get(key)
            if kept is None:
                for weight in weights:
                    weakref.finalize(weight, self._by_weights.pop, key, None).atexit = False
            if kept is None or not all(map(FrozenWeight.matches, kept.weights, weights)):
                kept = self._by_weights[key] = _ForWeights(weights)
        return kept


class _ForWeights:
    def __init__(self, weights: Sequence[torch.Tensor]) -> None:
        self.weights = [FrozenWeight(weight) for weight in weights]
        self.builds: ShapeCache[_Export] = ShapeCache()


class _Export:
    """The graph as a model, with the weights and the constants of one call."""

    def __init__(
        self, graph: torch.fx.GraphModule, arguments: Arguments, args: Sequence[Any], context: MLContext
    ) -> None:
        self._arguments = arguments
        with torch.inference_mode(False), torch.no_grad():
            # Copies, since the exporter would take one tensor that is passed twice for one input.
            data = tuple(args[i].detach().to("cpu", copy=True) for i in arguments.data)
            dynamic = tuple(dict.fromkeys(axes, torch.export.Dim.AUTO) or None for axes in arguments.dynamic_axes)
            module = TracedGraph(graph, arguments, args).eval()
            self._model = load_torch(module, (data,), context, dynamic_shapes=(dynamic,) if any(dynamic) else None)
        self._input_names = list(self._model.inputs)
        self._fixed = [
            (index, axis, found.shape[axis])
            for index, found, axes in zip(arguments.data, self._model.inputs.values(), arguments.dynamic_axes)
            for axis in axes
            if isinstance(found.shape[axis], int)
        ]
        self._results = [node.meta["example_value"] for node in graph.graph.output_node().args[0]]

    @property
    def held_bytes(self) -> int:
        return len(self._model._interface.content or b"")

    def takes(self, args: Sequence[Any]) -> bool:
        return all(args[index].shape[axis] == size for index, axis, size in self._fixed)

    def run(self, args: Sequence[Any]) -> tuple[Any, ...]:
        feeds = {name: args[i].numpy(force=True) for name, i in zip(self._input_names, self._arguments.data)}
        arrays = list(self._model.run(feeds).values())
        for index, array in zip(self._arguments.changed, arrays[len(self._results) :]):
            args[index].copy_(torch.from_numpy(array))
        return tuple(
            torch.from_numpy(array).to(example.device) if isinstance(example, torch.Tensor) else array.item()
            for example, array in zip(self._results, arrays)
        )


class TracedGraph(torch.nn.Module):  # type: ignore[misc]
    """The graph as a function of its data alone. After its own results it returns the arguments that it changes."""

    def __init__(self, graph: torch.fx.GraphModule, arguments: Arguments, args: Sequence[Any]) -> None:
        super().__init__()
        self._graph, self._arguments = graph, arguments
        self._constants = {index: args[index] for index in arguments.constants}
        for index in arguments.weights:
            self.register_buffer(arguments.names[index], args[index].detach().to("cpu"))

    def forward(self, data: Sequence[torch.Tensor]) -> tuple[Any, ...]:
        arguments = self._arguments
        args = self._constants | dict(zip(arguments.data, data))
        args |= {index: getattr(self, arguments.names[index]) for index in arguments.weights}
        args |= {index: args[tensor].shape[axis] for index, (tensor, axis) in arguments.sizes.items()}
        args |= {index: args[index].clone() for index in arguments.changed}
        results = self._graph(*(args[index] for index in range(len(args))))
        return *results, *(args[index] for index in arguments.changed)


class _WithoutGradients(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, run: Any, *tracked: torch.Tensor) -> Any:
        return run()

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> NoReturn:
        raise NotSupportedError(_NO_GRADIENTS)
