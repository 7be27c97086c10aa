"""What a graph must give, and how far rounding may move each element.

One tolerance cannot serve random graphs: they cancel, divide by small numbers and round at ties. So every value carries
an error bound, found by evaluating its operator again on inputs that are moved by their own bounds.
"""

from typing import NamedTuple

import numpy as np

from webnn_native import kernels
from webnn_native.ir.data_types import FLOATS, INTEGER_RANGE, NIBBLES
from webnn_native.passes.legalize.ranks import ELEMENTWISE

MOVING = {"concat", "expand", "identity", "pad", "reshape", "reverse", "slice", "split", "tile", "transpose", "where"}
MOVING |= {"gather", "gather_elements", "gather_nd", "scatter_elements", "scatter_nd", "triangular"}
_COMPARING = {"equal", "not_equal", "greater", "greater_or_equal", "lesser", "lesser_or_equal"}
_EXACT = MOVING | _COMPARING | {"abs", "neg", "sign", "ceil", "floor", "round_even", "max", "min", "clamp", "relu"}
_EXACT |= {"cast", "arg_max", "arg_min", "reduce_max", "reduce_min", "max_pool2d", "is_nan", "is_infinite"}
# Runtimes approximate these with an error that does not shrink with the result.
_APPROXIMATED = {"cos", "sin", "tan", "elu", "erf", "gelu", "log", "sigmoid", "softplus", "tanh", "softmax"}
_APPROXIMATED |= {"reduce_log_sum", "reduce_log_sum_exp", "gru", "gru_cell", "lstm", "lstm_cell"}
_ROUNDING = {"float32": 2e-6, "float16": 1e-3}
_FLUSHED = {"float32": 2e-38, "float16": 1.2e-7}


class Unspecified(Exception):
    """Backends need not agree on this node for these values."""


class Estimate(NamedTuple):
    array: np.ndarray
    error: np.ndarray

    @classmethod
    def exactly(cls, array):
        return cls(array, np.zeros(array.shape))

    def admits(self, actual):
        if actual.shape != self.array.shape or actual.dtype != self.array.dtype:
            return False
        with np.errstate(all="ignore"):
            same = (actual == self.array) | ((actual != actual) & (self.array != self.array))
            near = np.abs(actual.astype(np.float64) - self.array) <= self.error
        return bool((same | (near & (self.error > 0))).all())


def estimate_graph(graph, feeds):
    known = {value: Estimate.exactly(feeds[name]) for name, value in graph.inputs.items()}
    for node in graph.nodes:
        known.update(zip(node.outputs, estimate(node, known)))
    return known


def estimate(node, known):
    inputs = [known[v] if v.weight is None else Estimate.exactly(v.weight.array()) for v in node.inputs]
    with np.errstate(all="ignore"):
        _check_inputs(node, inputs)
        results = kernels.evaluate(node, [given.array for given in inputs])
        rounds = node.op not in _EXACT and node.outputs[0].data_type in FLOATS
        if node.op not in MOVING and any(np.isnan(result).any() for result in results):
            raise Unspecified
        # Gates of relu let a state explode, and its steps then cancel where no trial on the inputs can see it.
        if node.op in ("gru", "lstm") and any((np.abs(result) > 1e4).any() for result in results):
            raise Unspecified
        errors = _spread(node, inputs, results, rounds)
        for index, (value, result) in enumerate(zip(node.outputs, results)):
            if rounds:
                size = np.where(np.isfinite(result), np.abs(result, dtype=np.float64), 0)
                floor = 2e-6 if node.op in _APPROXIMATED else 0
                if node.op == "resample2d":  # Its weights come from coordinates that are rounded.
                    floor = np.abs(inputs[0].array, dtype=np.float64).max() * max(inputs[0].array.shape) * 2e-7
                if node.op not in ELEMENTWISE:  # A trial may miss the worst case of a sum, by luck.
                    errors[index] = errors[index] + errors[index].mean() / 2
                errors[index] = errors[index] + size * _ROUNDING[value.data_type] + floor + _FLUSHED[value.data_type]
            elif node.op == "quantize_linear":
                errors[index] = errors[index] + _quantization_slack(node, inputs)
            elif value.data_type not in FLOATS and errors[index].any():
                raise Unspecified
            if not np.isfinite(errors[index]).all():
                raise Unspecified
    return [Estimate(np.asarray(result), np.asarray(error)) for result, error in zip(results, errors)]


