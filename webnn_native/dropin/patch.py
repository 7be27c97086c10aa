"""`patch_onnxruntime`: our session in the place of ONNX Runtime's."""

import inspect
import re
import sys
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any, Self

from ..backends.onnxruntime.session import original_session_class
from ..context import create_context
from ..errors import NotSupportedError
from .binding import accept_our_sessions
from .grafts import divert, grafted
from .session import InferenceSession

_NAME = "InferenceSession"
# Our own backend gets the original class from the module that defines it.
_LEFT_ALONE = ("onnxruntime.capi.", "webnn_native.")

_active: list["Patch"] = []  # The last one counts.
_changing = threading.Lock()


class _EitherSession(type):
    def __instancecheck__(cls, instance: object) -> bool:
        """A client that checks for `onnxruntime.InferenceSession` must still accept the original ones."""
        if cls is PatchedSession:
            return isinstance(instance, (InferenceSession, original_session_class()))
        return super().__instancecheck__(instance)


class PatchedSession(InferenceSession, metaclass=_EitherSession):
    """What `onnxruntime.InferenceSession` is under a patch."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        # A reference may outlive the patch where it cannot be found and put back, as in a local variable or as
        # a base class. `copy` and `pickle` pass no arguments, and need one of ours.
        if _active or not (args or kwargs) or issubclass(cls, original_session_class()):
            return object.__new__(cls)
        if cls is PatchedSession:
            return original_session_class()(*args, **kwargs)
        return object.__new__(grafted(cls, original_session_class(), InferenceSession))

    def _overrides(self) -> dict[str, Any]:
        return next((patch._options for patch in reversed(_active)), {})


class Patch:
    """What `patch_onnxruntime` returns. At the end of a `with`, it is undone."""

    def __init__(self, options: dict[str, Any]) -> None:
        self._options = options

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with _changing:
            if self in _active:
                _active.remove(self)
            if not _active:
                _replace(PatchedSession, original_session_class(), lambda module, name: True)


def patch_onnxruntime(**context_options: Any) -> Patch:
    """Put `InferenceSession` in the place of ONNX Runtime's, at once, also in subclasses and imported names.

    The options are those of `create_context`, and win over a client's providers and threads. Used in a `with`, it is
    undone at the end, and the sessions that were made inside stay ours.
    """
    try:
        original = original_session_class()
    except ImportError as error:
        raise NotSupportedError(f"there is no ONNX Runtime to patch ({error}); use InferenceSession itself") from error
    create_context(**context_options).destroy()  # A mistake shows here, and not deep inside some library.
    patch = Patch(context_options)
    with _changing:
        _active.append(patch)
        _replace(original, PatchedSession, _was_imported)
        divert(original, _class_to_make)
        accept_our_sessions()
    return patch


def _class_to_make(cls: type, /, *args: Any, **kwargs: Any) -> type:
    """A subclass that was defined before the patch, as insightface's is on import, has the original for its base."""
    original = original_session_class()
    is_theirs = cls is not original and not issubclass(cls, InferenceSession)
    return grafted(cls, PatchedSession, original) if _active and is_theirs else cls


def _replace(old: type, new: type, is_wanted: Callable[[ModuleType, str], bool]) -> None:
    for module_name, module in list(sys.modules.items()):
        if issubclass(type(module), ModuleType) and not module_name.startswith(_LEFT_ALONE):
            names = object.__getattribute__(module, "__dict__")  # `vars` would make a lazy module load.
            for name, value in list(names.items()):
                if value is old and is_wanted(module, name):
                    names[name] = new


def _was_imported(module: ModuleType, name: str) -> bool:
    """False for a reference that was saved under another name, which is how a program keeps the original class."""
    if name == _NAME:
        return True
    try:
        return re.search(rf"\b{_NAME}\s+as\s+{re.escape(name)}\b", inspect.getsource(module)) is not None
    except (OSError, TypeError):  # It has no source.
        return False
