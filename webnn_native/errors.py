"""The library's exceptions and warnings. Invalid arguments raise the built-in `TypeError`, as in WebNN."""


class WebNNError(Exception):
    """The base of `NotSupportedError`, `InvalidStateError` and `OperationError`."""


class NotSupportedError(WebNNError):
    """A backend, device or operator is not available. The message lists everything that is missing."""


class InvalidStateError(WebNNError):
    """A builder was used after `build`, or a context, graph or tensor after `destroy`."""


class OperationError(WebNNError):
    """A runtime failed, or a file could not be read or written."""


class FallbackWarning(UserWarning):
    """Part of a graph runs somewhere other than was asked for. `MLGraph.placement` has the details."""


class ValidationError(TypeError):
    """An argument, operand or input failed one of our checks. To users it is a `TypeError`.

    Code that tries something and goes on if that is refused catches only this, so a bug's own `TypeError` surfaces.
    """
