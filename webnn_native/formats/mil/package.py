"""Writes a lowered graph as an ML Program in an `.mlpackage`.

The program goes from MIL's builder straight to coremltools' serialiser. `coremltools.convert` is not used, because
even with an empty pipeline it runs passes that change results, such as `sqrt(x ** 2)` to `x`.
"""

import functools
import importlib
import json
import threading
import uuid
from collections.abc import Container, Hashable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ... import kernels
from ...ir import dims
from ...ir.data_types import STORAGE
from ...ir.dims import NeedsNumber
from ...ir.graph import Graph, Node, Origin, Value
from ...passes.analysis.ranges import Limits
from ...passes.optimize.folding import MAX_FOLDED_BYTES
from .emitter import Emitter, Var, mil_type
from .features import MAX_RANK, Features, changes, features_of, held_shape
from .flexible import Enumerated, Ranged
from .library import coremltools
from .lowerings import LOWERINGS
from .neural_engine import ChannelsFirst
from .table import has_weights_in_blocks

MANIFEST = "Manifest.json"
_AUTHOR = "com.apple.CoreML"

# MIL's builder keeps the program under construction in a global.
_BUILDING = threading.Lock()


class Form(NamedTuple):
    """How a graph is written."""

    in_float16: Container[Origin] = ()  # The operators that compute float32 in float16.
    neural_engine: bool = False  # Whether a transformer gets its layout.
    shapes: Enumerated | Ranged | None = None  # What the dynamic dimensions may be.
    images: Container[str] = ()  # Inputs that are pictures.
    states: Mapping[str, str] = {}  # Each of these outputs is left in the input that it names, which is a state.


def function_name(index: int) -> str:
    return f"main_{index}" if index else "main"


def check_dynamic_dimensions(graph: Graph) -> None:
    """Raises `NeedsNumber` for what the table cannot see, since it goes node by node."""
    derived = _from_constants(graph)
    for node in (node for node in graph.nodes if "filter" in node.roles and node.dimension_names()):
        if node.input("filter").weight is None and node.input("filter") not in derived:
            raise NeedsNumber(f"{node.origin} has a filter that is computed at run time")
    held = {dim for value in graph.inputs.values() for dim in held_shape(value)}
    if hidden := sorted(name for name in graph.dimension_names() if dims.named(name) not in held):
        raise NeedsNumber(f"only an input of a rank over {MAX_RANK} has {hidden}")


