"""Stock ONNX Runtime on a model's own file, which shares nothing with our importer."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...backends.onnxruntime.session import import_runtime
from ...context import create_context
from ...errors import NotSupportedError, WebNNError
from ...ir.data_types import Array
from ...loading import load_onnx
from ...model import Model

if TYPE_CHECKING:
    from ...importers.onnx.file import OnnxFile

_VALUES_AT_ONCE = 64


def onnx_file_of(model: Model) -> "OnnxFile | None":
    from ...importers.onnx.source import OnnxSource

    return model._source.file if isinstance(model._source, OnnxSource) else None


def run_stock(path: Path, feeds: Mapping[str, Array], names: Sequence[str], threads: int | None) -> dict[str, Array]:
    """Any values of the model, by name. Raises `NotSupportedError` if the runtime is missing or cannot run the file."""
    import onnx

    try:
        runtime = import_runtime()
    except ImportError as error:
        raise NotSupportedError("it is not installed") from error
    options = runtime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = threads or 0
    # Its optimisers change some answers, and what is wanted here is the meaning of the file.
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(path.parent))
    model = onnx.load(path, format="protobuf", load_external_data=False)
    declared = {output.name for output in model.graph.output}
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names if name not in declared)
    try:
        session = runtime.InferenceSession(
            model.SerializeToString() if set(names) - declared else str(path), options, ["CPUExecutionProvider"]
        )
        given = {
            found.name: feeds[found.name].astype(bool) if found.type == "tensor(bool)" else feeds[found.name]
            for found in session.get_inputs()
        }
        return dict(zip(names, session.run(list(names), given)))
    except Exception as error:  # Its exceptions have no common base.
        raise NotSupportedError(f"it cannot run this file: {error}") from error


def first_differing_node(
    model: Model, feeds: Mapping[str, Array], threads: int | None, differ: Callable[[Array, Array], str | None]
) -> tuple[Any, str] | None:
    """The first node of the file for whose result `differ(ours, stock)` has something to say, and what that is."""
    file = onnx_file_of(model)
    assert file is not None
    makers = {name: node for node in file.nodes for name in node.output if name in file.needed}
    for names in _batches(list(makers)):
        try:
            with create_context(backend="reference") as context:
                ours = load_onnx(file.path, context, outputs=names).run({name: feeds[name] for name in file.inputs})
            theirs = run_stock(file.path, feeds, names, threads)
        except (WebNNError, TypeError):  # An inner value may be of a kind that cannot be an output.
            continue
        for name in names:
            if problem := differ(ours[name], theirs[name]):
                return makers[name], problem
    return None


def _batches(names: list[str]) -> Iterator[list[str]]:
    remaining = iter(names)
    while batch := list(itertools.islice(remaining, _VALUES_AT_ONCE)):
        yield batch
