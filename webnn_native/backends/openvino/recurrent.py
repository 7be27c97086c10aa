"""`gru` and `lstm` as OpenVINO's sequence operators, which take a named number of steps."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...ir.data_types import Array
from ...ir.graph import Node, Value
from .emitter import Emitter, Lowering, Operand, Port

_STATES = ("initial_hidden_state", "initial_cell_state")
_PARAMETERS = ("weight", "recurrent_weight", "bias", "recurrent_bias")
_ACTIVATIONS = ("sigmoid", "tanh", "tanh")


def has_sequence_kernel(node: Node) -> bool:
    """Anything else would run as a loop of small operators all the same."""
    operands = zip(node.roles[1:], node.inputs[1:])
    is_plain = all(role in _STATES or (role in _PARAMETERS and value.weight is not None) for role, value in operands)
    return is_plain and node.options["activations"] in (_ACTIVATIONS, _ACTIVATIONS[:2])


def _sequence(op: str, gate_order: str, state_count: int) -> Lowering:
    def lower(
        e: Emitter,
        input: Value,
        hidden_size: int,
        direction: str,
        layout: str,
        activations: Sequence[str],
        return_sequence: bool,
        **rest: Any,
    ) -> list[Port]:
        steps, batch, _ = input.shape
        directions = rest["weight"].shape[0]

        def gates(role: str) -> list[Array]:
            array = rest[role].weight.array() if role in rest else np.zeros(rest["weight"].shape[:2], np.float32)
            parts = np.split(array, len(layout), axis=1)
            return [parts[layout.index(gate)] for gate in gate_order]

        def swapped(x: Operand) -> Port:
            """OpenVINO has the batch first."""
            return e.op("Transpose", x, [1, 0, 2])

        weights, recurrent_weights, biases, recurrent_biases = map(gates, _PARAMETERS)
        summed = [first + second for first, second in zip(biases, recurrent_biases)]
        if rest.get("reset_after"):  # The reset gate then comes between the new gate's two biases.
            summed[2:] = biases[2], recurrent_biases[2]
        initial = [
            swapped(rest[role]) if role in rest else e.op("Broadcast", 0.0, [batch, directions, hidden_size])
            for role in _STATES[:state_count]
        ]
        sequence, *states = e.node(
            op,
            swapped(input),
            *initial,
            e.op("Broadcast", [steps], [batch]),
            *(np.concatenate(parts, 1) for parts in (weights, recurrent_weights, summed)),
            hidden_size=hidden_size,
            direction={"forward": "forward", "backward": "reverse", "both": "bidirectional"}[direction],
            activations=tuple(activations),
            clip=0.0,
            **({"linear_before_reset": rest["reset_after"]} if "reset_after" in rest else {}),
        ).outputs()
        return [*map(swapped, states), *([e.op("Transpose", sequence, [2, 1, 0, 3])] if return_sequence else [])]

    return lower


LOWERINGS = {"gru": _sequence("GRUSequence", "zrn", 1), "lstm": _sequence("LSTMSequence", "figo", 2)}
