"""A part of an ATen graph that runs on WebNN. Runtimes are fast only with constant weights, so those are exported."""

import collections
import threading
import warnings
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.fx import GraphModule
from torch.utils._python_dispatch import _disable_current_modes

from ..context import MLContext
from ..errors import FallbackWarning, NotSupportedError, ValidationError, WebNNError
from ..model import Model
from .export import load_torch
from .operators import example_size
from .weights import PerWeights

# An export takes seconds. After the first few, weights and shapes have to last some calls to earn one.
PROMPT_EXPORTS = 4
CALLS_TO_EARN_EXPORT = 16
_MAX_EXPORTS_KEPT = 8  # For one set of weights.
_MAX_SHAPES_COUNTED = 1024
_MAX_CARRIED_SIZE = 1 << 24
_TOLERANCE = 1e-3  # Of an output's largest value. It tells a mistranslation from rounding.

_exporting = threading.RLock()  # The exporter changes PyTorch's global state.


def fall_back(context: MLContext, cause: Exception) -> None:
    """For what should have run on WebNN, and did not."""
    message = f'torch.compile(backend="webnn") cannot run part of a graph: {cause}'
    if not context._arguments["fallback"]:
        raise NotSupportedError(message) from cause
    warnings.warn(f"{message}. It runs eagerly", FallbackWarning, stacklevel=1)


def is_reduced_precision(context: MLContext) -> bool:
    precision = context._arguments["precision"]
    return context._candidates.first.device == "npu" if precision is None else precision != "exact"


@dataclass
class _Exports:
    models: list[Model] = field(default_factory=list)
    waiting: collections.Counter[Hashable] = field(default_factory=collections.Counter)  # Calls, by their shapes.


class TorchPiece:
    """`inputs` and `outputs` are as they were traced: fake tensors, and symbolic sizes.

    `returned` are the positions of the outputs that go straight to the caller.
    """

    def __init__(
        self,
        graph: GraphModule,
        inputs: Sequence[Any],
        outputs: Sequence[torch.Tensor],
        weights: Collection[int],
        returned: Collection[int],
        context: MLContext,
    ) -> None:
        self._graph, self._context, self._returned = graph, context, returned
        self._arguments = _Arguments(inputs, weights)
        self._layouts = [_Layout(output) for output in outputs]
        self._exports = PerWeights(_Exports)
        self._exports_made = 0
        self._has_failed = False

    def run(self, *args: Any) -> Sequence[torch.Tensor]:
        arrays = None if self._has_failed else self._try_run(args)
        if arrays is None:
            arrays = [tensor.numpy(force=True) for tensor in self._run_eagerly(args)]
        return [layout.copy_of(array) for layout, array in zip(self._layouts, arrays)]

    def _run_eagerly(self, args: Sequence[Any]) -> Sequence[torch.Tensor]:
        results = self._graph(*args)
        for index in self._returned:
            self._layouts[index].follow(results[index])
        return results

    def _try_run(self, args: Sequence[Any]) -> list[Any] | None:
        data = self._arguments.data_of(args)
        # Runtimes differ from PyTorch in where a NaN spreads, and in which infinities make one.
        if data is None or any(array.size == 0 or _has_nan(array) for array in data):
            return None
        exports = self._exports.get([args[index] for index in self._arguments.weights])
        try:
            model = _find(exports.models, data) or self._export_if_earned(exports, args, data)
            arrays = None if model is None else _run(model, data)
        except (WebNNError, ValidationError) as error:
            fall_back(self._context, error)
            self._has_failed = True
            return None
        return None if arrays is None or any(map(_has_nan, arrays)) else arrays

    def _export_if_earned(self, exports: _Exports, args: Sequence[Any], data: Sequence[Any]) -> Model | None:
        with _exporting:
            if (model := _find(exports.models, data)) is not None or len(exports.models) == _MAX_EXPORTS_KEPT:
                return model
            if len(exports.waiting) == _MAX_SHAPES_COUNTED:
                exports.waiting.clear()
            # The first export most likely serves every shape.
            shapes = tuple(array.shape for array in data) if exports.models else None
            exports.waiting[shapes] += 1
            if self._exports_made >= PROMPT_EXPORTS and exports.waiting[shapes] < CALLS_TO_EARN_EXPORT:
                return None
            self._exports_made += 1
            model = self._export(args, data)
            exports.models.append(model)
            return model

    def _export(self, args: Sequence[Any], data: Sequence[Any]) -> Model:
        expected = self._run_eagerly(args)
        with _disable_current_modes(), torch.inference_mode(False), torch.no_grad():
            examples = tuple(torch.from_numpy(array.copy()) for array in data)
            axes = tuple(dict.fromkeys(axes, torch.export.Dim.AUTO) or None for axes in self._arguments.dynamic_axes)
            module = ExportedPiece(self._graph, self._arguments, args).eval()
            model = load_torch(module, (examples,), self._context, dynamic_shapes=(axes,) if any(axes) else None)
        if not is_reduced_precision(self._context) and not all(map(_agrees, _run(model, data), expected)):
            raise NotSupportedError("its export does not give PyTorch's result")
        return model


