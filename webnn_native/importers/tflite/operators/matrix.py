"""Matmuls, and the recurrent layer that is made of them."""

from ....ir import dims
from ....ir.data_types import BYTES
from ....ops import MLOperand
from ....ops.ir_builder import IRBuilder
from ..flatbuffer import Damaged
from ..node import TfliteNode, lowers
from ..tensors import Unsupported
from ..variables import LSTM_STATES, key_of_tensor
from .elementwise import activate
from .range_columns import with_one_scale

MAX_LSTM_STEPS = 4096


@lowers("FULLY_CONNECTED")
def _fully_connected(n: TfliteNode) -> MLOperand:
    if n.option("weights_format"):
        raise Unsupported("with shuffled weights")
    b, x = n.b, n.x()
    if len(shape := n.stored(1).shape) != 2:
        raise Damaged(f"its weights must be a matrix; got {list(shape)}")
    features, depth = shape
    rows = (dims.product(x.shape) // depth, depth)
    if (scales := n.dynamic_range_scales()) is not None:
        if (y := with_one_scale(n, scales)) is None:
            x = x if n.option("keep_num_dims") else b.reshape(x, rows)
            y = b._matmul_dynamic(x, n.stored(1), b.constant(scales))
        elif not n.option("keep_num_dims"):
            y = b.reshape(y, (rows[0], features))
        return y + n.like(2, y) if n.has(2) else y
    weights = n.like(1, x)
    if x.shape != rows:
        # Reshaping the stored integers keeps their dequantise next to the matmul, where an integer kernel needs it.
        x = n.real(b.reshape(n.stored(), rows))
    y = b.gemm(x, weights, c=n.like(2, x) if n.has(2) else None, b_transpose=True)
    keeps = n.option("keep_num_dims") and len(n.shape()) != 2
    return b.reshape(y, (*n.shape()[:-1], features)) if keeps else y


def _transposed(b: IRBuilder, x: MLOperand) -> MLOperand:
    rank = len(x.shape)
    return b.transpose(x, permutation=(*range(rank - 2), rank - 1, rank - 2))


@lowers("BATCH_MATMUL")
def _batch_matmul(n: TfliteNode) -> MLOperand:
    b, exact = n.b, n.outputs[0].type == "int32" and n.value(0).data_type in BYTES
    left = n.stored(0) if exact else n.x(0)
    right = n.stored(1) if exact else n.like(1, left)
    left = _transposed(b, left) if n.option("adj_x") else left
    right = _transposed(b, right) if n.option("adj_y") else right
    if not exact:
        return b.matmul(left, right)
    zeros = (b.constant(int(n.tensor(i).zero_points[:1].sum()), n.value(i).data_type) for i in (0, 1))
    return b._matmul_integer(left, right, *zeros)


@lowers("UNIDIRECTIONAL_SEQUENCE_LSTM")
def _lstm(n: TfliteNode) -> MLOperand:
    """It is unrolled, because converters clip the cell's state, which WebNN's `lstm` cannot.

    The inputs from 1, 5 and 12 on are the weights, recurrent weights and biases of the input, forget, cell and output
    gates. 9 to 11 are the peepholes, 16 and 17 the projection, 18 and 19 the states, and from 20 on layer norms.
    """
    if any(map(n.has, range(20, 24))) or len(n.shape()) != 3:
        raise Unsupported("with layer normalisation, or at a rank other than 3")
    b, x = n.b, n.x()
    x = x if n.option("time_major") else b.transpose(x, permutation=(1, 0, 2))
    steps, batch, features = dims.number(x.shape[0]), x.shape[1], x.shape[2]
    if steps > MAX_LSTM_STEPS:
        raise Unsupported(f"of over {MAX_LSTM_STEPS} steps")
    gates = range(0 if n.has(1) else 1, 4)  # Without an input gate, it is the complement of the forget gate.
    weights, recurrent, bias = (b.concat([n.like(first + gate, x) for gate in gates], 0) for first in (1, 5, 12))
    inflow = b.gemm(b.reshape(x, (steps * batch, features)), weights, c=bias, b_transpose=True)
    keys = [key_of_tensor(n.tensor(state)) for state in LSTM_STATES]
    if not all(key in n.variables for key in keys):
        raise Damaged("its states must be variables")
    hidden, cell = (b.expand(b.operand(n.variables[key]), (batch, *n.variables[key].shape[-1:])) for key in keys)
    extra = {index: n.like(index, x) for index in (9, 10, 11, 16, 17) if n.has(index)}

    def gate(sums: MLOperand, peephole: int) -> MLOperand:
        return b.sigmoid(sums + cell * extra[peephole] if peephole in extra else sums)

    def clipped(values: MLOperand, limit: float) -> MLOperand:
        return b.clamp(values, min_value=-limit, max_value=limit) if limit > 0 else values

    results = []
    for part in b.split(inflow, [batch] * steps):
        *entry, forget, new, out = b.split(part + b.gemm(hidden, recurrent, b_transpose=True), len(gates), axis=1)
        kept = gate(forget, 10)
        added = (gate(entry[0], 9) if entry else 1 - kept) * activate(n, new)
        cell = clipped(kept * cell + added, n.option("cell_clip"))
        hidden = gate(out, 11) * activate(n, cell)
        if 16 in extra:
            hidden = clipped(b.gemm(hidden, extra[16], c=extra.get(17), b_transpose=True), n.option("proj_clip"))
        results.append(hidden)
    n.variables.update(zip(keys, (hidden._value, cell._value)))
    y = b.reshape(b.concat(results, 0), (steps, batch, hidden.shape[1]))
    return y if n.option("time_major") else b.transpose(y, permutation=(1, 0, 2))
