"""A session on a provider other than the CPU's: it runs there whole, or not at all."""

import contextlib
import functools
import re
import threading
from collections.abc import Callable, Iterable, Mapping

from ...errors import NotSupportedError, OperationError
from ...formats.onnx.transformer import in_place_outputs
from ...ir import dims
from ...ir.data_types import STORAGE, Array
from ...ir.graph import Graph
from ...runtime.buffer import Buffer
from ...runtime.executable import DeviceLost, Executable, HostExecutable
from ..access import Access, driver_message
from .fed_sizes import FedSizes
from .memory import DeviceValue, ProviderMemory
from .replays import Replays, Run, Values
from .session import Session

_LEFT_ON_THE_CPU = "fallback to CPU EP has been explicitly disabled"
# E_FAIL, E_INVALIDARG and DXGI_ERROR_UNSUPPORTED, with which Direct3D turns down a shader or a tensor.
_DRIVER_REFUSED = re.compile(r"\b(80004005|80070057|887A0004)\b")

_Shaped = Mapping[str, Array] | Mapping[str, Buffer]


class ProviderSession(HostExecutable):
    """`memory` is None for a provider that works on the host's, and `may_record` for a session that cannot capture."""

    def __init__(
        self,
        graph: Graph,
        start: Callable[[], Session],
        access: Access,
        memory: ProviderMemory | None,
        sizes: FedSizes,
        may_record: Callable[[], bool] | None,
    ) -> None:
        self._access, self._memory, self._sizes = access, memory, sizes
        self._outputs = {name: (value.shape, STORAGE[value.data_type].name) for name, value in graph.outputs.items()}
        self.output_names, self.in_place = list(graph.outputs), in_place_outputs(graph)
        self._token_counts = {node.inputs[0].shape[1] for node in graph.nodes if node.op == "_cached_attention"}
        self._replaying = threading.Lock()
        try:
            with access():
                self._session = start()
        except DeviceLost:
            raise
        except OperationError as error:
            if _LEFT_ON_THE_CPU in str(error):
                raise NotSupportedError(f"{access.name} does not take all of these operators") from error
            if _DRIVER_REFUSED.search(driver_message(error)):
                raise NotSupportedError(f"the driver under {access.name} could not compile these operators") from error
            raise
        self._replays = Replays(self._session, memory, self.in_place, may_record) if may_record and memory else None
        self._options = self._replays and self._replays.uncaptured

    def run(self, inputs: dict[str, Array]) -> dict[str, Array]:
        if self.in_place and self._memory:
            return Executable.run(self, inputs)
        with self._access(), self._alone():
            if (memory := self._memory) and (results := self._replayed(memory, inputs, inputs, {})):
                return {name: memory.download(value) for name, value in results.items()}
            return self._session.run(inputs | self._sizes.for_inputs(inputs), self._options)

    def dispatch(self, inputs: Mapping[str, Buffer], outputs: Mapping[str, Buffer]) -> None:
        if (memory := self._memory) is None:
            return super().dispatch(inputs, outputs)
        with self._access(), self._alone():
            writable = self.writable(inputs, outputs)
            handles = self._replayed_in(memory, inputs, writable) or self._run_in(memory, inputs, writable)
            for name, buffer in outputs.items():
                was_there = buffer.device is memory and buffer.on(memory) is handles[name]
                buffer.hold_on(memory, handles[name], buffer.shape if was_there else tuple(handles[name].value.shape()))

    def _alone(self) -> contextlib.AbstractContextManager[object]:
        """A captured graph has only one set of buffers, and on CUDA other runs use its intermediate ones too."""
        return self._replaying if self._replays else contextlib.nullcontext()

    def _replayed_in(
        self, memory: ProviderMemory, inputs: Mapping[str, Buffer], writable: Mapping[str, Buffer]
    ) -> Values | None:
        targets = {name: buffer.on(memory) for name, buffer in writable.items() if buffer.device is memory}
        if not self._replays or len(targets) < len(self._outputs) or self._undonated(inputs, writable):
            return None
        given = {name: b.on(memory) if b.device is memory else b.on_host() for name, b in inputs.items()}
        return self._replayed(memory, inputs, given, targets)

    def _replayed(
        self, memory: ProviderMemory, shaped: _Shaped, inputs: Mapping[str, DeviceValue | Array], outputs: Values
    ) -> Values | None:
        if self._replays is None:
            return None
        sizes = self._sizes.named(shaped)
        # A prompt's time goes to arithmetic, not to launching kernels.
        if not all(sizes.values()) or any(dims.evaluate(count, sizes) != 1 for count in self._token_counts):
            return None
        new_outputs = functools.partial(self._new_outputs, memory, shaped, self._outputs.keys() - self.in_place.keys())
        return self._replays.run(Run(inputs, outputs, self._sizes.for_inputs(shaped), new_outputs))

    def _run_in(
        self, memory: ProviderMemory, inputs: Mapping[str, Buffer], writable: Mapping[str, Buffer]
    ) -> dict[str, DeviceValue]:
        # A GPU's attention adds to the cache that it finds in its output. One that is not donated is copied first.
        handles = {
            name: memory.upload(inputs[self.in_place[name]].read(), None) for name in self._undonated(inputs, writable)
        }
        copies = {self.in_place[name]: handle for name, handle in handles.items()}
        feeds = {name: (copies.get(name) or buffer.on(memory)).value for name, buffer in inputs.items()}
        # Memory that the session allocated would keep its weights alive, so a tensor brings its own.
        handles |= {name: b.on(memory) for name, b in writable.items() if not b.is_blank and name not in handles}
        if self._replays and memory.place[0] == "cuda":  # A replay would write over what the session's arena hands out.
            handles |= self._new_outputs(memory, inputs, self._outputs.keys() - handles.keys())
        targets = {name: handle.value for name, handle in handles.items()}
        binding = self._session.new_binding(memory.place)
        for name, value in binding.run(feeds | self._sizes.for_inputs(inputs), targets, self._options).items():
            handles[name] = DeviceValue(value, self._outputs[name][1], self, self._access)
        return handles

    def _undonated(self, inputs: Mapping[str, Buffer], writable: Mapping[str, Buffer]) -> list[str]:
        return [name for name, past in self.in_place.items() if writable.get(name) is not inputs[past]]

    def _new_outputs(self, memory: ProviderMemory, inputs: _Shaped, names: Iterable[str]) -> dict[str, DeviceValue]:
        sizes, forms = self._sizes.named(inputs), {name: self._outputs[name] for name in names}
        return {
            name: memory.zeros(tuple(dims.evaluate(size, sizes) for size in shape), data_type)
            for name, (shape, data_type) in forms.items()
        }

    def __del__(self) -> None:
        self._access.release(self)