def write(
    graphs: Sequence[Graph],
    path: Path,
    form: Form,
    declared: Graph | None = None,
    limits: Limits | None = None,
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Each graph is a function, and they share their weights.

    The rest goes into the metadata: how the first graph was `declared` before narrowing, the `limits` on its inputs,
    and the model's own keys.
    """
    ct, graph = coremltools(), graphs[0]
    features, release = features_of(graph), ct.target.iOS18 if _needs_ios_18(graphs, form) else ct.target.iOS17
    if form.shapes is not None:
        check_dynamic_dimensions(graph)
    weights = path / "Data" / _AUTHOR / "weights"
    weights.mkdir(parents=True)
    serialize = importlib.import_module("coremltools.converters.mil.backend.mil.load").load
    # The builder evaluates every operator whose inputs are constants, infinities and all.
    with _BUILDING, np.errstate(all="ignore"):
        program = _program(graphs, form, release)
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


def _needs_ios_18(graphs: Sequence[Graph], form: Form) -> bool:
    dynamic = [value for value in graphs[0].inputs.values() if any(map(dims.names_in, value.shape))]
    if len(graphs) > 1 or (isinstance(form.shapes, Enumerated) and len(dynamic) > 1):
        return True
    return any(node.op == "_update_slice" or has_weights_in_blocks(node) for node in graphs[0].nodes)


def _program(graphs: Sequence[Graph], form: Form, release: Any) -> Any:
    mil, conversions = coremltools().converters.mil.mil, dict[Hashable, Any]()
    program = mil.Program()
    for index, graph in enumerate(graphs):
        program.add_function(function_name(index), _function(Emitter(graph, conversions), graph, form, release))
    if len(graphs) > 1:  # As `coremltools.utils.save_multifunction` does.
        passes = importlib.import_module("coremltools.converters.mil.mil.passes.pass_registry").PASS_REGISTRY
        passes["common::const_deduplication"]._deduplicate_const_across_functions(program)
        program.export_as_multifunction = True
    return program


def _function(e: Emitter, graph: Graph, form: Form, release: Any) -> Any:
    mil, features = coremltools().converters.mil.mil, features_of(graph)
    with mil.Function(_placeholders(features, form), opset_version=release) as function:
        function.set_input_types(tuple(_input_types(features, form)))
        inputs = {name: function.inputs[feature.name] for name, feature in features.inputs.items()}
        e.name_after(f"{features.prefix}start")
        for name, value in graph.inputs.items():
            e.bind_input(
                value, e.op("read_state", input=inputs[name]) if name in form.states.values() else inputs[name]
            )
        updates = {graph.outputs[output]: inputs[name] for output, name in form.states.items()}
        makers_of_filters = _makers_of_filters(graph)
        layout = (
            ChannelsFirst(e) if form.neural_engine and any(node.op == "_attention" for node in graph.nodes) else None
        )
        for index, node in enumerate(graph.nodes):
            e.name_after(f"{features.prefix}{index}")
            e.in_float16, e.grows = node.origin in form.in_float16, _grows(node)
            if node in makers_of_filters or layout is None or not layout.lower(node):
                _lower(e, node, node in makers_of_filters)
            if (state := updates.get(node.outputs[0])) is not None:
                e.bind(node.outputs[0], e.op("coreml_update_state", state=state, value=node.outputs[0]))
        e.name_after(f"{features.prefix}end")
        function.set_outputs(_named_outputs(e, graph, features, form.states))
        _remove_unread(function)
        for var in function.inputs.values():
            if not var.child_ops:  # Core ML refuses an input that no operator reads.
                e.op("identity", x=var)
    return function


def _placeholders(features: Features, form: Form) -> dict[str, Any]:
    mil = coremltools().converters.mil.mil
    symbol = functools.cache(lambda dim: dim if isinstance(dim, int) else mil.get_new_symbol())
    states = {features.inputs[name] for name in form.states.values()}
    return {
        feature.name: mil.Builder.state_tensor_placeholder(feature.shape, mil_type("float16"))
        if feature in states
        else mil.Builder.placeholder(tuple(map(symbol, feature.shape)), mil_type(feature.data_type))
        for feature in filter(None, (*features.inputs.values(), features.placeholder))
    }


def _input_types(features: Features, form: Form) -> Iterator[Any]:
    """For the inputs that are more than an array of one shape."""
    ct = coremltools()
    for name, feature in features.inputs.items():
        is_dynamic = any(map(dims.names_in, feature.shape))
        shape = form.shapes.describe(feature.shape) if form.shapes and is_dynamic else feature.shape
        if name in form.images:
            colours = ct.colorlayout.RGB if feature.shape[1] == 3 else ct.colorlayout.GRAYSCALE
            yield ct.ImageType(feature.name, shape, color_layout=colours, channel_first=True)
        elif is_dynamic:
            yield ct.TensorType(feature.name, shape)


def _grows(node: Node) -> bool:
    values = (*node.inputs, node.outputs[0])
    if any(not isinstance(size, int) for value in values for size in value.shape):
        return False
    return node.outputs[0].nbytes > max(MAX_FOLDED_BYTES, sum(value.nbytes for value in node.inputs))


def _from_constants(graph: Graph) -> set[Value]:
    derived: set[Value] = set()
    for node in graph.nodes:
        if all(value.weight is not None or value in derived for value in node.inputs) and not node.dimension_names():
            derived.update(node.outputs)
    return derived


def _makers_of_filters(graph: Graph) -> set[Node]:
    """The nodes that compute a convolution's filter from constants alone."""
    wanted = _from_constants(graph) & {node.input("filter") for node in graph.nodes if "filter" in node.roles}
    makers = set()
    for node in reversed(graph.nodes):
        if not wanted.isdisjoint(node.outputs):
            makers.add(node)
            wanted.update(node.inputs)
    return makers


def _lower(e: Emitter, node: Node, makes_filter: bool) -> None:
    source = (node.inputs or node.outputs)[0]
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


def _named_outputs(e: Emitter, graph: Graph, features: Features, states: Container[str]) -> list[Var]:
    outputs: dict[Var, None] = {}
    for name in (name for name in graph.outputs if name not in states):
        var = e.held_as(graph.outputs[name], features.outputs[name].data_type)
        if var.op is None or var.op.op_type.startswith("const") or var in outputs:
            var = e.op("identity", x=var)
        var.set_name(features.outputs[name].name)
        outputs[var] = None
    return list(outputs)


def _remove_unread(function: Any) -> None:
    """Such as a transpose that the `matmul` after it has taken over."""
    for operation in reversed(list(function.operations)):
        is_read = any(var.child_ops or var.consuming_blocks for var in operation.outputs)
        if not is_read and operation.op_type != "coreml_update_state":
            function.remove_ops([operation])


def _manifest() -> dict[str, Any]:
    items = {"model.mlmodel": "CoreML Model Specification", "weights": "CoreML Model Weights"}
    entries = {
        str(uuid.uuid4()).upper(): {"author": _AUTHOR, "description": text, "name": name, "path": f"{_AUTHOR}/{name}"}
        for name, text in items.items()
    }
    return {"fileFormatVersion": "1.0.0", "itemInfoEntries": entries, "rootModelIdentifier": next(iter(entries))}
