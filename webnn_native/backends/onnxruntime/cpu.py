"""Compiling for ONNX Runtime's CPU provider, through the cache if there is one."""

import json
from pathlib import Path

from ...cache.folders import from_cache
from ...file_changes import stamps_of
from ...ir.graph import Graph
from ...runtime.executable import Executable
from ..base import Settings
from .session import Prepared, Session, import_runtime, prepare, session_options

_PROVIDERS = ["CPUExecutionProvider"]
_MODEL, _WEIGHTS, _NAMES = "model.onnx", "weights.bin", "outputs.json"


def compile_for_cpu(graph: Graph, settings: Settings) -> Executable:
    def write(folder: Path) -> None:
        """Saves the optimised model with its weights already packed, which a later session only has to map."""
        prepared = prepare(graph, settings)
        prepared.options.optimized_model_filepath = str(folder / _MODEL)
        for key, value in {
            "optimized_model_external_initializers_file_name": _WEIGHTS,
            "optimized_model_external_initializers_min_size_in_bytes": "4096",
            "save_external_prepacked_constant_initializers": "1",
        }.items():
            prepared.options.add_session_config_entry(f"session.{key}", value)
        Session(prepared, _PROVIDERS)
        (folder / _NAMES).write_text(json.dumps(prepared.output_names))

    def load(folder: Path) -> Executable:
        options = session_options(settings, graph)
        options.graph_optimization_level = import_runtime().GraphOptimizationLevel.ORT_DISABLE_ALL
        names, stamps = json.loads((folder / _NAMES).read_text()), stamps_of([folder / _MODEL, folder / _WEIGHTS])
        return Session(Prepared(str(folder / _MODEL), options, names, None, stamps=stamps), _PROVIDERS)

    return from_cache(graph, settings.cache_dir, ("onnxruntime",), write, load) or Session(
        prepare(graph, settings), _PROVIDERS
    )