class _Arguments:
    """What each argument of a piece is to its export: a weight, data, or the size of an axis of the data."""

    def __init__(self, traced: Sequence[Any], weights: Collection[int]) -> None:
        shapes = {index: value.shape for index, value in enumerate(traced) if isinstance(value, torch.Tensor)}
        dynamic = {
            i: [a for a, size in enumerate(shape) if isinstance(size, torch.SymInt)] for i, shape in shapes.items()
        }
        self.weights = [index for index in weights if not dynamic[index]]
        self.tensors = [index for index in shapes if index not in self.weights]
        self.dynamic_axes = [dynamic[index] for index in self.tensors]
        places = {str(shapes[i][axis]): (place, axis) for place, i in enumerate(self.tensors) for axis in dynamic[i]}
        self.sizes: dict[int, tuple[int, int]] = {}
        # A size that no tensor has is passed as the length of one that nothing reads.
        self._carried = []
        for index, value in enumerate(traced):
            if index not in shapes:
                self.sizes[index] = places.get(str(value), (len(self.dynamic_axes), 0))
                if str(value) not in places:
                    self._carried.append(index)
                    self.dynamic_axes.append([0])

    def data_of(self, args: Sequence[Any]) -> list[Any] | None:
        """The export's inputs, or None if a number cannot be a size."""
        if not all(0 < args[index] <= _MAX_CARRIED_SIZE for index in self._carried):
            return None
        tensors = [args[index].numpy(force=True) for index in self.tensors]
        return tensors + [np.empty(args[index], np.uint8) for index in self._carried]


class ExportedPiece(torch.nn.Module):  # type: ignore[misc]
    """The graph as a function of its data alone."""

    def __init__(self, graph: GraphModule, arguments: _Arguments, args: Sequence[Any]) -> None:
        super().__init__()
        self._graph, self._arguments = graph, arguments
        for index in arguments.weights:
            self.register_buffer(f"weight_{index}", args[index].detach())

    def forward(self, data: Sequence[torch.Tensor]) -> Any:
        args = dict(zip(self._arguments.tensors, data))
        args |= {index: getattr(self, f"weight_{index}") for index in self._arguments.weights}
        args |= {index: data[place].shape[axis] for index, (place, axis) in self._arguments.sizes.items()}
        return self._graph(*(args[index] for index in range(len(args))))


class _Layout:
    """The strides that eager PyTorch gives a result. The views that follow it were traced with them."""

    def __init__(self, traced: torch.Tensor) -> None:
        strides = [example_size(stride) for stride in traced.stride()]
        self._strides = strides if all(isinstance(size, int) for size in traced.shape) else None
        self._order = _order_in_memory(traced)
        self._type = traced.dtype

    def follow(self, real: torch.Tensor) -> None:
        """A trace can be wrong about a kernel: that of batch norm makes a transposed input contiguous."""
        order = _order_in_memory(real)
        traced_axes, real_axes = ([axis for axis in axes if real.shape[axis] > 1] for axes in (self._order, order))
        if traced_axes != real_axes and real.numel():
            self._order, self._strides = order, None

    def copy_of(self, array: Any) -> torch.Tensor:
        """A copy, since a tensor on NumPy's memory cannot be resized, and two outputs of a model may be one array."""
        if self._strides is None:
            tensor = torch.empty_permuted(array.shape, self._order, dtype=self._type, device="cpu")
        else:
            tensor = torch.empty_strided(array.shape, self._strides, dtype=self._type, device="cpu")
        np.copyto(tensor.numpy(), array)
        return tensor


def _order_in_memory(tensor: torch.Tensor) -> list[int]:
    strides, sizes = ([example_size(number) for number in numbers] for numbers in (tensor.stride(), tensor.shape))
    return sorted(range(tensor.ndim), key=lambda axis: (-strides[axis], sizes[axis] == 1))


def _find(models: Sequence[Model], data: Sequence[Any]) -> Model | None:
    """The exporter may fix a size that Dynamo lets vary."""
    for model in models:
        pairs = (pair for found, array in zip(model.inputs.values(), data) for pair in zip(found.shape, array.shape))
        if all(size == given for size, given in pairs if isinstance(size, int)):
            return model
    return None


def _run(model: Model, data: Sequence[Any]) -> list[Any]:
    results = model.run(dict(zip(model.inputs, data)))
    return [results[name] for name in model.outputs]


def _has_nan(array: Any) -> bool:
    return array.dtype.kind == "f" and array.size > 0 and bool(np.isnan(array.max()))


def _agrees(array: Any, tensor: torch.Tensor) -> bool:
    expected = tensor.numpy(force=True)
    if (array.shape, array.dtype) != (expected.shape, expected.dtype):
        return False
    if array.dtype.kind != "f" or _has_nan(array):  # Rounding may tip a comparison, and a NaN is computed again.
        return True
    largest = np.abs(expected).max(initial=0, where=np.isfinite(expected))
    return bool(np.allclose(array, expected, rtol=0, atol=_TOLERANCE * largest))
