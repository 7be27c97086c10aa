"""What each argument of a graph from Dynamo is: data, a weight, a size, or a constant."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch

_SAMPLED_BYTES = 64


class Arguments:
    """An argument is referred to by its position."""

    def __init__(self, graph: torch.fx.GraphModule, examples: Sequence[Any]) -> None:
        placeholders = graph.graph.find_nodes(op="placeholder")
        traced = [node.meta["example_value"] for node in placeholders]
        self.names = [node.name for node in placeholders]
        self.data: list[int] = []
        self.weights: list[int] = []
        self.changed: list[int] = []  # The data that the graph writes to.
        numbers = []
        for index, (node, example) in enumerate(zip(placeholders, examples)):
            # Dynamo passes a Python float that has varied as a tensor, and reads it back with `item`.
            if not isinstance(example, torch.Tensor) or (node.users and all(u.target == "item" for u in node.users)):
                numbers.append(index)
            elif traced[index]._version:
                self.data.append(index)
                self.changed.append(index)
            else:
                (self.weights if _is_weight(example) else self.data).append(index)

        self.dynamic_axes = [
            [axis for axis, size in enumerate(traced[index].shape) if isinstance(size, torch.SymInt)]
            for index in self.data
        ]
        places = {
            str(traced[index].shape[axis]): (index, axis)
            for index, axes in zip(self.data, self.dynamic_axes)
            for axis in axes
        }
        # A number that is the size of an axis of the data follows it. Any other is a constant of the export.
        self.sizes = {index: places[str(traced[index])] for index in numbers if str(traced[index]) in places}
        self.constants = [index for index in numbers if index not in self.sizes]
        self._used_constants = [index for index in self.constants if placeholders[index].users]

    def constant_values(self, args: Sequence[Any]) -> Hashable:
        return tuple(args[i].item() if isinstance(args[i], torch.Tensor) else args[i] for i in self._used_constants)


def _is_weight(tensor: torch.Tensor) -> bool:
    """Dynamo marks a module's buffers as static inputs."""
    return isinstance(tensor, torch.nn.Parameter) or hasattr(tensor, "_dynamo_static_input_type")


class FrozenWeight:
    """Tells whether a weight still has the values that were exported, without reading all of it at each call."""

    def __init__(self, weight: torch.Tensor) -> None:
        self._held = weight.detach()  # So that no other tensor is given its address.
        self._stamp = _stamp(weight)
        # A write through `.data` leaves the stamp as it was, so a few of the bytes are watched too.
        is_viewable = weight.is_cpu and weight.is_contiguous() and weight.numel() > 0
        memory = self._held.reshape(-1).view(torch.uint8).numpy() if is_viewable else torch.empty(0).numpy()
        self._watched = memory[:: memory.size // _SAMPLED_BYTES | 1]  # An odd step reaches every byte of an element.
        self._sample = self._watched.tobytes()

    def matches(self, weight: torch.Tensor) -> bool:
        return _stamp(weight) == self._stamp and self._watched.tobytes() == self._sample


def _stamp(weight: torch.Tensor) -> Hashable:
    return weight.data_ptr(), None if weight.is_inference() else weight._version
