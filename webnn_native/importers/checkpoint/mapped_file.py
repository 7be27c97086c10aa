"""A file of weights, of which only the part that is being read takes memory."""

import contextlib
from pathlib import Path

import numpy as np

from ... import _native
from ...errors import OperationError
from ...file_changes import check_unchanged, stamp_of
from ...ir.data_types import Array


class MappedFile:
    """The file as it is now, whatever is done to it later."""

    def __init__(self, path: Path) -> None:
        self.path, self.stamp = path, stamp_of(path)
        try:
            self.size = path.stat().st_size
            self._whole = np.asarray(_native.map_file(path, 0, self.size))
        except (OSError, ValueError) as error:
            cause = error.strerror if isinstance(error, OSError) else error
            raise OperationError(f"cannot read {path}: {cause}") from error
        check_unchanged({path: self.stamp})

    def read(self, offset: int, size: int) -> Array:
        """Each part has a mapping of its own, so that its pages leave the process once it has been converted."""
        with contextlib.suppress(OSError, ValueError):
            part = np.asarray(_native.map_file(self.path, offset, size))
            if stamp_of(self.path) == self.stamp:
                return part
        return self._whole[offset : offset + size]
