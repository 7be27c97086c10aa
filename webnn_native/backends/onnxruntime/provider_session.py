"""A session on a provider other than the CPU's: it runs there whole, or not at all."""

from __future__ import annotations

import re
import threading
from typing import Any

from ...errors import NotSupportedError, OperationError
from ...ir.data_types import Array
from ...runtime.executable import DeviceLost, Executable
from .session import Prepared, Session

_LEFT_ON_THE_CPU = "fallback to CPU EP has been explicitly disabled"
# E_FAIL, E_INVALIDARG and DXGI_ERROR_UNSUPPORTED, with which Direct3D turns down a shader or a tensor.
_DRIVER_REFUSED = re.compile(r"\b(80004005|80070057|887A0004)\b")

# The runtime has no exception for a lost device, so it is known by what the driver says.
_LOST = re.compile(
    # DXGI_ERROR_DEVICE_REMOVED, _HUNG and _RESET, and _DRIVER_INTERNAL_ERROR. Their texts are translated.
    r"887A00(05|06|07|20)"
    # Dawn and Vulkan.
    r"|device\]? (is |was |has been )?lost|VK_ERROR_DEVICE_LOST"
    # The CUDA errors after which a process cannot use the device again.
    r"|CUDA failure (46|214|70[02]|71[04-9])\b",
    re.IGNORECASE,
)


class ProviderSession(Executable):
    """`providers` is as `Session` takes it. Sessions that share a `lock` start, run and end one at a time."""

    def __init__(self, prepared: Prepared, providers: list[Any] | None, name: str, lock: threading.RLock) -> None:
        # Left to itself, the runtime puts on the CPU whatever the provider lacks, or everything if that fails to start.
        prepared.options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        self._lock = lock
        try:
            with lock:
                self._session = Session(prepared, providers)
        except OperationError as error:
            if _LEFT_ON_THE_CPU in str(error):
                raise NotSupportedError(f"{name} does not take all of these operators") from error
            _raise_if_lost(error)
            if _DRIVER_REFUSED.search(_message(error)):
                raise NotSupportedError(f"the driver under {name} could not compile these operators") from error
            raise

    def run(self, inputs: dict[str, Array]) -> dict[str, Array]:
        try:
            with self._lock:
                return self._session.run(inputs)
        except OperationError as error:
            _raise_if_lost(error)
            raise

    def __del__(self) -> None:
        # Ending a session gives its buffers back to a pool that a run on another thread may be using.
        with self._lock:
            vars(self).pop("_session", None)


def _message(error: OperationError) -> str:
    # A driver's message in the system's code page fails to decode as UTF-8, and arrives as the bytes of that failure.
    cause = error.__cause__
    return cause.object.decode(errors="replace") if isinstance(cause, UnicodeDecodeError) else str(error)


def _raise_if_lost(error: OperationError) -> None:
    if _LOST.search(message := _message(error)):
        raise DeviceLost(f"the device was lost: {message}") from error
