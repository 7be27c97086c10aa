"""Each operator as TFLite operators.

A lowering takes the emitter, the tensor to write, and then the arguments of the operator's method with tensors for
operands. The same ones serve float32 and quantised int8. The tables say which nodes they are given.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ...ir import dims, windows
from ...ir.data_types import STORAGE
from ...ir.dims import Dim
from ...ir.graph import Node
from ...ir.weights import Derived
from ...passes.analysis.quantization import Quantization, quantization_of
from ..sizes import from_the_end
from .emitter import Emitter, Tensor, as_signed, like

Sizes = Sequence[int]
_Lowering = Callable[..., Tensor | list[Tensor]]

_SAME, _VALID = 0, 1
_MAX_XNNPACK_RANK = 6


def lower_node(e: Emitter, node: Node) -> list[Tensor]:
    result, e.origin = node.outputs[0], node.origin
    out = Tensor(result.shape, STORAGE[result.data_type].name)
    if node.op in _ON_VALUES:
        return [_ON_VALUES[node.op](e, out, node)]
    if node.op == "_quantized":
        options = dict(node.options)
        op, parameters = options.pop("op"), options.pop("parameters")
        out = Tensor(out.shape, "int8", quantization=as_signed(options.pop("result"), result.data_type))
        tensors = [e.quantized(value, found) for value, found in zip(node.inputs, parameters)]
        made = _LOWERINGS[op](
            e, out, **({"inputs": tensors} if op == "concat" else dict(zip(node.roles, tensors))), **options
        )
    else:
        made = _LOWERINGS[node.op](e, out, **node.arguments(e.boolean if node.op.startswith("logical") else e.plain))
    return made if isinstance(made, list) else [made]


def _direct(code: str, type: str | None = None, **options: Any) -> _Lowering:
    return lambda e, out, **operands: e.op(
        code, list(operands.values()), Tensor(out.shape, type) if type else out, **options
    )


def _relu(e: Emitter, out: Tensor, input: Tensor) -> Tensor:
    e.never_negative.add(out)
    return e.op("RELU", [input], out)


def _reduce(code: str) -> _Lowering:
    return lambda e, out, input, axes, keep_dimensions: e.op(code, [input, sorted(axes)], out, keepDims=keep_dimensions)


def _find(code: str) -> _Lowering:
    def lower(
        e: Emitter, out: Tensor, input: Tensor, axis: int, keep_dimensions: bool, output_data_type: str
    ) -> Tensor:
        found = e.op(
            code, [input, axis], like(out, input.shape[:axis] + input.shape[axis + 1 :]), outputType=output_data_type
        )
        return e.reshape(found, out.shape) if keep_dimensions else found

    return lower


def _permuted(e: Emitter, x: Tensor, order: Sizes) -> Tensor:
    """A constant is transposed when it is written, so that the runtime can pack it at once."""
    shape = tuple(x.shape[axis] for axis in order)
    if (weight := x.weight) is None:
        return e.op("TRANSPOSE", [x, order], like(x, shape))
    moved = Derived(
        lambda array: array.transpose(order), f"transposed {list(order)}", [weight], dims.numbers(shape), x.type
    )
    parameters = x.quantization and x.quantization._replace(axis=list(order).index(x.quantization.axis))
    return Tensor(shape, x.type, moved, quantization=parameters)


def _matmul(e: Emitter, out: Tensor, a: Tensor, b: Tensor) -> Tensor:
    if b.weight is not None and len(b.shape) == 2:
        return e.op("FULLY_CONNECTED", [a, _permuted(e, b, [1, 0]), None], out, keepNumDims=len(a.shape) > 2)
    return e.op("BATCH_MATMUL", [a, b], out)


def _gemm(
    e: Emitter, out: Tensor, a: Tensor, b: Tensor, b_transpose: bool, c: Tensor | None = None, **_: Any
) -> Tensor:
    return e.op("FULLY_CONNECTED", [a, b if b_transpose else _permuted(e, b, [1, 0]), c], out)


def _padded(e: Emitter, x: Tensor, before: Sizes, after: Sizes, filler: Tensor | None = None) -> Tensor:
    out = like(x, [size + first + last for size, first, last in zip(x.shape, before, after)])
    widths: Any = list(zip(before, after))
    return e.op("PAD", [x, widths], out) if filler is None else e.op("PADV2", [x, widths, filler], out)


def same_padding(image: Sequence[Dim], reaches: Sequence[Dim], strides: Sizes) -> tuple[int, ...] | None:
    """What TFLite's SAME stands for. It and VALID are the only paddings that its kernels know.

    None if that depends on a dynamic size, as it does with a stride.
    """
    exact = [
        (dims.ceil_divide(size, step) - 1) * step + reach - size for size, reach, step in zip(image, reaches, strides)
    ]
    if not all(isinstance(total, int) for total in exact):
        return None
    totals = [max(total, 0) for total in dims.numbers(exact)]
    return tuple(pad for total in totals for pad in (total // 2, total - total // 2))


def _with_padding(
    e: Emitter, x: Tensor, padding: Sizes, reaches: Sequence[Dim], strides: Sizes, filler: Tensor | None = None
) -> tuple[Tensor, int]:
    if not any(padding):
        return x, _VALID
    if tuple(padding) == same_padding(x.shape[1:3], reaches, strides):
        return x, _SAME
    return _padded(e, x, [0, *padding[0::2], 0], [0, *padding[1::2], 0], filler), _VALID


def _bias(e: Emitter, bias: Tensor | None, x: Tensor, kernel: Tensor) -> Tensor:
    """Convolutions fail without one."""
    if bias is not None:
        return bias
    if x.quantization is None or kernel.quantization is None:
        return e.constant(np.zeros(dims.number(kernel.shape[0])), "float32")
    scales = x.quantization.scales * kernel.quantization.scales
    parameters = Quantization(scales, np.zeros(scales.size, np.int64), 0)
    return replace(e.constant(np.zeros(dims.number(kernel.shape[0])), "int32"), quantization=parameters)


def _conv2d(
    e: Emitter,
    out: Tensor,
    input: Tensor,
    filter: Tensor,
    padding: Sizes,
    strides: Sizes,
    dilations: Sizes,
    groups: int,
    bias: Tensor | None = None,
    **_: str,
) -> Tensor:
    reaches = [(size - 1) * dilation + 1 for size, dilation in zip(filter.shape[1:3], dilations)]
    x, kind = _with_padding(e, input, padding, reaches, strides)
    options = {
        "padding": kind,
        "strideH": strides[0],
        "strideW": strides[1],
        "dilationHFactor": dilations[0],
        "dilationWFactor": dilations[1],
    }
    bias = _bias(e, bias, input, filter)
    if groups > 1 and filter.shape[3] == 1:
        kernel = _permuted(e, filter, [3, 1, 2, 0])
        return e.op("DEPTHWISE_CONV_2D", [x, kernel, bias], out, depthMultiplier=filter.shape[0] // groups, **options)
    return e.op("CONV_2D", [x, filter, bias], out, **options)


def _conv_transpose2d(
    e: Emitter,
    out: Tensor,
    input: Tensor,
    filter: Tensor,
    padding: Sizes,
    strides: Sizes,
    bias: Tensor | None = None,
    **_: Any,
) -> Tensor:
    sizes = [(input.shape[1 + i] - 1) * strides[i] + filter.shape[1 + i] for i in range(2)]
    whole = like(out, [out.shape[0], *sizes, out.shape[3]])
    operands = [whole.shape, filter, input, _bias(e, bias, input, filter)]
    e.op("TRANSPOSE_CONV", operands, whole, padding=_VALID, strideH=strides[0], strideW=strides[1])  # type: ignore[arg-type]
    return whole if whole.shape == out.shape else _slice(e, out, whole, [0, *padding[0::2], 0], out.shape, [1] * 4)


def _pool(code: str) -> _Lowering:
    def lower(
        e: Emitter, out: Tensor, input: Tensor, layout: str, window_dimensions: Sizes, strides: Sizes, **options: Sizes
    ) -> Tensor:
        padding = windows.whole_window_padding(
            input.shape[1:3], window_dimensions=window_dimensions, strides=strides, **options
        )
        # Padding with 0 stays inside XNNPACK, and serves a maximum wherever nothing is below 0.
        if input.quantization is not None:
            lowest = replace(e.constant(-128, "int8"), quantization=input.quantization)
            filler = None if input.quantization.zero_points[0] == -128 else lowest
        else:
            filler = None if input in e.never_negative else e.constant(-math.inf, "float32")
        x, kind = _with_padding(e, input, padding, window_dimensions, strides, filler)
        height, width = window_dimensions
        return e.op(
            code, [x], out, padding=kind, strideH=strides[0], strideW=strides[1], filterHeight=height, filterWidth=width
        )

    return lower


def _resample2d(e: Emitter, out: Tensor, input: Tensor, mode: str, **_: Sizes) -> Tensor:
    code = "RESIZE_BILINEAR" if mode == "linear" else "RESIZE_NEAREST_NEIGHBOR"
    return e.op(code, [input, out.shape[1:3]], out, halfPixelCenters=True)


def _expand(e: Emitter, out: Tensor, input: Tensor, new_shape: Sizes) -> Tensor:
    padded = (1,) * (len(new_shape) - len(input.shape)) + input.shape
    ones = [new if old == 1 else 1 for old, new in zip(padded, new_shape)]
    # BROADCAST_TO would cut XNNPACK's graph in two, and multiplying by 1 changes nothing.
    is_fixed = all(old == new or (old == 1 and isinstance(new, int)) for old, new in zip(padded, new_shape))
    if input.type == "float32" and is_fixed and len(ones) <= _MAX_XNNPACK_RANK and math.prod(ones) <= 4096:
        return e.op("MUL", [input, e.constant(np.ones(ones), "float32")], out)
    return e.op("BROADCAST_TO", [input, new_shape], out)


def _pad(
    e: Emitter, out: Tensor, input: Tensor, beginning_padding: Sizes, ending_padding: Sizes, mode: str, value: float
) -> Tensor:
    if mode == "reflection":
        widths: Any = list(zip(beginning_padding, ending_padding))
        return e.op("MIRROR_PAD", [input, widths], out)
    return _padded(e, input, beginning_padding, ending_padding, e.constant(value, input.type) if value else None)


def _slice(
    e: Emitter, out: Tensor, input: Tensor, starts: Sequence[Dim], sizes: Sequence[Dim], strides: Sizes
) -> Tensor:
    is_fixed = all(isinstance(number, int) for number in (*starts, *sizes))
    if is_fixed and all(stride == 1 for stride in strides):
        return e.op("SLICE", [input, starts, sizes], out)

    ends = [start + size for start, size in zip(starts, sizes)]
    whole = [not isinstance(end, int) and end == length for end, length in zip(ends, input.shape)]
    last = [0 if to_end else from_the_end(end, length) for to_end, end, length in zip(whole, ends, input.shape)]
    steps = [min(stride, size if isinstance(size, int) else 2**30) for stride, size in zip(strides, sizes)]
    mask = sum(to_end << axis for axis, to_end in enumerate(whole))
    return e.op("STRIDED_SLICE", [input, list(map(from_the_end, starts, input.shape)), last, steps], out, endMask=mask)


def _split(e: Emitter, out: Tensor, input: Tensor, splits: Sizes, axis: int) -> list[Tensor]:
    parts = [like(out, (*out.shape[:axis], size, *out.shape[axis + 1 :])) for size in splits]
    if len(set(splits)) == 1:
        return e.op_with_outputs("SPLIT", [axis, input], parts, numSplits=len(parts))
    return e.op_with_outputs("SPLIT_V", [input, splits, axis], parts, numSplits=len(parts))


def _reverse(e: Emitter, out: Tensor, input: Tensor, axes: Sizes) -> Tensor:
    for axis in axes:  # One kernel takes only axes that are next to each other.
        input = e.op("REVERSE_V2", [input, [axis]], like(out))
    return input


def _last_positions(e: Emitter, out: Tensor, input: Tensor, count: Dim) -> Tensor:
    (length,) = input.shape
    if isinstance(length, int):
        positions = e.constant(np.arange(length), "int32")
    else:
        positions = e.op("RANGE", [0, length, 1], like(input))
    return e.op("UNSORTED_SEGMENT_MAX", [positions, input, count], out)


def _top_k(e: Emitter, out: Tensor, input: Tensor, k: int, **_: Any) -> list[Tensor]:
    values, indices = e.op_with_outputs("TOPK_V2", [input, k], [out, Tensor(out.shape, "int32")])
    return [values, e.cast(indices, "int64")]


def _matmul_integer(e: Emitter, out: Tensor, a: Tensor, b: Tensor, **_: Tensor) -> Tensor:
    return e.op("BATCH_MATMUL", [a, b], out)


def _with_scales(integers: Tensor, scales: Tensor) -> Tensor:
    """A weight in the form that makes a kernel quantise its float input as it runs."""
    assert scales.weight is not None
    if integers.type == "int4":
        halves = Derived(
            lambda array: array.astype(np.float16), "halved", [scales.weight], scales.weight.shape, "float16"
        )
        return replace(integers, block_scales=Tensor(scales.shape, "float16", halves))
    return replace(integers, row_scales=scales.weight)


def _matmul_dynamic(e: Emitter, out: Tensor, input: Tensor, weights: Tensor, scales: Tensor) -> Tensor:
    options = {"keepNumDims": len(input.shape) != 2, "asymmetricQuantizeInputs": True}
    return e.op("FULLY_CONNECTED", [input, _with_scales(weights, scales), None], out, **options)


_DIRECT = {
    "abs": "ABS", "add": "ADD", "ceil": "CEIL", "cos": "COS", "div": "DIV", "exp": "EXP", "floor": "FLOOR",
    "gelu": "GELU", "hard_swish": "HARD_SWISH", "log": "LOG", "max": "MAXIMUM", "min": "MINIMUM", "mul": "MUL",
    "neg": "NEG", "pow": "POW", "round_even": "ROUND", "sigmoid": "LOGISTIC", "sin": "SIN", "sqrt": "SQRT",
    "sub": "SUB", "tanh": "TANH",
}  # fmt: skip
_BOOLEAN = {
    "equal": "EQUAL", "greater": "GREATER", "greater_or_equal": "GREATER_EQUAL", "lesser": "LESS",
    "lesser_or_equal": "LESS_EQUAL", "logical_and": "LOGICAL_AND", "logical_not": "LOGICAL_NOT",
    "logical_or": "LOGICAL_OR", "not_equal": "NOT_EQUAL",
}  # fmt: skip

_LOWERINGS: dict[str, _Lowering] = {
    **{op: _direct(code) for op, code in _DIRECT.items()},
    **{op: _direct(code, "bool") for op, code in _BOOLEAN.items()},
    "_arange": lambda e, out, count: e.cast(e.op("RANGE", [0, count, 1], Tensor(out.shape, "int32")), "int64"),
    "_dimensions": lambda e, out, values: e.cast(e.sizes(values), "int64"),
    "_conv2d_dynamic": lambda e, out, filter, scales, **rest: _conv2d(
        e, out, filter=_with_scales(filter, scales), **rest
    ),
    "_matmul_dynamic": _matmul_dynamic,
    "_gelu_tanh": _direct("GELU", approximate=True),
    "_last_positions": _last_positions,
    "_matmul_integer": _matmul_integer,
    "_top_k": _top_k,
    "arg_max": _find("ARG_MAX"),
    "arg_min": _find("ARG_MIN"),
    "average_pool2d": _pool("AVERAGE_POOL_2D"),
    "cast": lambda e, out, input, data_type: e.cast(input, data_type),
    "concat": lambda e, out, inputs, axis: e.op("CONCATENATION", inputs, out, axis=axis),
    "conv2d": _conv2d,
    "conv_transpose2d": _conv_transpose2d,
    "cumulative_sum": lambda e, out, input, axis, exclusive, reversed: e.op(
        "CUMSUM", [input, axis], out, exclusive=exclusive, reverse=reversed
    ),
    "expand": _expand,
    "gather": lambda e, out, input, indices, axis: e.op("GATHER", [input, indices], out, axis=axis),
    "gemm": _gemm,
    "identity": lambda e, out, input: e.reshape(input, out.shape),
    "leaky_relu": lambda e, out, input, alpha: e.op("LEAKY_RELU", [input], out, alpha=alpha),
    "matmul": _matmul,
    "max_pool2d": _pool("MAX_POOL_2D"),
    "pad": _pad,
    "reduce_max": _reduce("REDUCE_MAX"),
    "reduce_mean": _reduce("MEAN"),
    "reduce_min": _reduce("REDUCE_MIN"),
    "reduce_product": _reduce("REDUCE_PROD"),
    "reduce_sum": _reduce("SUM"),
    "relu": _relu,
    "resample2d": _resample2d,
    "reshape": lambda e, out, input, new_shape: e.reshape(input, new_shape, out),
    "reverse": _reverse,
    "slice": _slice,
    "softmax": lambda e, out, input, axis: e.op("SOFTMAX", [input], out, beta=1.0),
    "split": _split,
    "tile": lambda e, out, input, repetitions: e.op("TILE", [input, repetitions], out),
    "transpose": lambda e, out, input, permutation: e.op("TRANSPOSE", [input, permutation], out),
}


def _where(e: Emitter, out: Tensor, node: Node) -> Tensor:
    condition, *choices = node.inputs
    return e.op("SELECT_V2", [e.boolean(condition), *map(e.plain, choices)], out)


def _quantize_linear(e: Emitter, out: Tensor, node: Node) -> Tensor:
    parameters = quantization_of(node)
    assert parameters is not None
    return e.op(
        "QUANTIZE", [e.plain(node.inputs[0])], Tensor(out.shape, "int8", quantization=as_signed(parameters, out.type))
    )


def _dequantize_linear(e: Emitter, out: Tensor, node: Node) -> Tensor:
    x, scale, zero_point = node.inputs
    parameters = quantization_of(node)
    assert parameters is not None
    if x.weight is None and parameters.per_tensor and x.data_type != "int32":
        return e.op("DEQUANTIZE", [e.quantized(x, parameters)], out)
    # XNNPACK would run DEQUANTIZE of a constant once and keep the floats. This way the weights stay small.
    steps = e.cast(e.plain(x), "float32")
    if parameters.zero_points.any():
        steps = e.op("SUB", [steps, e.constant(parameters.zero_points.reshape(zero_point.sizes), "float32")], like(out))
    return e.op("MUL", [steps, e.plain(scale)], out)


# These choose the form in which they take each input.
_ON_VALUES: dict[str, Callable[[Emitter, Tensor, Node], Tensor]] = {
    "dequantize_linear": _dequantize_linear,
    "quantize_linear": _quantize_linear,
    "where": _where,
}
