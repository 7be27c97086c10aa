"""Warns a user once."""

import inspect
import traceback
import warnings
from pathlib import Path

_PACKAGE = str(Path(__file__).parent.parent)


class Warner:
    """Gives one warning of each category. All the builds of a graph or a model share one."""

    def __init__(self) -> None:
        self._given: set[type[Warning]] = set()

    def __call__(self, category: type[Warning], message: str) -> None:
        if category not in self._given:
            self._given.add(category)
            # The warning belongs to the user's line, however deep in the package this is.
            callers = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(inspect.currentframe()))
            depth = next((depth for depth, file in enumerate(callers, 1) if not file.startswith(_PACKAGE)), 1)
            warnings.warn(message, category, stacklevel=depth)

    def of_rebuilding(self, cause: str) -> None:
        remedy = 'Pad the inputs to a few fixed sizes, or use backend="onnxruntime" if that is not the one in use'
        self(UserWarning, f"the graph keeps being built again for new shapes: {cause}. {remedy}.")
