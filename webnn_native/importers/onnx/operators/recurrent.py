"""GRU, LSTM and RNN: WebNN's own operator where it is the same, else one step at a time."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ....ir import dims
from ....ops import Builder, MLOperand
from ....passes.legalize.decompositions.elementwise import scalar
from ....passes.legalize.decompositions.movement import part
from ..node import Invalid, OnnxNode, Unsupported, lowers
from .elementwise import converted
from .indexing import positions_along, reversed_within

MAX_UNROLLED_STEPS = 4096

_DIRECTIONS = {"forward": "forward", "reverse": "backward", "bidirectional": "both"}
_ORDERS = {"forward": [1], "backward": [-1], "both": [1, -1]}
_DEFAULT_ACTIVATIONS = {"GRU": ["sigmoid", "tanh"], "LSTM": ["sigmoid", "tanh", "tanh"], "RNN": ["tanh"]}
_PLAIN_ACTIVATIONS = {"relu", "sigmoid", "tanh"}
_LENGTHS, _PEEPHOLES = 4, 7
# How a padding step moves each gate, in ONNX's order, for the state to stay: GRU's z, and LSTM's i and f.
_HOLDING = {"GRU": [1, 0, 0], "LSTM": [-1, 0, 1, 0]}
# Their product saturates a sigmoid. The weight is like the others, so that it costs them no bits if they are quantised.
_HOLDING_WEIGHT, _HOLDING_INPUT = 1 / 16, 16_000

_Activation = Callable[[MLOperand], MLOperand]


@lowers("GRU", "LSTM", "RNN")
def _recurrent(n: OnnxNode) -> list[MLOperand]:
    n.refuse(input_forget=0, clip=None)
    b, batch_first, direction = n.b, n.attribute("layout", 0), _DIRECTIONS[n.choice("direction", *_DIRECTIONS)]

    def relaid(x: MLOperand) -> MLOperand:
        return b.transpose(x, permutation=[1, 0, 2]) if batch_first else x

    x, sides, each = relaid(n[0]), 2 if direction == "both" else 1, len(_DEFAULT_ACTIVATIONS[n.op])
    initial = [relaid(n[index]) if n.has(index) else None for index in ((5, 6) if n.op == "LSTM" else (5,))]
    names = [name.lower() for name in n.attribute("activations", _DEFAULT_ACTIVATIONS[n.op] * sides)]
    if len(names) < each * sides:
        raise Invalid(f"activations must have {each * sides} items; got {names}")
    activations = [names[side * each : (side + 1) * each] for side in range(sides)]
    lengths = n.tensor(_LENGTHS).values() if n.has(_LENGTHS) else None
    ragged = n.has(_LENGTHS) and (lengths is None or any(length != x.shape[0] for length in lengths.tolist()))
    # ONNX's output peephole sees the new cell state, and WebNN's the old.
    plain = set(names) <= _PLAIN_ACTIVATIONS and activations[0] == activations[-1] and not n.has(_PEEPHOLES)
    if plain and not ragged and n.op != "RNN":
        *states, sequence = _whole(n, x, n[1], initial, direction, activations[0])
    elif plain and n.op != "RNN" and names[0] == "sigmoid":
        *states, sequence = _ragged(n, x, initial, direction, activations[0])
    else:
        orders = _ORDERS[direction]
        results = [
            _unrolled(n, x, initial, side, order, activations[side], ragged) for side, order in enumerate(orders)
        ]
        *states, by_side = (_stacked(b, parts) for parts in zip(*results))
        sequence = b.transpose(by_side, permutation=[1, 0, 2, 3])
    if ragged:  # ONNX Runtime gives an empty sequence states of zeros, whatever they started as.
        has_steps = b.reshape(b.greater(n[_LENGTHS], scalar(b, 0, n[_LENGTHS])), [1, x.shape[1], 1])
        states = [b.where(has_steps, state, scalar(b, 0, x)) for state in states]
    return [b.transpose(sequence, permutation=[2, 0, 1, 3]) if batch_first else sequence, *map(relaid, states)]


def _whole(
    n: OnnxNode,
    x: MLOperand,
    weight: MLOperand,
    initial: Sequence[MLOperand | None],
    direction: str,
    activations: list[str],
    side: int | None = None,
) -> list[MLOperand]:
    """The last states, and then all the hidden states. With a `side`, of that one of the node's directions."""
    b, given = n.b, [weight, n[2], n.optional(3), *initial]
    own, recurrent, bias, *states = (y if y is None or side is None else part(b, y, 0, side, 1) for y in given)
    options: dict[str, Any] = {"direction": direction, "return_sequence": True, "activations": activations}
    options.update(zip(("initial_hidden_state", "initial_cell_state"), states), weight=own, recurrent_weight=recurrent)
    if bias is not None:
        options["bias"], options["recurrent_bias"] = b.split(bias, 2, axis=1)
    if n.op == "GRU":
        options["reset_after"] = bool(n.attribute("linear_before_reset", 0))
    return (b.gru if n.op == "GRU" else b.lstm)(x, steps=x.shape[0], hidden_size=dims.number(n.shape(2)[2]), **options)


