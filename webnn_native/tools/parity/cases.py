"""The suite's cases: for one operator and type, seeded calls at the ranks that a backend claims, and their check."""

import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ... import kernels
from ...context import MLContext
from ...errors import WebNNError
from ...ir.data_types import FLOATS, INTEGER_RANGE, STORAGE, Array
from ...ir.graph import Node, Value
from ...ir.weights import Weight
from ...ops.call import MAX_RANK
from ...ops.samples import sample_graphs, second_types
from ..differences import Tolerance
from ..tolerances import Tolerances
from .replay import run_nodes

# Where an operator is defined, or well conditioned, only above 0.
_POSITIVE = {
    ("batch_normalization", "variance"),
    ("dequantize_linear", "scale"),
    ("quantize_linear", "scale"),
    ("log", "input"),
    ("pow", "a"),
    ("reduce_log_sum", "input"),
    ("sqrt", "input"),
}
_WEIGHTED = ("conv", "gemm", "matmul", "gru", "lstm", "quantize", "dequantize", "batch", "prelu", "gather", "add")


class Sample(NamedTuple):
    node: Node
    arrays: dict[Value, Array]

    def __str__(self) -> str:
        def shown(value: Value) -> str:
            return f"{'constant ' if value.weight else ''}{value.data_type} {list(value.shape)}"

        return f"{self.node.op}({', '.join(f'{k}={v}' for k, v in self.node.arguments(shown).items())})"


def claimed_types(op: str, limits: Mapping[str, Any]) -> list[str]:
    """The types that `op_support_limits` lists for the operand that the operator computes on."""
    roles = limits[op]
    return list(roles["true_value" if op == "where" else next(iter(roles))]["data_types"])


def samples(op: str, data_type: str, limits: Mapping[str, Any], seed: int = 0) -> list[Sample]:
    """Calls at every rank, and with every second type, that the limits claim."""
    random = np.random.default_rng([seed, zlib.crc32(f"{op} {data_type}".encode())])
    nodes = [
        graph.nodes[0]
        for second in second_types(op)
        for rank in range(MAX_RANK + 1)
        for graph in sample_graphs(op, data_type, second, rank)
        if _is_claimed(graph.nodes[0], limits[op])
    ]
    # Calls share operands, and an operand has one set of data however many read it.
    data = {v: _data(node, role, v, random) for node in nodes for role, v in zip(node.roles, node.inputs)}
    found = [Sample(node, {value: data[value] for value in node.inputs}) for node in nodes]
    # Runtimes have other kernels for constant weights.
    weighted = [sample for sample in found if op.startswith(_WEIGHTED) and 2 <= sample.node.rank <= 4]
    return [*found, *map(_with_constants, weighted)]


def check(context: MLContext, batch: Sequence[Sample], half: bool, precision: str = "exact") -> str | None:
    """What is wrong with the first sample that is. They share one graph, because compiling is most of the work."""
    nodes = [sample.node for sample in batch]
    given = {value: array for sample in batch for value, array in sample.arrays.items()}
    try:
        results, _ = run_nodes(context, nodes, given, [value for node in nodes for value in node.outputs])
    except (WebNNError, OverflowError) as error:
        alone = (check(context, [sample], half, precision) for sample in batch) if len(batch) > 1 else ()
        return next(filter(None, alone), f"{batch[0] if len(batch) == 1 else 'all ranks in one graph'}: {error}")
    return next((f"{sample}: {fault}" for sample in batch for fault in _faults(sample, results, half, precision)), None)


def _faults(sample: Sample, results: Mapping[Value, Array], half: bool, precision: str) -> Iterator[str]:
    node = sample.node
    grade = Tolerances((), precision, half=half).by_itself(node).grade
    tolerance = Tolerance(grade, steps=int(half and node.op == "resample2d"))
    inputs = [sample.arrays[value] if value.weight is None else value.weight.array() for value in node.inputs]
    for value, expected in zip(node.outputs, kernels.evaluate(node, inputs)):
        actual = results[value]
        if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
            yield f"the result is {actual.dtype} {list(actual.shape)}, not {expected.dtype} {list(expected.shape)}"
        elif (difference := tolerance.compare(actual, expected)).wrong:
            yield str(difference)


def _is_claimed(node: Node, limits: Mapping[str, Any]) -> bool:
    output_roles = [role for role in limits if role.startswith("output")]
    return all(
        value.data_type in limits[role]["data_types"]
        and limits[role]["rank_range"]["min"] <= value.rank <= limits[role]["rank_range"]["max"]
        for role, value in (*zip(node.roles, node.inputs), *zip(output_roles, node.outputs))
    )


def _with_constants(sample: Sample) -> Sample:
    first, *others = sample.node.inputs
    constants = (Value.of(Weight.copying(sample.arrays[value], value.data_type)) for value in others)
    node, results = sample.node, tuple(Value(value.shape, value.data_type) for value in sample.node.outputs)
    return Sample(Node(node.op, node.roles, (first, *constants), node.options, results, node.origin), sample.arrays)


def _data(node: Node, role: str, value: Value, random: np.random.Generator) -> Array:
    """Floats are multiples of 1/8, which float16 holds too, so that no precision changes a comparison or a tie."""
    op, shape = node.op, value.sizes
    data: Any
    if value.data_type not in FLOATS:
        lowest, highest = INTEGER_RANGE[value.data_type]
        if role == "indices":
            limit = 7  # Past the end of every axis, on both sides.
        elif role == "condition" or op.startswith("logical"):
            limit = 2
        else:
            # Beyond 2**24 a float32 would lose them, and a backend that narrows int64 still holds them.
            limit = 2**25 + 3 if _only_selects(op) and random.random() < 0.5 else 3 if op == "pow" else 100
        data = random.integers(max(lowest, -limit), min(highest, limit), shape, endpoint=True)
    elif op in ("is_nan", "is_infinite"):
        data = random.choice([np.nan, np.inf, -np.inf, 0, 1, -65504], shape)
    elif role == "scale" and op.endswith("quantize_linear"):
        data = 2.0 ** random.integers(-4, 1, shape)
    elif op == "reduce_product":
        data = random.choice([-1, 1], shape) * 2.0 ** random.choice([-1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1], shape)
    else:
        unsigned = (op, role) in _POSITIVE or (node.outputs[0].data_type.startswith("u") and op == "cast")
        data = (
            random.integers(1, 12 if op == "tan" else 25, shape)
            / 8
            * (1 if unsigned else random.choice([-1, 1], shape))
        )
    return np.asarray(data).astype(STORAGE[value.data_type])


def _only_selects(op: str) -> bool:
    selecting = ("arg_", "concat", "equal", "expand", "gather", "greater", "identity", "lesser", "max", "min", "pad")
    return op.startswith((*selecting, "reduce_m", "reshape", "reverse", "scatter", "slice", "split", "t", "where"))
