"""GRU and LSTM."""

from typing import Any

from ....ir import dims
from ....ops import MLOperand
from ..node import OnnxNode, Unsupported, lowers

_DIRECTIONS = {"forward": "forward", "reverse": "backward", "bidirectional": "both"}


@lowers("GRU", "LSTM")
def _recurrent(n: OnnxNode) -> list[MLOperand]:
    n.refuse(clip=None, input_forget=0)
    n.refuse_inputs(P=7)  # ONNX's output peephole sees the new cell state, and WebNN's the old.
    b, batch_first = n.b, n.attribute("layout", 0)

    def relaid(x: MLOperand) -> MLOperand:
        return b.transpose(x, permutation=[1, 0, 2]) if batch_first else x

    x = relaid(n[0])
    if n.has(4) and any(length != x.shape[0] for length in n.dims(4)):
        raise Unsupported("with sequences of different lengths")
    options: dict[str, Any] = {"direction": _DIRECTIONS[n.choice("direction", *_DIRECTIONS)], "return_sequence": True}
    if n.has(3):
        options["bias"], options["recurrent_bias"] = b.split(n[3], 2, axis=1)
    for index, role in ((5, "initial_hidden_state"), (6, "initial_cell_state")):
        if n.has(index):
            options[role] = relaid(n[index])
    if names := [name.lower() for name in n.attribute("activations", [])]:
        options["activations"] = each = names[: 2 if n.op == "GRU" else 3]
        if not set(names) <= {"relu", "sigmoid", "tanh"} or names not in (each, each * 2):
            raise Unsupported(f"with the activations {names}")
    if n.op == "GRU":
        options["reset_after"] = bool(n.attribute("linear_before_reset", 0))
    *states, sequence = (b.gru if n.op == "GRU" else b.lstm)(
        x, n[1], n[2], x.shape[0], dims.number(n.shape(2)[2]), **options
    )
    return [b.transpose(sequence, permutation=[2, 0, 1, 3]) if batch_first else sequence, *map(relaid, states)]
