"""What is in a model's file, and what each backend would do with it. Nothing is compiled."""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ..backends.base import Settings
from ..backends.host import Host
from ..backends.onnxruntime.directml_table import DIRECTML_TARGET
from ..backends.registry import all_backends, describe_backend, missing_devices
from ..compile.lowered import describe_refusals
from ..compile.pipeline import lower
from ..context import create_context
from ..errors import ValidationError, WebNNError
from ..formats.mil.table import CORE_ML_TARGET
from ..importers.plan import Translation
from ..importers.source import Source
from ..ir.graph import Graph, Origin
from ..model import Model
from ..passes.specialize import specialize
from ..passes.target import Target
from ..text import printable, table
from .baseline_runtime import baseline_runtime_for
from .reports import save_json, shortened

# Their tables are known on any machine, so a model can be checked for a Mac or a PC without one.
_ELSEWHERE = {"coreml": ("gpu", CORE_ML_TARGET), "directml": ("gpu", DIRECTML_TARGET)}
_FATES = ("native", "decomposed", "fused", "folded", "fallback")
_SIZE_FROM_DATA = 8  # Stands for a size that only a run can tell.

_Inputs = Callable[[Model], Mapping[str, Any]]


class Outlook(NamedTuple):
    """How many of the model's operators, as WebNN's, would meet each fate on one device."""

    backend: str
    device: str | None
    available: bool
    counts: Mapping[str, int]
    note: str


class Inspection:
    def __init__(self, source: Source, inputs_for: _Inputs) -> None:
        """What a backend can do may depend on the shapes, so it is worked out for those of `inputs_for(model)`."""
        operators, weights = runtime.census() if (runtime := baseline_runtime_for(source)) else ([], [])
        self._source, self.operators = source, Counter(operators)
        self.weights: Counter[str] = Counter()
        for type, count in weights:
            self.weights[type] += count
        self.outputs = source.describe_outputs(None)
        self.on_host: Counter[str] = Counter()
        self.obstacle: str | None = None
        self.outlooks: list[Outlook] = []
        try:
            translation = self._translate(inputs_for)
        except (WebNNError, ValidationError) as error:
            advice = "; give other shapes with --dim or --feed" if isinstance(error, ValidationError) else ""
            self.obstacle = f"{error}{advice}"
            return
        self.on_host.update(origin.op for origin in translation.on_host or ())
        graphs = [piece.graph for piece in translation.pieces()]
        self.outlooks = list(
            _outlooks([specialize(g, dict.fromkeys(g.dimension_names(), _SIZE_FROM_DATA)) for g in graphs])
        )

    def _translate(self, inputs_for: _Inputs) -> Translation:
        with create_context(backend="reference") as context:
            model = Model(self._source, context)
            self.outputs = {name: (found.shape, found.data_type) for name, found in model.outputs.items()}
            return self._source.translate_for(model._read_inputs(inputs_for(model)), host=Host(Settings()))

    def save(self, path: str | os.PathLike[str]) -> None:
        source = self._source
        content = {
            "model": source.path.name,
            "bytes": self._bytes(),
            "inputs": {name: {"shape": d.shape, "data_type": d.type} for name, d in source.inputs.items()},
            "outputs": {name: {"shape": shape, "data_type": type} for name, (shape, type) in self.outputs.items()},
            "operators": dict(self.operators.most_common()),
            "weights": dict(self.weights.most_common()),
            "metadata": dict(source.metadata),
            "on_host": dict(self.on_host.most_common()),
            "obstacle": self.obstacle,
            "backends": [outlook._asdict() for outlook in self.outlooks],
        }
        save_json(path, "inspect", content, source.files)

    def _bytes(self) -> int:
        return len(self._source.content or b"") + sum(f.stat().st_size for f in self._source.files if f.is_file())

    def __repr__(self) -> str:
        from tqdm import tqdm

        source = self._source
        ends = [
            *(
                ("input", name, d.type, "any" if d.shape is None else _shape(d.shape))
                for name, d in source.inputs.items()
            ),
            *(("output", name, type, _shape(shape)) for name, (shape, type) in self.outputs.items()),
        ]
        lines = [
            f"{self.operators.total():,} operators: {_counted(self.operators)}",
            f"{self.weights.total():,} weights: {_counted(self.weights)}",
            *(f"Metadata {key}: {shortened(text)}" for key, text in source.metadata.items()),
        ]
        if self.on_host:
            lines.append(f"On the host, whatever the backend: {_counted(self.on_host)}")
        parts = [
            printable(f"{source.path.name}, {tqdm.format_sizeof(self._bytes(), 'B')}"),
            table(("", "name", "data type", "shape"), ends),
            "\n".join(map(printable, lines)),
        ]
        if self.obstacle is not None:
            return "\n\n".join([*parts, printable(f"No backend can run it as it is: {self.obstacle}")])
        rows = [
            (o.backend, o.device, "yes" if o.available else "no", *map(o.counts.get, _FATES)) for o in self.outlooks
        ]
        notes = [
            printable(f"{o.backend}{f', {o.device}' if o.device else ''}: {o.note}") for o in self.outlooks if o.note
        ]
        return "\n\n".join([*parts, table(("backend", "device", "here", *_FATES), rows), "\n".join(notes)]).rstrip()


def _outlooks(graphs: Sequence[Graph]) -> Iterator[Outlook]:
    for name, kind in all_backends().items():
        found = describe_backend(name, missing_devices(kind))
        for device in found.devices:
            backend = kind(device, Settings())
            yield Outlook(name, device, True, *_fates(graphs, backend.target, backend.precision))
        if not found.available and name in _ELSEWHERE:
            device, target = _ELSEWHERE[name]
            yield Outlook(name, device, False, *_fates(graphs, target, "exact"))
        elif not found.available:
            yield Outlook(name, None, False, {}, found.reason or "")


def _fates(graphs: Sequence[Graph], target: Target | None, precision: str) -> tuple[dict[str, int], str]:
    """The counts, and what would fall back."""
    fates: dict[Origin, str] = {}
    refused: dict[Origin, str] = {}
    for graph in graphs:
        fates |= {node.origin: "native" if target is None else "folded" for node in graph.nodes}
        if target is not None:
            lowered = lower(graph, target, precision)
            nodes, refused = lowered.graph.nodes, refused | lowered.refused
            fates |= {node.origin: "decomposed" for node in nodes}
            fates |= {node.origin: "native" for node in nodes if node.origin.op in (node.op, node.options.get("op"))}
            fates |= dict.fromkeys(lowered.fused, "fused") | dict.fromkeys(lowered.refused, "fallback")
    counts = Counter(fates.values())
    unlabelled = {Origin(origin.op, ""): reason for origin, reason in refused.items()}
    return {fate: counts[fate] for fate in _FATES}, f"it has {describe_refusals(unlabelled)}" if refused else ""


def _shape(shape: Sequence[Any]) -> str:
    return f"[{', '.join('?' if size is None else str(size) for size in shape)}]"


def _counted(counts: Counter[str]) -> str:
    return ", ".join(f"{name} {count:,}" for name, count in counts.most_common()) or "none"
