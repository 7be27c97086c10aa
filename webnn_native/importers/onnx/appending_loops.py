"""ONNX Runtime copies a sequence at each append, so a loop that fills one is quadratic there. Stacking is linear."""

from collections import Counter
from collections.abc import Iterator

import numpy as np
import onnx
from onnx import helper, numpy_helper

from .structure import all_graphs, names_read


def stack_what_loops_append(model: onnx.ModelProto) -> bool:
    """Rewrites in place, and returns whether it did. A run of the result fails if the items differ in shape."""
    is_changed = False
    for graph in list(all_graphs(model.graph)):
        empty = {node.output[0] for node in graph.node if node.op_type == "SequenceEmpty" and not _holds_strings(node)}
        for index, loop in reversed([found for found in enumerate(graph.node) if found[1].op_type == "Loop"]):
            # The loop's inputs and its body's start with a count and a condition; the body's outputs, a condition.
            for place in reversed([place for place, name in enumerate(loop.input[2:]) if name in empty]):
                if place < len(loop.output) and loop.output[place] and _stack(loop, place):
                    for node in reversed(list(_unstacked(loop, place))):
                        graph.node.insert(index + 1, node)
                    is_changed = True
    return is_changed


def _holds_strings(empty: onnx.NodeProto) -> bool:
    return any(attribute.i == onnx.TensorProto.STRING for attribute in empty.attribute)


def _stack(loop: onnx.NodeProto, place: int) -> bool:
    """Changes the body, if it appends once to the carried sequence at `place` and does nothing else with it."""
    body = loop.attribute[0].g
    before, after = body.input[2 + place].name, body.output[1 + place].name
    readers = Counter([*(name for node in body.node for name in names_read(node)), *(o.name for o in body.output)])
    append = next((node for node in body.node if after in node.output), onnx.NodeProto())
    if append.op_type != "SequenceInsert" or append.input[0] != before or any(append.input[2:]):
        return False
    if (readers[before], readers[after]) != (1, 1) or len(loop.output) != len(body.output) - 1:
        return False
    body.node.append(helper.make_node("Shape", [append.input[1]], [f"{after}/shape"]))
    append.CopyFrom(helper.make_node("Identity", [append.input[1]], [f"{after}/item"]))
    del body.input[2 + place], body.output[1 + place], loop.input[2 + place]
    body.output.extend(onnx.ValueInfoProto(name=f"{after}/{part}") for part in ("item", "shape"))
    for stale in [info for info in body.value_info if info.name in (before, after)]:
        body.value_info.remove(stale)
    return True


def _unstacked(loop: onnx.NodeProto, place: int) -> Iterator[onnx.NodeProto]:
    """The nodes to follow the loop. It compares only the items' bytes, so an index out of range checks their shapes."""
    sequence = loop.output.pop(place)
    steps = {
        "first": ("Slice", "shapes", "zero", "one"),
        "differences": ("Sub", "shapes", "first"),
        "distances": ("Abs", "differences"),
        "total": ("ReduceSum", "distances"),
        "checked": ("Gather", "zero", "total"),
        "flat": ("Reshape", "checked", "one"),
        "declared": ("Shape", "items"),
        "shape": ("Add", "declared", "flat"),
        "same": ("Reshape", "items", "shape"),
    }
    loop.output.extend(f"{sequence}/all {part}" for part in ("items", "shapes"))
    for number, name in enumerate(("zero", "one")):
        value = numpy_helper.from_array(np.array([number], np.int64))
        yield helper.make_node("Constant", [], [f"{sequence}/all {name}"], value=value)
    for name, (op, *inputs) in steps.items():
        yield helper.make_node(op, [f"{sequence}/all {part}" for part in inputs], [f"{sequence}/all {name}"])
    yield helper.make_node("SplitToSequence", [f"{sequence}/all same"], [sequence], keepdims=0)
