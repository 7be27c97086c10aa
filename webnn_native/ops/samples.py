"""Small calls of every operator, in its most awkward forms, for probing what a backend can run."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

from ..errors import ValidationError
from ..ir.data_types import ALL, FLOATS, Types
from ..ir.graph import Graph
from . import Builder, MLOperand
from .indexing import INDEX_TYPES
from .quantization import QUANTIZED

Shape = list[int]
Arguments = dict[str, Any]
# Makes an input of a shape: in the sample's main type, or in the type given.
Make = Callable[..., MLOperand]

# Operators with a second type that varies by itself: of the indices, the result, or the quantisation's other side.
_SECOND_TYPES: dict[str, Types] = {
    **dict.fromkeys(("gather", "gather_elements", "gather_nd", "scatter_elements", "scatter_nd"), INDEX_TYPES),
    **dict.fromkeys(("arg_max", "arg_min"), ("int32", "int64")),
    "cast": ALL,
    "dequantize_linear": FLOATS,
    "quantize_linear": QUANTIZED,
}


def second_types(op: str) -> Types:
    return _SECOND_TYPES.get(op, ("",))


def sample_graphs(op: str, data_type: str, second_type: str, rank: int) -> list[Graph]:
    """One-node graphs whose operands are all inputs. There are none if the specification refuses the combination."""
    builder = Builder()

    def make(shape: Shape, of: str = data_type) -> MLOperand:
        return builder.input(f"input{len(builder._inputs)}", shape, of)

    shape = [2, 1, 2, 1, 2, 3, 4, 6][8 - rank :]
    for arguments in _calls(op, make, shape, second_type):
        try:
            getattr(builder, op)(**arguments)
        except ValidationError:
            continue
    names = {value: name for name, value in builder._inputs.items()}
    return [
        Graph(
            {names[value]: value for value in node.inputs},
            [node],
            {f"output{i}": v for i, v in enumerate(node.outputs)},
        )
        for node in builder._nodes
    ]


def _calls(op: str, make: Make, shape: Shape, second: str) -> Iterator[Arguments]:
    parameters = inspect.signature(getattr(Builder, op)).parameters
    rank = len(shape)
    x = make(shape)
    if op.startswith(("gru", "lstm")):
        yield from _recurrent_calls(op, make, rank)
    elif "conv" in op or "pool" in op or op in ("resample2d", "instance_normalization"):
        yield from _image_calls(op, make, x) if rank == 4 else ()
    elif "indices" in parameters:
        yield from _indexing_calls(op, make, shape, second) if rank else ()
    elif op.startswith("reduce_") or op == "reverse":
        yield from ({"input": x, "axes": axes} for axes in (None, range(0), range(0, rank, 2)))
    elif op.endswith("quantize_linear"):
        scale_type, integer_type = (second, x.data_type) if op == "dequantize_linear" else (x.data_type, second)
        for blocks in ([1] * rank, [1] * (rank - 1) + shape[-1:], [max(size // 2, 1) for size in shape]):
            yield {"input": x, "scale": make(blocks, scale_type), "zero_point": make(blocks, integer_type)}
    elif op == "layer_normalization":
        for axes in (list(range(rank))[-1:], list(range(rank))[::-1]):
            features = [shape[axis] for axis in axes]
            yield {"input": x, "axes": axes, "scale": make(features), "bias": make(features)}
    elif "axis" in parameters:
        for axis in sorted({0, 1, rank - 1} & set(range(rank))):
            yield {"axis": axis} | _axis_arguments(op, make, x, shape[axis], second)
    elif op == "matmul":
        yield {"a": x, "b": make(shape[:-2] + shape[-2:][::-1])}
    elif op == "gemm":
        yield from ({"a": x, "b": make(shape), "b_transpose": True, "c": make(c), "alpha": 0.5} for c in ([], [4, 4]))
    elif op == "where":
        yield {"condition": make(shape, "uint8"), "true_value": x, "false_value": make(shape)}
    elif op == "pad":
        widths = {"beginning_padding": [size // 2 for size in shape], "ending_padding": [size // 3 for size in shape]}
        yield from ({"input": x, "mode": mode, "value": 3} | widths for mode in ("constant", "edge", "reflection"))
    elif "b" in parameters or op == "prelu":
        roles = ("input", "slope") if op == "prelu" else ("a", "b")
        yield from (dict(zip(roles, pair)) for pair in ((x, make(shape)), (make(shape[-1:]), x)))
    else:
        options: dict[str, Arguments] = {
            "cast": {"data_type": second},
            "clamp": {"min_value": 1, "max_value": 3},
            "expand": {"new_shape": [max(size, 2) for size in shape]},
            "reshape": {"new_shape": shape[::-1]},
            "slice": {
                "starts": [size // 3 for size in shape],
                "sizes": [size - size // 3 for size in shape],
                "strides": [2] * rank,
            },
            "tile": {"repetitions": [2 if size in (1, 6) else 1 for size in shape]},
            "triangular": {"diagonal": 1},
        }
        yield {"a" if "a" in parameters else "input": x} | options.get(op, {})


def _axis_arguments(op: str, make: Make, x: MLOperand, size: int, second: str) -> Arguments:
    if op == "concat":
        return {"inputs": [x, make(x.shape)]}
    if op == "batch_normalization":
        return {"input": x} | {role: make([size]) for role in ("mean", "variance", "scale", "bias")}
    options: dict[str, Arguments] = {
        "cumulative_sum": {"exclusive": True, "reversed": True},
        "softmax": {},
        "split": {"splits": size},
    }
    return {"input": x} | options.get(op, {"output_data_type": second})


def _indexing_calls(op: str, make: Make, shape: Shape, index_type: str) -> Iterator[Arguments]:
    # The shapes of the input, the indices and the updates. One index a line keeps a scatter's result defined.
    if op.endswith("elements"):
        cases = [(shape, [1, *shape[1:]], [1, *shape[1:]])]
    elif op == "gather":
        cases = [(shape, [], []), (shape, [3], []), ([5], shape, [])]
    else:
        single = [1] * (len(shape) - 1)
        cases = [(shape, [1, 1], [1, *shape[1:]]), (shape, [*single, len(shape)], single)]
    for data, indices, updates in cases:
        arguments = {"input": make(data), "indices": make(indices, index_type)}
        yield arguments | {"updates": make(updates)} if op.startswith("scatter") else arguments


def _image_calls(op: str, make: Make, x: MLOperand) -> Iterator[Arguments]:
    sliding = {"padding": [1, 2, 0, 3], "strides": [2, 3], "dilations": [2, 1]}
    if op == "resample2d":
        for mode in ("nearest-neighbor", "linear"):
            yield {"input": x, "mode": mode, "scales": [2, 2]}
            yield {"input": x, "mode": mode, "sizes": [7, 2], "axes": [1, 2]}
        return
    for layout, channels in (("nchw", 3), ("nhwc", 6)):
        if op == "instance_normalization":
            yield {"input": x, "layout": layout, "scale": make([channels]), "bias": make([channels])}
        elif "pool" in op:
            yield {"input": x, "layout": layout}
            yield {"input": x, "layout": layout, "window_dimensions": [2, 2], "output_shape_rounding": "ceil"} | sliding
        else:
            features = [6, 2, 2, channels // 3] if op == "conv2d" else [2, 2, 2, channels]
            operands = {"input": x, "filter": make(features), "bias": make([6])}
            yield operands | sliding | {"input_layout": layout, "filter_layout": "ohwi", "groups": 3}


def _recurrent_calls(op: str, make: Make, rank: int) -> Iterator[Arguments]:
    is_cell, layouts = op.endswith("cell"), ("zrn", "rzn") if op.startswith("gru") else ("iofg", "ifgo")
    lead, rows = [] if is_cell else [2], 3 * len(layouts[0])
    for layout in layouts if rank == 2 + len(lead) else ():
        arguments: Arguments = {"input": make([*lead, 2, 4]), "hidden_size": 3, "layout": layout}
        arguments |= {"weight": make([*lead, rows, 4]), "recurrent_weight": make([*lead, rows, 3])}
        arguments |= {"bias": make([*lead, rows]), "recurrent_bias": make([*lead, rows])}
        for state in ("hidden_state", "cell_state")[: len(layout) - 2]:
            arguments[state if is_cell else f"initial_{state}"] = make([*lead, 2, 3])
        if layout == "ifgo":
            arguments["peephole_weight"] = make([*lead, 9])
        yield arguments if is_cell else arguments | {"steps": 2, "direction": "both", "return_sequence": True}
