"""Writes a lowered graph as an ML Program in an `.mlpackage`.

The program goes from MIL's builder straight to coremltools' serialiser. `coremltools.convert` is not used, because
even with an empty pipeline it runs passes that change results, such as `sqrt(x ** 2)` to `x`.
"""

import importlib
import json
import threading
import uuid
from pathlib import Path
from typing import Any

import numpy as np

from ... import kernels
from ...ir.data_types import STORAGE
from ...ir.graph import Graph, Node, Origin
from ...passes.optimize.folding import MAX_FOLDED_BYTES
from .emitter import Emitter, Var, mil_type
from .features import Features, changes, features_of
from .library import coremltools
from .lowerings import LOWERINGS

MANIFEST = "Manifest.json"
_AUTHOR = "com.apple.CoreML"

# MIL's builder keeps the program under construction in a global.
_BUILDING = threading.Lock()


def write(graph: Graph, path: Path, *, half: bool, declared: Graph | None = None) -> None:
    """`declared` is the graph before narrowing. With `half`, float32 is computed in float16."""
    ct, features = coremltools(), features_of(graph)
    weights = path / "Data" / _AUTHOR / "weights"
    weights.mkdir(parents=True)
    serialize = importlib.import_module("coremltools.converters.mil.backend.mil.load").load
    # The builder evaluates every operator whose inputs are constants, infinities and all.
    with _BUILDING, np.errstate(all="ignore"):
        program = _program(graph, features, computed_in_float16(graph) if half else set())
        program._check_early_error_out_for_invalid_program()
        try:
            model = serialize(program, str(weights), specification_version=ct.target.iOS17, convert_to="mlprogram")
        except RuntimeError as error:  # From the C++ that writes the weights.
            raise OSError(0, str(error)) from error
    for key, changed in changes(declared or graph, features).items():
        model.description.metadata.userDefined[f"webnn_native.{key}"] = json.dumps(changed)
    weights.with_name("model.mlmodel").write_bytes(model.SerializeToString())
    (path / MANIFEST).write_text(json.dumps(_manifest(), indent=4))


def computed_in_float16(graph: Graph) -> set[Origin]:
    """Not an operator with a cast in it: that chose float32 for the integers or intermediates that it must hold."""
    keeping_types = {
        node.origin
        for node in graph.nodes
        if node.op in ("cast", "_matmul_integer") or (node.op, node.data_type) == ("dequantize_linear", "int32")
    }
    return {node.origin for node in graph.nodes} - keeping_types


def node_named(name: str, graph: Graph, features: Features) -> Node | None:
    """The node that an inner variable of the program was made for."""
    index = name.removeprefix(features.prefix).partition("_")[0]
    return graph.nodes[int(index)] if name.startswith(features.prefix) and index.isdigit() else None


def _program(graph: Graph, features: Features, in_float16: set[Origin]) -> Any:
    ct = coremltools()
    mil = ct.converters.mil.mil
    placeholders = {
        feature.name: mil.Builder.placeholder(feature.shape, mil_type(feature.data_type))
        for feature in filter(None, (*features.inputs.values(), features.placeholder))
    }
    with mil.Function(placeholders, opset_version=ct.target.iOS17) as function:
        e = Emitter(graph)
        for name, value in graph.inputs.items():
            e.bind(value, function.inputs[features.inputs[name].name])
        for index, node in enumerate(graph.nodes):
            e.name_after(f"{features.prefix}{index}")
            e.in_float16 = node.origin in in_float16
            _lower(e, node)
        e.name_after(f"{features.prefix}end")
        function.set_outputs(_named_outputs(e, graph, features))
        _remove_unread(function)
        for var in function.inputs.values():
            if not var.child_ops:  # Core ML refuses an input that no operator reads.
                e.op("identity", x=var)
    program = mil.Program()
    program.add_function("main", function)
    return program


def _lower(e: Emitter, node: Node) -> None:
    e.grows = node.outputs[0].nbytes > max(MAX_FOLDED_BYTES, sum(value.nbytes for value in node.inputs))
    if (node.op.startswith("reduce_") or "pool" in node.op) and (known := e.plain(node.inputs[0]).val) is not None:
        # Too large for folding. With a recent NumPy, coremltools cannot load a program that reduces a constant.
        results = kernels.evaluate(node, [known.reshape(node.inputs[0].sizes).astype(STORAGE[node.data_type])])
    else:
        results = LOWERINGS[node.op](e, **node.arguments(lambda value: value))
    for value, result in zip(node.outputs, results if isinstance(results, list | tuple) else [results], strict=True):
        e.bind(value, result)
    swaps_last_two = (*range(node.rank - 2), node.rank - 1, node.rank - 2)
    if node.op == "transpose" and node.options["permutation"] == swaps_last_two and not e.is_constant(node.outputs[0]):
        e.transposed_from[node.outputs[0]] = node.inputs[0]


def _named_outputs(e: Emitter, graph: Graph, features: Features) -> list[Var]:
    outputs: dict[Var, None] = {}
    for name, value in graph.outputs.items():
        var = e.held_as(value, features.outputs[name].data_type)
        if var.op is None or var.op.op_type.startswith("const") or var in outputs:
            var = e.op("identity", x=var)
        var.set_name(features.outputs[name].name)
        outputs[var] = None
    return list(outputs)


def _remove_unread(function: Any) -> None:
    """Such as a transpose that the `matmul` after it has taken over."""
    for operation in reversed(list(function.operations)):
        if not any(var.child_ops or var.consuming_blocks for var in operation.outputs):
            function.remove_ops([operation])


def _manifest() -> dict[str, Any]:
    items = {"model.mlmodel": "CoreML Model Specification", "weights": "CoreML Model Weights"}
    entries = {
        str(uuid.uuid4()).upper(): {"author": _AUTHOR, "description": text, "name": name, "path": f"{_AUTHOR}/{name}"}
        for name, text in items.items()
    }
    return {"fileFormatVersion": "1.0.0", "itemInfoEntries": entries, "rootModelIdentifier": next(iter(entries))}
