"""Decompositions of the recurrent operators: sequences into cells, and cells into arithmetic."""

from collections.abc import Sequence
from typing import Any

from ....ops import MLOperand
from ...rewriter import Rewriter
from .elementwise import scalar
from .movement import part
from .registry import decomposes

_DEFAULT_LAYOUT = {"gru": "zrn", "lstm": "iofg"}
_STATES = {"gru": ("hidden_state",), "lstm": ("hidden_state", "cell_state")}


@decomposes("gru", "lstm")
def _in_default_layout(b: Rewriter, op: str, layout: str, **arguments: Any) -> list[MLOperand] | None:
    if layout == _DEFAULT_LAYOUT[op]:
        return None
    for role in ("weight", "recurrent_weight", "bias", "recurrent_bias"):
        if role in arguments:
            gates = dict(zip(layout, b.split(arguments[role], len(layout), axis=1)))
            arguments[role] = b.concat([gates[name] for name in _DEFAULT_LAYOUT[op]], 1)
    return b.call(op, **arguments)


@decomposes("gru", "lstm")
def _unrolled(
    b: Rewriter, op: str, input: MLOperand, steps: int, direction: str, return_sequence: bool, **arguments: Any
) -> list[MLOperand]:
    def row(x: MLOperand, index: int) -> MLOperand:
        return b.reshape(part(b, x, 0, index, 1), x.shape[1:])

    def stacked(rows: Sequence[MLOperand], axis: int) -> MLOperand:
        shape = rows[0].shape
        parts = [b.reshape(x, (*shape[:axis], 1, *shape[axis:])) for x in rows]
        while len(parts) > 1:  # In groups, because one concat takes only so many.
            parts = [b.concat(parts[start : start + 1024], axis) for start in range(0, len(parts), 1024)]
        return parts[0]

    zeros = b.expand(scalar(b, 0, input), [input.shape[1], arguments["hidden_size"]])
    orders = {"forward": [1], "backward": [-1], "both": [1, -1]}[direction]
    last_states, sequences = [], []
    for side, order in enumerate(orders):
        own = {name: row(value, side) if isinstance(value, MLOperand) else value for name, value in arguments.items()}
        states = [own.pop(f"initial_{name}", zeros) for name in _STATES[op]]
        hidden = []
        for step in range(steps)[::order]:
            states = b.call(f"{op}_cell", input=row(input, step), **dict(zip(_STATES[op], states)), **own)
            hidden.append(states[0])
        last_states.append(states)
        sequences.append(hidden[::order])
    results = [stacked(sides, 0) for sides in zip(*last_states)]
    return [*results, stacked([stacked(hidden, 0) for hidden in sequences], 1)] if return_sequence else results


def _projected(
    b: Rewriter, x: MLOperand, weight: MLOperand, bias: MLOperand | None, layout: str
) -> dict[str, MLOperand]:
    return dict(zip(layout, b.split(b.gemm(x, weight, c=bias, b_transpose=True), len(layout), axis=1)))


@decomposes("gru_cell")
def _gru_cell(
    b: Rewriter,
    input: MLOperand,
    weight: MLOperand,
    recurrent_weight: MLOperand,
    hidden_state: MLOperand,
    hidden_size: int,
    reset_after: bool,
    layout: str,
    activations: Sequence[str],
    bias: MLOperand | None = None,
    recurrent_bias: MLOperand | None = None,
) -> MLOperand:
    gate, candidate = (getattr(b, name) for name in activations)
    x = _projected(b, input, weight, bias, layout)
    h = _projected(b, hidden_state, recurrent_weight, recurrent_bias, layout)
    update, reset = gate(x["z"] + h["z"]), gate(x["r"] + h["r"])
    if reset_after:
        recalled = reset * h["n"]
    else:
        recalled = _projected(b, reset * hidden_state, recurrent_weight, recurrent_bias, layout)["n"]
    return update * hidden_state + (1 - update) * candidate(x["n"] + recalled)


@decomposes("lstm_cell")
def _lstm_cell(
    b: Rewriter,
    input: MLOperand,
    weight: MLOperand,
    recurrent_weight: MLOperand,
    hidden_state: MLOperand,
    cell_state: MLOperand,
    hidden_size: int,
    layout: str,
    activations: Sequence[str],
    bias: MLOperand | None = None,
    recurrent_bias: MLOperand | None = None,
    peephole_weight: MLOperand | None = None,
) -> list[MLOperand]:
    gate, candidate, squash = (getattr(b, name) for name in activations)
    total = b.gemm(input, weight, b_transpose=True) + b.gemm(hidden_state, recurrent_weight, b_transpose=True)
    if biases := [vector for vector in (bias, recurrent_bias) if vector is not None]:
        total += sum(biases[1:], biases[0])
    gates = dict(zip(layout, b.split(total, 4, axis=1)))
    if peephole_weight is not None:
        for name, peephole in zip("iof", b.split(peephole_weight, 3)):
            gates[name] += peephole * cell_state
    cell = gate(gates["f"]) * cell_state + gate(gates["i"]) * candidate(gates["g"])
    return [gate(gates["o"]) * squash(cell), cell]
