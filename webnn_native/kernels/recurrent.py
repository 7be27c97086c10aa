"""Kernels of the recurrent operators."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..ir.data_types import Array
from . import elementwise
from .table import KernelTable


def _activations(names: Sequence[str]) -> list[Callable[[Array], Array]]:
    return [elementwise.KERNELS[name].function for name in names]


def _gates(x: Array, weight: Array, bias: Array | None, layout: str) -> dict[str, Array]:
    """`x @ weight.T + bias`, cut into the gates that `layout` names."""
    return dict(zip(layout, np.split(x @ weight.T + (0 if bias is None else bias), len(layout), axis=1)))


def _gru_cell(
    input: Array,
    weight: Array,
    recurrent_weight: Array,
    hidden_state: Array,
    hidden_size: int,
    reset_after: bool,
    layout: str,
    activations: Sequence[str],
    bias: Array | None = None,
    recurrent_bias: Array | None = None,
) -> Array:
    gate, candidate = _activations(activations)
    x = _gates(input, weight, bias, layout)
    h = _gates(hidden_state, recurrent_weight, recurrent_bias, layout)
    update, reset = gate(x["z"] + h["z"]), gate(x["r"] + h["r"])
    if reset_after:
        new = candidate(x["n"] + reset * h["n"])
    else:
        new = candidate(x["n"] + _gates(reset * hidden_state, recurrent_weight, recurrent_bias, layout)["n"])
    return update * hidden_state + (1 - update) * new


def _lstm_cell(
    input: Array,
    weight: Array,
    recurrent_weight: Array,
    hidden_state: Array,
    cell_state: Array,
    hidden_size: int,
    layout: str,
    activations: Sequence[str],
    bias: Array | None = None,
    recurrent_bias: Array | None = None,
    peephole_weight: Array | None = None,
) -> list[Array]:
    gate, candidate, squash = _activations(activations)
    x = _gates(input, weight, bias, layout)
    h = _gates(hidden_state, recurrent_weight, recurrent_bias, layout)
    total = {name: x[name] + h[name] for name in layout}
    if peephole_weight is not None:
        for name, peephole in zip("iof", np.split(peephole_weight, 3)):
            total[name] += peephole * cell_state
    cell = gate(total["f"]) * cell_state + gate(total["i"]) * candidate(total["g"])
    return [gate(total["o"]) * squash(cell), cell]


def _over_sequence(cell: Callable[..., Any], *state_names: str) -> Callable[..., list[Array]]:
    def kernel(input: Array, steps: int, direction: str, return_sequence: bool, **arguments: Any) -> list[Array]:
        backward = {"forward": [False], "backward": [True], "both": [False, True]}[direction]
        zeros = np.zeros((len(backward), input.shape[1], arguments["hidden_size"]))
        states = {name: arguments.pop(f"initial_{name}", zeros).copy() for name in state_names}
        sequence = np.zeros((steps, *zeros.shape))
        for side, is_backward in enumerate(backward):
            own = {name: value[side] if isinstance(value, np.ndarray) else value for name, value in arguments.items()}
            for step in range(steps)[:: -1 if is_backward else 1]:
                new = cell(input[step], **{name: state[side] for name, state in states.items()}, **own)
                for state, value in zip(states.values(), new if isinstance(new, list) else [new]):
                    state[side] = value
                sequence[step, side] = states["hidden_state"][side]
        return [*states.values(), sequence] if return_sequence else [*states.values()]

    return kernel


KERNELS = KernelTable()
KERNELS.computing(
    gru=_over_sequence(_gru_cell, "hidden_state"),
    gru_cell=_gru_cell,
    lstm=_over_sequence(_lstm_cell, "hidden_state", "cell_state"),
    lstm_cell=_lstm_cell,
)
