"""Gated recurrent units and long short-term memory, as whole sequences and as single steps."""

from collections.abc import Sequence
from typing import Literal

from ..ir.data_types import FLOATS
from ..ir.dims import Dim, Shape
from ..ir.graph import Value
from .base import BuilderBase
from .call import MAX_DIMENSION, Call
from .operand import MLOperand

Activation = Literal["relu", "sigmoid", "tanh"]
Direction = Literal["forward", "backward", "both"]

# The gate orders, the first being the default, and the default activations.
_GRU = (("zrn", "rzn"), ("sigmoid", "tanh"))
_LSTM = (("iofg", "ifgo"), ("sigmoid", "tanh", "tanh"))


class RecurrentOps(BuilderBase):
    def gru(
        self,
        input: MLOperand,
        weight: MLOperand,
        recurrent_weight: MLOperand,
        steps: Dim,
        hidden_size: int,
        *,
        bias: MLOperand | None = None,
        recurrent_bias: MLOperand | None = None,
        initial_hidden_state: MLOperand | None = None,
        reset_after: bool = True,
        return_sequence: bool = False,
        direction: Direction = "forward",
        layout: Literal["zrn", "rzn"] = "zrn",
        activations: Sequence[Activation] | None = None,
        label: str = "",
    ) -> list[MLOperand]:
        """Run `gru_cell` over an input of `[steps, batch, features]`, from a state of zeros by default.

        Weights, biases and states have one more leading axis than the cell's: 2 for `direction="both"`, else 1.
        Returns the last hidden state and, with `return_sequence`, all of them as `[steps, directions, batch, hidden]`.
        """
        call = self._call("gru", label)
        x, directions = _check_sequence(call, input, steps, direction)
        state = _check_gates(
            call, _GRU, x, directions, weight, recurrent_weight, hidden_size, bias, recurrent_bias, layout, activations
        )
        call.optional_operand("initial_hidden_state", initial_hidden_state, x, state)
        call.flag("reset_after", reset_after)
        sequence = [(x.shape[0], *state)] * call.flag("return_sequence", return_sequence)
        return call.results([state, *sequence], x.data_type)

    def gru_cell(
        self,
        input: MLOperand,
        weight: MLOperand,
        recurrent_weight: MLOperand,
        hidden_state: MLOperand,
        hidden_size: int,
        *,
        bias: MLOperand | None = None,
        recurrent_bias: MLOperand | None = None,
        reset_after: bool = True,
        layout: Literal["zrn", "rzn"] = "zrn",
        activations: Sequence[Activation] | None = None,
        label: str = "",
    ) -> MLOperand:
        """One step of a gated recurrent unit, from `[batch, features]` to the next state of `[batch, hidden_size]`.

        The weights' rows and the biases hold the update (z), reset (r) and new (n) gates in the order of `layout`.
        `activations` has the function of z and r, then that of n; the default is sigmoid and tanh. `reset_after`
        applies r after the recurrent matmul rather than before it.
        """
        call = self._call("gru_cell", label)
        x = call.operand("input", input, FLOATS, rank=2)
        state = _check_gates(
            call, _GRU, x, (), weight, recurrent_weight, hidden_size, bias, recurrent_bias, layout, activations
        )
        call.operand("hidden_state", hidden_state, (x.data_type,), shape=state)
        call.flag("reset_after", reset_after)
        return call.result(state, x.data_type)

    def lstm(
        self,
        input: MLOperand,
        weight: MLOperand,
        recurrent_weight: MLOperand,
        steps: Dim,
        hidden_size: int,
        *,
        bias: MLOperand | None = None,
        recurrent_bias: MLOperand | None = None,
        peephole_weight: MLOperand | None = None,
        initial_hidden_state: MLOperand | None = None,
        initial_cell_state: MLOperand | None = None,
        return_sequence: bool = False,
        direction: Direction = "forward",
        layout: Literal["iofg", "ifgo"] = "iofg",
        activations: Sequence[Activation] | None = None,
        label: str = "",
    ) -> list[MLOperand]:
        """Run `lstm_cell` over an input of `[steps, batch, features]`, from states of zeros by default.

        Weights, biases and states have one more leading axis than the cell's: 2 for `direction="both"`, else 1.
        Returns the last hidden state, the last cell state and, with `return_sequence`, all the hidden states as
        `[steps, directions, batch, hidden]`.
        """
        call = self._call("lstm", label)
        x, directions = _check_sequence(call, input, steps, direction)
        state = _check_gates(
            call, _LSTM, x, directions, weight, recurrent_weight, hidden_size, bias, recurrent_bias, layout, activations
        )
        call.optional_operand("peephole_weight", peephole_weight, x, (*directions, 3 * state[-1]))
        call.optional_operand("initial_hidden_state", initial_hidden_state, x, state)
        call.optional_operand("initial_cell_state", initial_cell_state, x, state)
        sequence = [(x.shape[0], *state)] * call.flag("return_sequence", return_sequence)
        return call.results([state, state, *sequence], x.data_type)

    def lstm_cell(
        self,
        input: MLOperand,
        weight: MLOperand,
        recurrent_weight: MLOperand,
        hidden_state: MLOperand,
        cell_state: MLOperand,
        hidden_size: int,
        *,
        bias: MLOperand | None = None,
        recurrent_bias: MLOperand | None = None,
        peephole_weight: MLOperand | None = None,
        layout: Literal["iofg", "ifgo"] = "iofg",
        activations: Sequence[Activation] | None = None,
        label: str = "",
    ) -> list[MLOperand]:
        """One step of a long short-term memory. Returns the next hidden and cell states, each `[batch, hidden_size]`.

        The weights' rows and the biases hold the input (i), output (o), forget (f) and cell (g) gates in the order
        of `layout`. `peephole_weight` is always in the order i, o, f, and all three see the cell state from before
        the step. `activations` has the function of i, o and f, that of g, and that of the new cell state; the
        default is sigmoid, tanh and tanh.
        """
        call = self._call("lstm_cell", label)
        x = call.operand("input", input, FLOATS, rank=2)
        state = _check_gates(
            call, _LSTM, x, (), weight, recurrent_weight, hidden_size, bias, recurrent_bias, layout, activations
        )
        call.operand("hidden_state", hidden_state, (x.data_type,), shape=state)
        call.operand("cell_state", cell_state, (x.data_type,), shape=state)
        call.optional_operand("peephole_weight", peephole_weight, x, (3 * state[-1],))
        return call.results([state, state], x.data_type)


