"""Splits an ATen graph into pieces for WebNN, and a graph that calls them between the operators that stay eager.

Views are made by PyTorch, from the tensors that pieces return. So results share memory just as they do in eager mode.
"""

import collections
import operator
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..context import MLContext
from .operators import (
    ARITHMETIC,
    ATTENTION,
    COPIES,
    aten,
    draws_random_numbers,
    is_exact,
    is_free,
    may_make_nan,
    named_arguments,
)
from .piece import TorchPiece, is_reduced_precision


def partition(module: GraphModule, weights: Collection[int], context: MLContext) -> GraphModule:
    """`weights` are the positions of the arguments that are worth making constants."""
    # PyTorch rounds float16 after each operator, and runtimes do not.
    floats = {torch.float32, torch.float16} if is_reduced_precision(context) else {torch.float32}
    _make_numbers_tensors(module.graph)
    _drop_empty_parts(module.graph)
    nodes = list(module.graph.nodes)
    free = {node for node in nodes if is_free(node, floats)}
    roots: dict[Node, list[Node]] = {}  # What a node reads, looking through the free ones.
    for node in nodes:
        read = (roots[given] if given in free else [given] for given in node.all_input_nodes)
        roots[node] = list(dict.fromkeys(root for found in read for root in found))
    stages = _schedule([node for node in nodes if node not in free], roots, lambda node: is_exact(node, floats))

    placeholders = module.graph.find_nodes(op="placeholder")
    constant = {placeholders[index] for index in weights}
    outer = _Copier(free)
    for stage, members in sorted(stages.items()):
        if stage % 2 == 0 or not any(_computes(node) for node in members):
            outer.copy_all(members)
            continue
        inside = set(members)
        inputs = list(dict.fromkeys(root for node in members for root in roots[node] if root not in inside))
        used = {root for node in nodes if node not in inside and node not in free for root in roots[node]}
        # A piece looks for NaN in its outputs, since a runtime's `relu` or `max` may drop one on the way.
        outputs = [node for node in members if node in used or may_make_nan(node)]
        piece = TorchPiece(
            _extract(members, inputs, outputs, free),
            [node.meta["val"] for node in inputs],
            [node.meta["val"] for node in outputs],
            [index for index, node in enumerate(inputs) if node in constant],
            [index for index, node in enumerate(outputs) if node.users.keys() - inside <= {module.graph.output_node()}],
            context,
        )
        call = outer.graph.call_function(piece.run, tuple(outer.copies[node] for node in inputs))
        for index, node in enumerate(outputs):
            outer.copies[node] = outer.graph.call_function(operator.getitem, (call, index))
    return GraphModule(module, outer.graph)


def _schedule(
    nodes: Iterable[Node], roots: dict[Node, list[Node]], is_ours: Callable[[Node], bool]
) -> dict[int, list[Node]]:
    """Even stages are eager and odd ones are pieces. Each node runs as early as it can, which makes the fewest."""
    stage_of: dict[Node, int] = {}
    stages: dict[int, list[Node]] = collections.defaultdict(list)
    last_effect = 0
    for node in nodes:
        stage = max((stage_of[root] for root in roots[node]), default=0)
        if node.op == "output":
            stage = max(stages, default=0)
        stage += stage % 2 != is_ours(node)
        if stage % 2 == 0 and _may_have_effects(node):
            stage = last_effect = max(stage, last_effect)
        stage_of[node] = stage
        stages[stage].append(node)
    return stages


def _may_have_effects(node: Node) -> bool:
    """Random numbers have to be drawn in their order, and any operator from outside ATen may draw some."""
    if node.op != "call_function" or not isinstance(node.target, torch._ops.OperatorBase):
        return False
    return node.target.namespace != "aten" or draws_random_numbers(node.target, node.args, node.kwargs)


def _computes(node: Node) -> bool:
    """Copying data, or making a mask, is not worth an export."""
    value = node.meta["val"]
    return node.target not in COPIES and isinstance(value, torch.Tensor) and value.is_floating_point()


def _make_numbers_tensors(graph: Graph) -> None:
    """So that in `x / n`, Python computes `n`, and one export serves all its values."""
    for node in graph.nodes:
        if node.target in ARITHMETIC and isinstance(number := node.args[1], Node):
            value, result = number.meta.get("val"), node.meta["val"]
            if isinstance(value, torch.SymInt | torch.SymFloat) and result.dtype == torch.float32:
                with graph.inserting_before(node):
                    tensor = graph.call_function(torch.scalar_tensor, (number,), {"dtype": result.dtype})
                with result.fake_mode:
                    tensor.meta["val"] = torch.empty((), dtype=result.dtype, device="cpu")
                node.update_arg(1, tensor)


def _drop_empty_parts(graph: Graph) -> None:
    """A KV cache starts empty, which WebNN cannot express. Each layer would end a piece."""
    for node in graph.find_nodes(op="call_function", target=aten.cat.default):
        parts = [part for part in node.args[0] if not statically_known_true(part.meta["val"].numel() == 0)]
        if parts and all(part.meta["val"].dtype == node.meta["val"].dtype for part in node.args[0]):
            node.update_arg(0, parts)


def _extract(members: Iterable[Node], inputs: Iterable[Node], outputs: Iterable[Node], free: set[Node]) -> GraphModule:
    inner = _Copier(free)
    inner.copies = {node: inner.graph.placeholder(node.name) for node in inputs}
    inner.copy_all(members)
    inner.graph.output(tuple(inner.copies[node] for node in outputs))
    for node in list(inner.graph.nodes):
        node.meta = {}
        if node.target in (aten.view.default, aten._unsafe_view.default):
            node.target = aten.reshape.default  # The exporter is given contiguous inputs.
        elif node.target is aten.clamp.default:  # The exporter fails on an int beside a float.
            node.args = tuple(float(bound) if isinstance(bound, int) else bound for bound in node.args)
        elif node.target is ATTENTION:
            # Back to the public operator, which is the one that the exporter translates in full.
            arguments = named_arguments(ATTENTION, node.args, node.kwargs) | {"enable_gqa": True}
            node.args = tuple(arguments.pop(name) for name in ("query", "key", "value"))
            node.target, node.kwargs = aten.scaled_dot_product_attention.default, arguments
            for first in list(node.users):
                first.replace_all_uses_with(node)
                inner.graph.erase_node(first)
    return GraphModule(torch.nn.Module(), inner.graph)


class _Copier:
    """Copies nodes into a new graph, each after the free nodes that it needs."""

    def __init__(self, free: set[Node]) -> None:
        self.graph, self._free = Graph(), free
        self.copies: dict[Node, Any] = {}

    def copy_all(self, nodes: Iterable[Node]) -> None:
        pending = list(nodes)[::-1]
        while pending:
            node = pending.pop()
            if missing := [given for given in node.all_input_nodes if given not in self.copies]:
                assert missing[0] in self._free
                pending += [node, missing[0]]
            else:
                self.copies[node] = self.graph.node_copy(node, self.copies.__getitem__)