def _quantization_slack(node, inputs):
    """An integer kernel may be a step off, and so may a quotient that is within rounding of a tie."""
    x, scale, _ = inputs
    for axis, size in enumerate(x.array.shape):
        scale = scale._replace(array=np.repeat(scale.array, size // scale.array.shape[axis], axis))
    steps = np.abs(x.array.astype(np.float64) / scale.array)
    near_tie = (np.abs(steps % 1 - 0.5) <= steps * 1e-6) & (np.frexp(scale.array)[0] != 0.5)
    return 1.0 if x.error.any() else np.where(near_tie, 1 + np.minimum(steps, 2**32) * 1e-6, 0)


def _check_inputs(node, inputs):
    op, first = node.op, inputs[0].array
    for value, (array, error) in zip(node.inputs, inputs):
        if value.data_type not in FLOATS:
            if error.any() and (op != "dequantize_linear" or value is not node.inputs[0]):
                raise Unspecified
        elif op not in MOVING | {"is_nan", "is_infinite"}:
            size = np.abs(array[np.isfinite(array)].astype(np.float64))
            masked = op in ("softmax", "add") and not np.isposinf(array).any()
            if np.isnan(array).any() or (size.size < array.size and not masked and op not in _COMPARING):
                raise Unspecified
            # Subnormal numbers may be flushed, and a sum of products may overflow or underflow on its way.
            least, most = (1e-37, np.inf) if op in ELEMENTWISE | _EXACT | {"softmax"} else (1e-15, 1e12)
            if ((size > most) | ((size < least) & (size > 0))).any():
                raise Unspecified
    if op == "relu" and np.signbit(first[first == 0]).any():  # The larger of 0 and -0 may be either.
        raise Unspecified
    if op in ("div", "reciprocal", "pow", "tan"):  # A bound means nothing if there is a pole within it.
        array, error = inputs[op == "div"]
        margin = 4 * error + (np.abs(array) * 1e-5 if op == "tan" else 0)
        if (margin > np.abs(np.cos(array.astype(np.float64)) if op == "tan" else array.astype(np.float64))).any():
            raise Unspecified
    if op == "reduce_product" and node.data_type in FLOATS:  # In some order of its terms it may overflow.
        growth = np.maximum(np.abs(first, dtype=np.float64), 1).prod(node.options["axes"])
        if (growth > np.finfo(np.float32).max).any():
            raise Unspecified
    if op in ("cos", "sin") and (inputs[0].error > 1).any():  # The ends of the bound say nothing of what lies between.
        raise Unspecified
    target = node.outputs[0].data_type
    if op == "cast" and node.data_type in FLOATS and target not in (*FLOATS, *NIBBLES):
        lowest, highest = INTEGER_RANGE[target]
        if float(first.min()) < lowest or float(first.max()) >= highest:
            raise Unspecified
    if op.startswith("scatter"):
        updates = np.arange(1, inputs[2].array.size + 1).reshape(inputs[2].array.shape)
        written = kernels.KERNELS[op].function(np.zeros(first.shape, int), inputs[1].array, updates, **node.options)
        if np.count_nonzero(written) < updates.size:
            raise Unspecified


def _spread(node, inputs, results, rounds):
    """How far the results move when the inputs do."""
    errors = [np.zeros(result.shape) for result in results]
    bounds = [
        error + np.where(np.isfinite(array), np.abs(array, dtype=np.float64), 0) * _ROUNDING["float32"]
        if rounds and array.dtype.kind == "f" and not (node.op == "pow" and index)
        else error
        for index, (array, error) in enumerate(inputs)
    ]
    if not any(bound.any() for bound in bounds):
        return errors
    rng = np.random.default_rng(0)
    trials = [[1] * len(bounds), [(-1) ** index for index in range(len(bounds))]]
    if node.op not in ELEMENTWISE:
        trials += [[rng.uniform(-1.5, 1.5, bound.shape) for bound in bounds] for _ in range(2)]
    for directions in trials:
        for sign in (1, -1):
            moved = {}
            for value, given, bound, way in zip(node.inputs, inputs, bounds, directions):
                moved[value] = np.asarray(given.array + sign * way * bound) if bound.any() else given.array
            for index, other in enumerate(kernels.evaluate(node, [moved[value] for value in node.inputs])):
                same = (other == results[index]) | ((other != other) & (results[index] != results[index]))
                distance = np.where(same, 0, np.abs(other.astype(np.float64) - results[index]))
                errors[index] = np.maximum(errors[index], np.where(same | (distance != 0), distance, 1))
    return errors
