"""The `directml` backend."""

import copy
import functools
import sys
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from ...errors import NotSupportedError, WebNNError
from ...ir.graph import Graph
from ...ops.ir_builder import IRBuilder
from ...runtime.executable import DeviceLost, Executable
from ..base import Backend, Settings, probe_graph
from ..gpu import ALLOW_SOFTWARE, names_software, software_allowed
from .providers import Provider
from .session import import_runtime
from .vendors import DIRECTML
from .windows_ml import INSTALL


class Adapter(NamedTuple):
    number: int  # DXGI's, where 0 drives the main display.
    name: str
    speed_rank: int  # 0 is the one that Windows prefers for performance.

    @property
    def is_software(self) -> bool:
        return names_software(self.name)

    def __str__(self) -> str:
        return f"{self.number} ({self.name})"


class DirectMLBackend(Backend):
    name = "directml"
    proven = False
    option_names = ("adapter",)

    def __init__(self, device: str, settings: Settings) -> None:
        from .directml_table import DIRECTML_TARGET, target_without_int64

        super().__init__(device, settings)
        adapter = choose_adapter(_adapters(), settings.power_preference, settings.options.get("adapter"))
        self._provider, self.is_software = _provider(adapter), adapter.is_software
        self.target = DIRECTML_TARGET if _compares_int64(adapter) else target_without_int64()

    @classmethod
    def missing(cls, device: str, settings: Settings) -> str | None:
        if sys.platform != "win32":
            return "it needs Windows"
        try:
            runtime = import_runtime()
        except ImportError as error:
            return f'{error}; install it with: pip install "webnn-native[windowsml]"'
        if DIRECTML not in runtime.get_available_providers():
            return f"the installed ONNX Runtime has no DirectML; replace it with: {INSTALL}"
        if not hasattr(runtime, "get_ep_devices"):
            return f"onnxruntime-directml {runtime.__version__} is too old; run: pip install -U onnxruntime-directml"
        if device != "gpu":
            return 'it runs only on a GPU; pass device="gpu"'
        try:
            cls(device, settings).compile(probe_graph())
        except NotSupportedError as error:
            return str(error)
        except WebNNError as error:
            return f"a trial on the GPU failed: {error}"
        return None

    def compile(self, graph: Graph) -> Executable:
        return self._provider.compile(graph, self.settings)

    def for_token_steps(self) -> Self:
        stepping = copy.copy(self)
        stepping.target = self.target and self._provider.with_cached_attention(self.target)
        return stepping


def _provider(adapter: Adapter) -> Provider:
    return Provider(DIRECTML, {"device_id": str(adapter.number)})


@functools.cache
def _compares_int64(adapter: Adapter) -> bool:
    """An adapter without 64-bit shaders gets an emulation, which has been seen to take the low half as signed."""
    b = IRBuilder()
    y = b.greater(b.input("a", [1], "int64"), b.input("b", [1], "int64"))
    try:
        trial = _provider(adapter).compile(b.finish({"y": y}), Settings())
        return bool(trial.run({"a": np.array([2**31], np.int64), "b": np.array([1], np.int64)})["y"][0])
    except DeviceLost:
        raise
    except WebNNError:
        return False


def choose_adapter(adapters: Sequence[Adapter], power_preference: str, wanted: object) -> Adapter:
    """`wanted` is the `adapter` option: a number, a part of a name, or None."""
    if not adapters:
        raise NotSupportedError("there is no Direct3D 12 adapter; install your GPU's driver")
    if isinstance(wanted, bool) or not isinstance(wanted, int | str | None):
        raise TypeError(f"backend_options: adapter must be a number or a part of a name; got {wanted!r}")
    if wanted is not None:
        text = str(wanted).lower()
        numbered = [adapter for adapter in adapters if str(adapter.number) == text]
        # 4090 is a part of a name, but 1 must not find an RTX 3100.
        named = [adapter for adapter in adapters if len(text) > 2 and text in adapter.name.lower()]
        if not numbered and not named:
            raise NotSupportedError(f"there is no adapter {wanted!r}; there are: {', '.join(map(str, adapters))}")
        adapters = numbered or named
    usable = [adapter for adapter in adapters if not adapter.is_software] or (adapters if software_allowed() else ())
    if not usable:
        raise NotSupportedError(f"the adapter {adapters[0]} is a software one; set {ALLOW_SOFTWARE}=1 to use it")
    if power_preference == "default":
        return min(usable, key=lambda adapter: adapter.number)
    return (max if power_preference == "low-power" else min)(usable, key=lambda adapter: adapter.speed_rank)


def _adapters() -> list[Adapter]:
    return [
        Adapter(
            int(found.ep_options["device_id"]),
            found.device.metadata.get("Description", "unnamed"),
            int(found.device.metadata.get("DxgiHighPerformanceIndex", 0)),
        )
        for found in import_runtime().get_ep_devices()
        if found.ep_name == DIRECTML and "device_id" in found.ep_options
    ]
