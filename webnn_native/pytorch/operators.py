"""The ATen operators that WebNN computes as PyTorch does. Any other stays eager.

Left out on purpose: random numbers, which must come from PyTorch's generator; integers, whose overflow and division
differ; indexing, where PyTorch raises an error and WebNN clamps; sorting, whose ties fall otherwise; and whatever reads
strides. The exporter's own translations of many more are approximate, so an operator is added only with a test.
"""

import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
ATTENTION = aten._scaled_dot_product_flash_attention_for_cpu.default


def _overloads(names: str) -> set[Any]:
    return {operator.attrgetter(name if "." in name else f"{name}.default")(aten) for name in names.split()}


_VIEWS = _overloads("""
    _unsafe_view alias detach expand permute select.int slice.Tensor split.Tensor split_with_sizes squeeze.dim
    squeeze.dims t transpose.int unbind.int unsqueeze view
""")
_FILLS = _overloads("full ones scalar_tensor zeros")
_SIZE_ARITHMETIC = {
    *(aten.sym_size.int, torch.sym_max, torch.sym_min),
    *(operator.add, operator.floordiv, operator.mod, operator.mul, operator.neg, operator.sub),
}
COPIES = _overloads("""
    _to_copy cat clone constant_pad_nd copy flip full_like new_full new_ones new_zeros ones_like repeat roll
    select_scatter slice_scatter stack tril triu zeros_like
""")
ARITHMETIC = _overloads("add.Tensor div.Tensor mul.Tensor sub.Tensor")
_LOGIC = _overloads("bitwise_and.Tensor bitwise_not bitwise_or.Tensor logical_and logical_not logical_or where.self")
_ON_FLOATS = ARITHMETIC | _overloads("""
    _log_softmax _safe_softmax _softmax abs add.Scalar addmm amax amin avg_pool2d baddbmm bmm ceil clamp clamp_max
    clamp_min convolution cos div.Scalar eq.Scalar eq.Tensor erf exp expm1 floor ge.Scalar ge.Tensor gelu gt.Scalar
    gt.Tensor hardsigmoid hardswish hardtanh le.Scalar le.Tensor leaky_relu linalg_vector_norm log log1p lt.Scalar
    lt.Tensor masked_fill.Scalar maximum mean mean.dim minimum mm mul.Scalar ne.Scalar ne.Tensor neg pow.Tensor_Scalar
    reciprocal relu rsqrt rsub.Scalar sigmoid silu sin softplus sqrt sum sum.dim_IntList tanh _prelu_kernel
""")
# Their other results serve the backward pass, and the exporter makes some of those up.
_FIRST_RESULT_ONLY = {ATTENTION} | _overloads("""
    _native_batch_norm_legit_no_training max_pool2d_with_indices native_group_norm native_layer_norm
""")
_NOT_FOR_NEGATIVES = _overloads("log log1p rsqrt sqrt")
EXACT = COPIES | _LOGIC | _ON_FLOATS | _FIRST_RESULT_ONLY

_GUARDS: dict[Any, Callable[[dict[str, Any]], Any]] = {
    ATTENTION: lambda a: not a["dropout_p"] and not (a["is_causal"] and a["attn_mask"] is not None),
    aten.avg_pool2d.default: lambda a: not a["ceil_mode"] and a["divisor_override"] is None,
    aten.amax.default: lambda a: a["dim"],
    aten.amin.default: lambda a: a["dim"],
    aten.linalg_vector_norm.default: lambda a: a["ord"] in (1, 2) and a["dim"] and a["self"].meta["val"].ndim,
    aten.pow.Tensor_Scalar: lambda a: a["exponent"] in (2, 3),
}


