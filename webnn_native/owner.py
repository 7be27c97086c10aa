"""What graphs, tensors and models need of their context."""

import contextlib
import threading
import weakref
from collections.abc import Iterator, Mapping
from typing import Any, Protocol, TypeVar

from .autotune.candidates import Candidates
from .errors import InvalidStateError
from .runtime.executable import DeviceLost


class _Destroyable(Protocol):
    def destroy(self) -> None: ...


_Resource = TypeVar("_Resource", bound=_Destroyable)


class Owner:
    """Has the backends, and destroys all that it has adopted when it is lost."""

    def __init__(self, candidates: Candidates, arguments: Mapping[str, Any]) -> None:
        self._candidates = candidates
        self._arguments = dict(arguments)  # Those of `create_context`, for making its like in another process.
        self._lost: str | None = None
        self._resources: weakref.WeakSet[_Destroyable] = weakref.WeakSet()
        self._resources_lock = threading.Lock()

    def _check_alive(self) -> None:
        if self._lost is not None:
            raise InvalidStateError(self._lost)

    def _adopt(self, resource: _Resource) -> _Resource:
        with self._resources_lock:
            self._check_alive()
            self._resources.add(resource)
        return resource

    def _lose(self, why: str) -> None:
        with self._resources_lock:
            self._lost = self._lost or why
            for resource in list(self._resources):
                resource.destroy()

    @contextlib.contextmanager
    def _lost_with_the_device(self) -> Iterator[None]:
        try:
            yield
        except DeviceLost as error:
            self._lose(str(error))
            raise
