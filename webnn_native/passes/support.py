"""How a backend says what its native kernels are right for."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from ..ir import dims, windows
from ..ir.data_types import FLOATS, Types
from ..ir.dims import NeedsNumber
from ..ir.graph import Node
from ..ops.call import MAX_RANK
from .rewriter import Rewrite


@dataclass(frozen=True)
class Support:
    """The nodes for which a native kernel gives the specification's answer."""

    types: Types
    min_rank: int = 0
    max_rank: int = MAX_RANK
    when: Callable[[Node], bool] | None = None
    # Keeps values that the kernel mishandles away from it; see `guards`.
    guard: Rewrite | None = None

    def has_rank(self, rank: int) -> bool:
        return self.min_rank <= rank <= self.max_rank

    def covers(self, node: Node) -> bool:
        if node.data_type not in self.types or not self.has_rank(node.rank):
            return False
        try:
            return self.when is None or self.when(node)
        except NeedsNumber:
            return False


# A runtime's native kernels, by operator.
Table: TypeAlias = Mapping[str, Support]


def each(ops: str, support: Support) -> dict[str, Support]:
    return dict.fromkeys(ops.split(), support)


def having(**options: Any) -> Callable[[Node], bool]:
    return lambda node: all(node.options[name] == value for name, value in options.items())


def has_axes(node: Node) -> bool:
    """Runtimes take an empty list of axes to mean all of them."""
    return bool(node.options["axes"])


def pads_within_windows(node: Node) -> bool:
    """Whether every window of a pool holds some of the image. Runtimes refuse or disagree on one that does not."""
    window = {name: node.options[name] for name in ("window_dimensions", "strides", "dilations")}
    image = windows.rearranged(node.inputs[0].shape, node.options["layout"], "hw")
    pads = windows.whole_window_padding(image, node.options["padding"], node.options["output_sizes"], **window)
    return all(
        pad == 0
        or (pad < dims.number(window["window_dimensions"][index // 2]) and window["dilations"][index // 2] == 1)
        for index, pad in enumerate(pads)
    )


def resamples_without_ties(axes: list[int]) -> Callable[[Node], bool]:
    """Runtimes find source coordinates in floats, so they break ties at random. Whole magnifications have none."""

    def covers(node: Node) -> bool:
        x, sizes = node.inputs[0], dict(zip(node.options["axes"], node.options["sizes"]))
        if sorted(sizes) != axes:
            return False
        return (
            x.data_type in FLOATS if node.options["mode"] == "linear" else all(sizes[a] % x.shape[a] == 0 for a in axes)
        )

    return covers