def _check_sequence(call: Call, input: MLOperand, steps: Dim, direction: str) -> tuple[Value, Shape]:
    """Returns the input, and the leading axis that counts the directions."""
    x = call.operand("input", input, FLOATS, rank=3)
    if call.differ(call.keep("steps", call.check_dim("steps", steps)), x.shape[0]):
        call.fail(f"steps is {steps}, but the input {list(x.shape)} has {x.shape[0]}")
    return x, (2 if call.choice("direction", direction, ("forward", "backward", "both")) == "both" else 1,)


def _check_gates(
    call: Call,
    kind: tuple[Sequence[str], Sequence[str]],
    x: Value,
    directions: Shape,
    weight: MLOperand,
    recurrent_weight: MLOperand,
    hidden_size: int,
    bias: MLOperand | None,
    recurrent_bias: MLOperand | None,
    layout: str,
    activations: Sequence[str] | None,
) -> Shape:
    """Returns the shape of a state."""
    layouts, default_activations = kind
    gates = len(call.choice("layout", layout, layouts))
    # Some runtimes join the two biases, so twice the gates must still be a valid dimension.
    hidden = call.keep("hidden_size", call.check_integer("hidden_size", hidden_size, 1, MAX_DIMENSION // (2 * gates)))
    rows = (*directions, gates * hidden)
    call.operand("weight", weight, (x.data_type,), shape=(*rows, x.shape[-1]))
    call.operand("recurrent_weight", recurrent_weight, (x.data_type,), shape=(*rows, hidden))
    call.optional_operand("bias", bias, x, rows)
    call.optional_operand("recurrent_bias", recurrent_bias, x, rows)
    given = default_activations if activations is None else activations
    names = call.check_items("activations", given, len(default_activations))
    choices = ("relu", "sigmoid", "tanh")
    call.keep("activations", tuple(call.check_choice("each of activations", name, choices) for name in names))
    return (*directions, x.shape[-2], hidden)
