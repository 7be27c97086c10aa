"""The way into a runtime's accelerator: which calls take turns, and what its failures mean."""

import contextlib
import os
import re
import threading
from collections.abc import Iterator

from ..errors import OperationError
from ..runtime.executable import DeviceLost
from ..runtime.forking import abandon

# ONNX Runtime has no exception for a lost device, so it is known by what the driver says.
_LOST = re.compile(
    # DXGI_ERROR_DEVICE_REMOVED, _HUNG and _RESET, and _DRIVER_INTERNAL_ERROR. Their texts are translated.
    r"887A00(05|06|07|20)"
    # Dawn and Vulkan.
    r"|device\]? (is |was |has been )?lost|VK_ERROR_DEVICE_LOST"
    # The CUDA errors after which a process cannot use the device again.
    r"|CUDA failure (46|214|70[02]|71[04-9])\b",
    re.IGNORECASE,
)


class Access:
    """One for each provider or runtime. With `one_at_a_time`, all its sessions and tensors share a lock."""

    def __init__(self, name: str, one_at_a_time: bool) -> None:
        self.name, self._process = name, os.getpid()
        self._lock = threading.RLock() if one_at_a_time else contextlib.nullcontext()

    @contextlib.contextmanager
    def __call__(self) -> Iterator[None]:
        if os.getpid() != self._process:
            raise OperationError(
                f"{self.name} was in use before this process was forked, which its driver does not survive; "
                'start workers with the "spawn" method, or create the first context after the fork'
            )
        try:
            with self._lock:
                yield
        except OperationError as error:
            if not isinstance(error, DeviceLost) and _LOST.search(message := driver_message(error)):
                raise DeviceLost(f"the device was lost: {message}") from error
            raise

    def release(self, owner: object) -> None:
        """Drop all that a dying object holds. That gives buffers back to a pool that another thread may be using."""
        held = vars(owner)
        if os.getpid() != self._process:
            abandon(list(held.values()))
            return
        with self._lock:
            held.clear()


def driver_message(error: OperationError) -> str:
    # A driver's message in the system's code page fails to decode as UTF-8, and arrives as the bytes of that failure.
    cause = error.__cause__
    return cause.object.decode(errors="replace") if isinstance(cause, UnicodeDecodeError) else str(error)
