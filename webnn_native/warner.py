"""Warns a user once."""

import inspect
import traceback
import warnings
from collections.abc import Iterable
from pathlib import Path

from .errors import FallbackWarning

_PACKAGE = str(Path(__file__).parent)
_MOST_OPERATORS_NAMED = 8


class Warner:
    """Gives one warning of each category. All the executables of a graph or a model share one."""

    def __init__(self) -> None:
        self._given: set[type[Warning]] = set()

    def __call__(self, category: type[Warning], message: str) -> None:
        if category not in self._given:
            self._given.add(category)
            # The warning belongs to the user's line, however deep in the package this is.
            callers = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(inspect.currentframe()))
            depth = next((depth for depth, file in enumerate(callers, 1) if not file.startswith(_PACKAGE)), 1)
            warnings.warn(message, category, stacklevel=depth)

    def of_the_host(self, operators: Iterable[str]) -> None:
        if names := list(dict.fromkeys(operators)):
            listed = ", ".join(names[:_MOST_OPERATORS_NAMED]) + ", ..." * (len(names) > _MOST_OPERATORS_NAMED)
            self(FallbackWarning, f"falling back to the host for what WebNN cannot express: {listed}")

    def of_rebuilding(self, cause: str) -> None:
        remedy = 'Pad the inputs to a few fixed sizes, or use backend="onnxruntime" if that is not the one in use'
        self(UserWarning, f"the graph keeps being built again for new shapes: {cause}. {remedy}.")
