"""A session on a provider other than the CPU's: it runs there whole, or not at all."""

import re
from collections.abc import Callable, Mapping

from ...errors import NotSupportedError, OperationError
from ...ir.data_types import STORAGE, Array
from ...ir.graph import Graph
from ...runtime.buffer import Buffer
from ...runtime.executable import DeviceLost, HostExecutable
from ..access import Access, driver_message
from .fed_sizes import FedSizes
from .memory import DeviceValue, ProviderMemory
from .session import Session

_LEFT_ON_THE_CPU = "fallback to CPU EP has been explicitly disabled"
# E_FAIL, E_INVALIDARG and DXGI_ERROR_UNSUPPORTED, with which Direct3D turns down a shader or a tensor.
_DRIVER_REFUSED = re.compile(r"\b(80004005|80070057|887A0004)\b")


class ProviderSession(HostExecutable):
    """`memory` is None for a provider that works on the host's."""

    def __init__(
        self, graph: Graph, start: Callable[[], Session], access: Access, memory: ProviderMemory | None, sizes: FedSizes
    ) -> None:
        self._access, self._memory, self._sizes = access, memory, sizes
        self._output_types = {output: STORAGE[value.data_type].name for output, value in graph.outputs.items()}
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

    def run(self, inputs: dict[str, Array]) -> dict[str, Array]:
        with self._access():
            return self._session.run(inputs | self._sizes.for_inputs(inputs))

    def dispatch(self, inputs: Mapping[str, Buffer], outputs: Mapping[str, Buffer]) -> None:
        if (memory := self._memory) is None:
            return super().dispatch(inputs, outputs)
        with self._access():
            handles = self._run_in(memory, inputs, outputs)
            for name, buffer in outputs.items():
                buffer.hold_on(memory, handles[name], tuple(handles[name].value.shape()))

    def _run_in(
        self, memory: ProviderMemory, inputs: Mapping[str, Buffer], outputs: Mapping[str, Buffer]
    ) -> dict[str, DeviceValue]:
        feeds = {name: buffer.on(memory).value for name, buffer in inputs.items()} | self._sizes.for_inputs(inputs)
        # Memory that the session allocated would keep its weights alive, so a tensor brings its own.
        handles = {name: b.on(memory) for name, b in self.writable(inputs, outputs).items() if not b.is_blank}
        targets = {name: handle.value for name, handle in handles.items()}
        for name, value in self._session.new_binding(memory.place).run(feeds, targets).items():
            handles[name] = DeviceValue(value, self._output_types[name], self, self._access)
        return handles

    def __del__(self) -> None:
        self._access.release(self)