def _ragged(
    n: OnnxNode, x: MLOperand, initial: Sequence[MLOperand | None], direction: str, activations: list[str]
) -> list[MLOperand]:
    """Sequences of different lengths on WebNN's own operator, which has no lengths.

    One more feature marks the padding, and its weights saturate the gates so that the state passes through unchanged.
    """
    b, (steps, batch, _), (sides, rows, _) = n.b, x.shape, n.shape(1)
    zero, lengths = scalar(b, 0, x), converted(b, n[_LENGTHS], "int64")
    running = b.lesser(positions_along(b, x.shape, 0), b.reshape(lengths, [1, batch, 1]))
    marked = b.concat([b.where(running, x, zero), b.where(running, zero, scalar(b, _HOLDING_INPUT, x))], 2)
    holding = np.repeat(_HOLDING[n.op], dims.number(rows) // len(_HOLDING[n.op])) * _HOLDING_WEIGHT
    weight = b.concat([n[1], b.constant(np.tile(holding[:, None], (dims.number(sides), 1, 1)), x.data_type)], 2)
    if n.op == "GRU":
        *states, sequence = _whole(n, marked, weight, initial, direction, activations)
    else:
        # No gate holds an LSTM's hidden state. So the padding has to come last, and the state is read before it.
        results = []
        for side, order in enumerate(_ORDERS[direction]):
            read = marked if order > 0 else reversed_within(b, marked, lengths, 0, 1)
            _, cell, hidden = _whole(n, read, weight, initial, "forward", activations, side)
            last = b.expand(b.reshape(lengths - 1, [1, 1, batch, 1]), [1, *hidden.shape[1:]])
            state = b.reshape(b.gather_elements(hidden, last), cell.shape)
            results.append((state, cell, hidden if order > 0 else reversed_within(b, hidden, lengths, 0, 2)))
        *states, sequence = (b.concat(parts, axis) for parts, axis in zip(zip(*results), (0, 0, 1)))
    return [*states, b.where(b.reshape(running, [steps, 1, batch, 1]), sequence, zero)]


def _row(b: Builder, x: MLOperand, index: int) -> MLOperand:
    return b.reshape(part(b, x, 0, index, 1), x.shape[1:])


def _stacked(b: Builder, rows: Sequence[MLOperand]) -> MLOperand:
    return b.concat([b.reshape(row, [1, *row.shape]) for row in rows], 0)


def _activation(n: OnnxNode, name: str) -> _Activation:
    if name in (*_PLAIN_ACTIVATIONS, "softsign", "softplus"):
        return getattr(n.b, name)
    # Keras's gates. Which alpha is whose is plain only if all are the same.
    alphas, betas = set(n.attribute("activation_alpha", [0.2])), set(n.attribute("activation_beta", [0.5]))
    if name == "hardsigmoid" and len(alphas) == len(betas) == 1:
        return functools.partial(n.b.hard_sigmoid, alpha=alphas.pop(), beta=betas.pop())
    raise Unsupported(f"with the activation {name}")


def _unrolled(
    n: OnnxNode,
    x: MLOperand,
    initial: Sequence[MLOperand | None],
    side: int,
    order: int,
    activations: list[str],
    ragged: bool,
) -> list[MLOperand]:
    """The last states of one direction, and then all its hidden states."""
    b, steps, batch = n.b, dims.number(x.shape[0]), x.shape[1]
    if steps > MAX_UNROLLED_STEPS:
        raise Unsupported(f"with these options and over {MAX_UNROLLED_STEPS} steps")
    zero, cell = scalar(b, 0, x), _cell(n, side, [_activation(n, name) for name in activations])
    states = [b.expand(zero, [batch, n.shape(2)[2]]) if state is None else _row(b, state, side) for state in initial]
    projected = x @ b.transpose(_row(b, n[1], side))
    if n.has(3):
        projected += b.split(_row(b, n[3], side), 2)[0]
    lengths, hidden = b.reshape(n[_LENGTHS], [batch, 1]) if ragged else None, []
    for step in range(steps)[::order]:
        new = cell(_row(b, projected, step), *states)
        if lengths is None:
            states = new
            hidden.append(new[0])
        else:
            running = b.greater(lengths, scalar(b, step, lengths))
            states = [b.where(running, after, before) for after, before in zip(new, states)]
            hidden.append(b.where(running, new[0], zero))
    return [*states, _stacked(b, hidden[::order])]


def _cell(n: OnnxNode, side: int, activations: Sequence[_Activation]) -> Callable[..., list[MLOperand]]:
    """A function from a step's projected input and the states to the next states."""
    b, weight, gate = n.b, _row(n.b, n[2], side), activations[0]
    bias = b.split(_row(b, n[3], side), 2)[1] if n.has(3) else b.expand(scalar(b, 0, weight), weight.shape[:1])

    def recurrent(hidden: MLOperand) -> MLOperand:
        return b.gemm(hidden, weight, c=bias, b_transpose=True)

    def gru(x: MLOperand, hidden: MLOperand) -> list[MLOperand]:
        (x_update, x_reset, x_new), (update, reset, new) = (b.split(y, 3, axis=1) for y in (x, recurrent(hidden)))
        update, reset = gate(x_update + update), gate(x_reset + reset)
        new = reset * new if n.attribute("linear_before_reset", 0) else b.split(recurrent(reset * hidden), 3, axis=1)[2]
        return [(1 - update) * activations[1](x_new + new) + update * hidden]

    def lstm(x: MLOperand, hidden: MLOperand, memory: MLOperand) -> list[MLOperand]:
        admit, emit, keep, new = b.split(x + recurrent(hidden), 4, axis=1)
        peepholes = b.split(_row(b, n[_PEEPHOLES], side), 3) if n.has(_PEEPHOLES) else None
        if peepholes:
            admit, keep = admit + peepholes[0] * memory, keep + peepholes[2] * memory
        memory = gate(keep) * memory + gate(admit) * activations[1](new)
        return [gate(emit + peepholes[1] * memory if peepholes else emit) * activations[2](memory), memory]

    return gru if n.op == "GRU" else lstm if n.op == "LSTM" else lambda x, hidden: [gate(x + recurrent(hidden))]
