"""Backends from other packages. They are handed a model file, never the IR; docs/plugins.md has the protocol."""

import functools
import threading
from collections.abc import Callable, Mapping
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np

from ..errors import NotSupportedError, OperationError, WebNNError
from ..ir.data_types import STORAGE, Array
from ..ir.graph import Graph, Node
from ..passes.support import Support
from ..passes.target import Target
from ..runtime.executable import Executable, HostExecutable
from .base import DEVICES, Backend, Settings

ENTRY_POINT_GROUP = "webnn_native.backends"

_Limits = Mapping[str, Mapping[str, Any]]  # One operator's, by operand.


def plugin_backends() -> dict[str, type[Backend]]:
    """The installed plug-ins by name. None is imported until its backend is asked something."""
    return {
        entry.name: type(entry.name, (_PluginBackend,), {"name": entry.name, "entry_point": entry})
        for entry in metadata.entry_points(group=ENTRY_POINT_GROUP)
    }


class _Loaded(NamedTuple):
    plugin: Any
    targets: Mapping[str, Target]  # By device.
    option_names: tuple[str, ...] = ()
    failure: str | None = None


@functools.cache
def _load(entry_point: metadata.EntryPoint) -> _Loaded:
    try:
        plugin = entry_point.load()()
        base = _format_target(plugin.format)
        targets = {device: _narrowed(base, plugin.support_limits(device)) for device in plugin.devices()}
        return _Loaded(plugin, targets, tuple(getattr(plugin, "option_names", ())))
    except (Exception, SystemExit) as error:  # One broken package must not take the other backends with it.
        return _Loaded(None, {}, (), f"the plug-in {entry_point.value} failed to load: {type(error).__name__}: {error}")


class _OptionNames:
    def __get__(self, instance: object, owner: type["_PluginBackend"]) -> tuple[str, ...]:
        return _load(owner.entry_point).option_names


class _PluginBackend(Backend):
    entry_point: ClassVar[metadata.EntryPoint]
    option_names = _OptionNames()
    proven = False
    float16_devices = DEVICES

    def __init__(self, device: str, settings: Settings) -> None:
        super().__init__(device, settings)
        loaded = _load(self.entry_point)
        self.target, self._plugin = loaded.targets[device], loaded.plugin

    @classmethod
    def missing(cls, device: str, settings: Settings) -> str | None:
        loaded = _load(cls.entry_point)
        if device in loaded.targets:
            return None
        return loaded.failure or f"the plug-in finds no {device.upper()}"

    def compile(self, graph: Graph) -> Executable:
        from ..cache.folders import from_cache_or_temporary

        # Runtimes differ on odd names and on inputs that nothing reads, so the file has neither.
        read = {value for node in graph.nodes for value in node.inputs} | set(graph.outputs.values())
        used = [name for name, value in graph.inputs.items() if value in read]
        inputs = {f"input{index}": name for index, name in enumerate(used)}
        outputs = {f"output{index}": name for index, name in enumerate(graph.outputs)}
        plain = Graph(
            {new: graph.inputs[name] for new, name in inputs.items()},
            graph.nodes,
            {new: graph.outputs[name] for new, name in outputs.items()},
        )
        file = f"model.{self._plugin.format}"
        return from_cache_or_temporary(
            plain,
            self.settings.cache_dir,
            ("plug-in", file),
            lambda folder: _write(plain, folder / file),
            lambda folder: _Function(self.name, self._compile_file(folder / file), graph, inputs, outputs),
            needs_files=True,
        )

    def _compile_file(self, path: Path) -> Callable[[dict[str, Array]], Mapping[str, Any]]:
        try:
            return self._plugin.compile(
                path,
                device=self.device,
                precision="float16" if self.in_float16 else "exact",
                threads=self.settings.threads,
                options=dict(self.settings.options),
            )
        except (NotSupportedError, OperationError):
            raise
        except Exception as error:
            raise OperationError(f"{self.name} could not compile the graph: {error}") from error


class _Function(HostExecutable):
    """A plug-in's function. It is called by one thread at a time, and its results are checked and copied."""

    def __init__(
        self,
        name: str,
        function: Callable[[dict[str, Array]], Mapping[str, Any]],
        graph: Graph,
        inputs: Mapping[str, str],
        outputs: Mapping[str, str],
    ) -> None:
        self._name, self._function, self._inputs = name, function, inputs
        self._outputs = {in_file: (own, graph.outputs[own]) for in_file, own in outputs.items()}
        self._lock = threading.Lock()

    def run(self, inputs: dict[str, Array]) -> dict[str, Array]:
        with self._lock:
            try:
                found = self._function({in_file: inputs[own] for in_file, own in self._inputs.items()})
                results = {own: np.array(found[in_file], order="C") for in_file, (own, _) in self._outputs.items()}
            except WebNNError:
                raise
            except Exception as error:
                raise OperationError(f"{self._name} failed: {type(error).__name__}: {error}") from error
        for name, value in self._outputs.values():
            result = results[name]
            if (result.dtype, result.shape) != (STORAGE[value.data_type], value.shape):
                raise OperationError(
                    f"{self._name} gave {result.dtype} {list(result.shape)} for the output {name!r}, "
                    f"which is {value.data_type} {list(value.shape)}"
                )
        return results


def _format_target(format: str) -> Target:
    """The nodes that the format's writer can express exactly."""
    if format == "onnx":
        from ..formats.onnx.table import ONNX_TARGET

        return ONNX_TARGET
    if format == "tflite":
        from ..formats.tflite.table import TFLITE_TARGET

        return TFLITE_TARGET
    raise ValueError(f'format must be "onnx" or "tflite"; got {format!r}')


def _write(graph: Graph, path: Path) -> None:
    if path.suffix == ".onnx":
        from ..formats.onnx import file

        file.write(graph, path)
    else:
        from ..formats.tflite import flatbuffer

        flatbuffer.write(graph, path)


def _narrowed(target: Target, limits: Mapping[str, _Limits]) -> Target:
    """Private operators are left out, since they are written in a runtime's own dialect."""
    kept = {op: _within(support, limits[op]) for op, support in target.kernels.items() if op in limits and op[0] != "_"}
    return replace(target, kernels=kept)


def _within(support: Support, limits: _Limits) -> Support:
    types = {role: frozenset(limit["data_types"]) for role, limit in limits.items() if "data_types" in limit}
    ranks = {
        role: range(limit["rank_range"]["min"], limit["rank_range"]["max"] + 1)
        for role, limit in limits.items()
        if "rank_range" in limit
    }

    def covers(node: Node) -> bool:
        results = [
            (role, value) for i, value in enumerate(node.outputs) for role in ("output", "outputs", f"output{i}")
        ]
        return all(
            (role not in types or value.data_type in types[role]) and (role not in ranks or value.rank in ranks[role])
            for role, value in (*zip(node.roles, node.inputs), *results)
        ) and (support.when is None or support.when(node))

    # The data's own limits go into the table itself, where the legaliser can work round them.
    data = next((role for role in ("input", "inputs", "a", "true_value") if role in limits), "")
    return replace(
        support,
        types=tuple(name for name in support.types if data not in types or name in types[data]),
        min_rank=max(support.min_rank, ranks[data].start) if data in ranks else support.min_rank,
        max_rank=min(support.max_rank, ranks[data].stop - 1) if data in ranks else support.max_rank,
        when=covers,
    )
