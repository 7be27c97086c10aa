"""Writes a legal graph as an `.aimodel`, whose one function has the graph's inputs and outputs."""

import hashlib
import unicodedata
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ...errors import NotSupportedError, OperationError
from ...ir.dims import Dim
from ...ir.graph import Graph
from ..options import PLAIN, FileOptions
from .emitter import Emitter
from .library import ai, mlir, runtime
from .lowerings import LOWERINGS

FUNCTION = "main"
METADATA = "metadata.json"


def write(graph: Graph, path: Path, states: Mapping[str, str] = {}, options: FileOptions = PLAIN) -> None:
    """`path` is new, and ends in `.aimodel`. Each output in `states` is left in the input that it names."""
    for names in (graph.inputs, graph.outputs):
        _check_names(names)
    described = runtime.AIModelAssetMetadata()
    for key, text in options.metadata.items():
        described.set_custom(key, text)
    # Left to itself, the library records in each operation the Python file that made it.
    with ai.Context(), ai.DebugInfo.unknown().activate():
        program = ai.AIProgram(_module(graph, states, options.excesses))
        path.mkdir()
        try:
            # `save_asset` does the same, but reads the whole file into memory for its digest.
            asset = runtime._AIModelAsset._create(path=str(path), metadata=described)
            program._save_bytecode(asset._program_bytecode_path)
        except RuntimeError as error:
            raise OperationError(f"Core AI could not write {path.name}: {error}") from error
    with asset._program_bytecode_path.open("rb") as file:
        asset._program_hash_path.write_bytes(hashlib.file_digest(file, "sha256").digest())


def _module(graph: Graph, states: Mapping[str, str], excesses: Iterable[Dim]) -> Any:
    module = ai.Module.create()
    with module, mlir.Location.unknown():
        e = Emitter(FUNCTION, graph.inputs, module)
        with e.function.block:
            for node in graph.nodes:
                e.emit(node, LOWERINGS[node.op])
            results = {name: e[value] for name, value in graph.outputs.items()}
            first, value = next(iter(graph.outputs.items()))
            for excess in excesses:  # The lookup has to reach an output, or the compiler drops it.
                index = ai.maximum(e.sizes([excess]), e.sizes([0]))
                zero = e.reshape(ai.gather_along_axis(e.constant([0], value.data_type), index, 0), [])
                results[first] = e.shaped(ai.broadcasting_sub(results[first], zero), value.shape)
            e.finish(results)
        # On leaving the module, Core AI turns each input that is marked so into a handle, which it reads and writes.
        updated = {name: {"MutableBuffers.buffer_mutation": output} for output, name in states.items()}
        e.function.arg_attrs = [
            mlir.DictAttr.get(
                {k: mlir.StringAttr.get(v) for k, v in {"coreai.name": name, **updated.get(name, {})}.items()}
            )
            for name in graph.inputs
        ]
    return module


def _check_names(names: Iterable[str]) -> None:
    """The runtime holds them as C strings, and compares them as Swift does, by their canonical form."""
    seen: dict[str, str] = {}
    for name in names:
        if "\0" in name:
            raise NotSupportedError(f".aimodel cannot hold the name {name!r}")
        if (twin := seen.setdefault(unicodedata.normalize("NFC", name), name)) != name:
            raise NotSupportedError(f".aimodel cannot tell the names {twin!a} and {name!a} apart")
