"""Writes a lowered graph as an ML Program in an `.mlpackage`.

The program goes from MIL's builder straight to coremltools' serialiser. `coremltools.convert` is not used, because
even with an empty pipeline it runs passes that change results, such as `sqrt(x ** 2)` to `x`.
"""

import importlib
import json
import threading
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ... import kernels
from ...ir.data_types import STORAGE
from ...ir.graph import Graph, Node, Origin, Value
from ...passes.analysis.ranges import Limits
from ...passes.optimize.folding import MAX_FOLDED_BYTES
from ...passes.optimize.precision.half_operators import computed_in_float16
from .emitter import Emitter, Var, mil_type
from .features import Features, changes, features_of
from .library import coremltools
from .lowerings import LOWERINGS
from .table import has_weights_in_blocks

MANIFEST = "Manifest.json"
_AUTHOR = "com.apple.CoreML"

# MIL's builder keeps the program under construction in a global.
_BUILDING = threading.Lock()


def write(
    graph: Graph,
    path: Path,
    *,
    half: bool,
    keep_widened: bool = False,
    declared: Graph | None = None,
    limits: Limits | None = None,
    metadata: Mapping[str, str] | None = None,
) -> None:
    """With `half`, float32 is computed in float16; see `computed_in_float16`.

    The rest goes into the metadata: how the graph was `declared` before narrowing, the `limits` on its inputs, and
    the model's own keys.
    """
    ct, features = coremltools(), features_of(graph)
    release = ct.target.iOS18 if any(map(has_weights_in_blocks, graph.nodes)) else ct.target.iOS17
    weights = path / "Data" / _AUTHOR / "weights"
    weights.mkdir(parents=True)
    serialize = importlib.import_module("coremltools.converters.mil.backend.mil.load").load
    # The builder evaluates every operator whose inputs are constants, infinities and all.
    with _BUILDING, np.errstate(all="ignore"):
        program = _program(graph, features, computed_in_float16(graph, keep_widened) if half else set(), release)
        program._check_early_error_out_for_invalid_program()
        try:
            model = serialize(program, str(weights), specification_version=release, convert_to="mlprogram")
        except RuntimeError as error:  # From the C++ that writes the weights.
            raise OSError(0, str(error)) from error
    recorded = changes(declared or graph, features)
    if limits:
        recorded["input_limits"] = {"format_version": 1, "largest_magnitudes": limits}
    model.description.metadata.userDefined.update(
        {**(metadata or {}), **{f"webnn_native.{key}": json.dumps(entry) for key, entry in recorded.items()}}
    )
    weights.with_name("model.mlmodel").write_bytes(model.SerializeToString())
    (path / MANIFEST).write_text(json.dumps(_manifest(), indent=4))


def node_named(name: str, graph: Graph, features: Features) -> Node | None:
    """The node that an inner variable of the program was made for."""
    index = name.removeprefix(features.prefix).partition("_")[0]
    return graph.nodes[int(index)] if name.startswith(features.prefix) and index.isdigit() else None


def _program(graph: Graph, features: Features, in_float16: set[Origin], release: Any) -> Any:
    mil = coremltools().converters.mil.mil
    placeholders = {
        feature.name: mil.Builder.placeholder(feature.shape, mil_type(feature.data_type))
        for feature in filter(None, (*features.inputs.values(), features.placeholder))
    }
    with mil.Function(placeholders, opset_version=release) as function:
        e, makers_of_filters = Emitter(graph), _makers_of_filters(graph)
        for name, value in graph.inputs.items():
            e.bind(value, function.inputs[features.inputs[name].name])
        for index, node in enumerate(graph.nodes):
            e.name_after(f"{features.prefix}{index}")
            e.in_float16 = node.origin in in_float16
            _lower(e, node, node in makers_of_filters)
        e.name_after(f"{features.prefix}end")
        function.set_outputs(_named_outputs(e, graph, features))
        _remove_unread(function)
        for var in function.inputs.values():
            if not var.child_ops:  # Core ML refuses an input that no operator reads.
                e.op("identity", x=var)
    program = mil.Program()
    program.add_function("main", function)
    return program


def _makers_of_filters(graph: Graph) -> set[Node]:
    """The nodes that compute a convolution's filter from constants alone."""
    derived: set[Value] = set()
    for node in graph.nodes:
        if all(value.weight is not None or value in derived for value in node.inputs):
            derived.update(node.outputs)
    wanted = derived & {node.input("filter") for node in graph.nodes if "filter" in node.roles}
    makers = set()
    for node in reversed(graph.nodes):
        if not wanted.isdisjoint(node.outputs):
            makers.add(node)
            wanted.update(node.inputs)
    return makers


def _lower(e: Emitter, node: Node, makes_filter: bool) -> None:
    e.grows = node.outputs[0].nbytes > max(MAX_FOLDED_BYTES, sum(value.nbytes for value in node.inputs))
    source = node.inputs[0]
    if makes_filter and node.op == "transpose":
        results: Any = e.transposed(source, node.options["permutation"])
    elif makes_filter and node.op != "dequantize_linear":  # That one gives a constant anyway, and a smaller one.
        results = list(map(np.asarray, kernels.evaluate(node, [e.elements(value) for value in node.inputs])))
    elif (node.op.startswith("reduce_") or "pool" in node.op) and (known := e.plain(source).val) is not None:
        # Too large for folding. With a recent NumPy, coremltools cannot load a program that reduces a constant.
        results = kernels.evaluate(node, [known.reshape(source.sizes).astype(STORAGE[node.data_type])])
    else:
        results = LOWERINGS[node.op](e, **node.arguments(lambda value: value))
    for value, result in zip(node.outputs, results if isinstance(results, list | tuple) else [results], strict=True):
        e.bind(value, result)
    is_tied = e.is_constant(source) and not e.is_constant(node.outputs[0])
    if is_tied and node.op == "transpose" and node.options["permutation"] == (1, 0):
        e.transposed_from[node.outputs[0]] = source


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
