"""A client's subclass of one of ONNX Runtime's classes, made to rest on ours, or the other way round."""

import functools
import types
from collections.abc import Callable
from typing import Any


@functools.cache
def grafted(cls: type, first: type, second: type) -> type:
    """A subclass of `cls`, which derives from `second`, in which the members of `first` come before those."""
    if cls is not second:
        bases = cls, grafted(second, first, second)
    elif issubclass(first, second):
        return first
    else:
        bases = first, second

    def reduce(instance: Any, protocol: int) -> Any:
        """Pickle finds a class by its name, which this one only shares."""
        found = cls.__reduce_ex__(instance, max(protocol, 2))  # type: ignore[call-arg]
        is_plain = found[1] == (type(instance),)
        return (_blank, (cls, first, second), *found[2:]) if is_plain else found

    members = {
        "__module__": cls.__module__,
        "__qualname__": cls.__qualname__,
        "__reduce_ex__": reduce,
        "_rootstock": cls,
    }
    return types.new_class(cls.__name__, bases, exec_body=lambda namespace: namespace.update(members))


def ungrafted(cls: type) -> type:
    return vars(cls).get("_rootstock", cls)


def divert(original: Any, choose: Callable[..., type]) -> None:
    """From now on, `choose(cls, *arguments)` gives the class of each new instance of `the baseline` or its subclasses.

    It cannot be undone: Python does not restore a class whose `__new__` is deleted.
    """
    original.__new__ = staticmethod(lambda cls, /, *args, **kwargs: object.__new__(choose(cls, *args, **kwargs)))


def _blank(cls: type, first: type, second: type) -> Any:
    return object.__new__(grafted(cls, first, second))
