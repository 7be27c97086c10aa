"""What either format is read into."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from ...file_changes import Stamp
from .settings import Settings
from .tensors import Tensors


class Checkpoint(NamedTuple):
    """Settings and tensors by their names in transformers, the tensors without the prefix of the base model."""

    config: Settings
    tensors: Tensors
    stamps: Mapping[Path, Stamp]  # Of each file, from before it was read.