def named_arguments(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    defaults = {parameter.name: parameter.default_value for parameter in op._schema.arguments}
    return {**defaults, **dict(zip(defaults, args)), **kwargs}


def example_size(size: Any) -> int:
    """What a size was when it was traced, without the guard that `int` would add. One that depends on data is 2."""
    found = size.node.hint if isinstance(size, torch.SymInt) else size
    return 2 if found is None else found


def draws_random_numbers(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    if not isinstance(op, torch._ops.OpOverload) or torch.Tag.nondeterministic_seeded not in op.tags:
        return False
    arguments = named_arguments(op, args, kwargs)
    return all(arguments.get(switch) not in (False, 0) for switch in ("train", "training", "dropout_p"))


def is_free(node: Node, floats: Collection[torch.dtype]) -> bool:
    """Whether it costs so little that it is repeated wherever it is needed: a view, a size or a constant."""
    if node.target is operator.getitem:
        return node.args[0].target in _VIEWS and is_free(node.args[0], floats)
    if node.target in _SIZE_ARITHMETIC:
        return _is_size(node.meta.get("val"))
    if node.target in (aten.squeeze.dim, aten.squeeze.dims) and node.meta["val"].ndim == node.args[0].meta["val"].ndim:
        return False  # The exporter fails on one that removes nothing.
    return node.target in _VIEWS | _FILLS and _takes(node, {*floats, torch.bool})


def is_exact(node: Node, floats: Collection[torch.dtype]) -> bool:
    if node.target is operator.getitem:
        return node.args[0].target in _FIRST_RESULT_ONLY and is_exact(node.args[0], floats)
    result = node.meta.get("val")
    if node.target in _FIRST_RESULT_ONLY:
        if any(user.args[1] != 0 for user in node.users):
            return False
        result = result[0]
    elif node.target not in EXACT:
        return False
    if not _takes(node, {*floats, torch.bool}) or not _is_plain(result, {*floats, torch.bool}):
        return False
    if node.target not in COPIES and node.target not in _LOGIC and node.args[0].meta["val"].dtype not in floats:
        return False
    guard = _GUARDS.get(node.target)
    return _fills_its_storage(result) and (
        guard is None or bool(guard(named_arguments(node.target, node.args, node.kwargs)))
    )


def may_make_nan(node: Node) -> bool:
    """Out of ordinary numbers, as the logarithm of a negative one does."""
    if node.target is aten.div.Tensor:
        return isinstance(divisor := node.args[1], Node) and divisor.target not in {*_FILLS, torch.scalar_tensor}
    return node.target in _NOT_FOR_NEGATIVES and not _is_never_negative(node.args[0])


def _is_never_negative(value: Any, depth: int = 4) -> bool:
    """It need only see through a variance, so that normalisations stay fused."""
    if not isinstance(value, Node):
        return value >= 0
    if value.target is aten.pow.Tensor_Scalar:
        return value.args[1] == 2
    if not depth or value.kwargs or value.target not in (aten.add.Tensor, aten.mean.dim, aten.sum.dim_IntList):
        return False
    terms = value.args if value.target is aten.add.Tensor else value.args[:1]
    return all(_is_never_negative(term, depth - 1) for term in terms)


def _takes(node: Node, types: Collection[torch.dtype]) -> bool:
    values = [given.meta.get("val") for given in node.all_input_nodes]
    results = [] if node.target in _FIRST_RESULT_ONLY else tree_leaves(node.meta.get("val"))
    return all(_is_size(value) or _is_plain(value, types) for value in (*values, *results))


def _is_size(value: Any) -> bool:
    return isinstance(value, torch.SymInt) and not free_unbacked_symbols(value)


def _is_plain(value: Any, types: Collection[torch.dtype]) -> bool:
    return (
        isinstance(value, torch.Tensor)
        and value.dtype in types
        and value.device.type == "cpu"
        and value.layout == torch.strided
        and not free_unbacked_symbols(value)
        and not statically_known_true(value.numel() == 0)
    )


def _fills_its_storage(tensor: torch.Tensor) -> bool:
    """A copy of a slice may keep the slice's gaps and offset."""
    return statically_known_true(tensor.untyped_storage().nbytes() == tensor.numel() * tensor.element_size())
