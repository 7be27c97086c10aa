"""Saving what a tool found."""

import json
import math
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from ..files import protect_inputs, staged
from ..machine import describe_machine

FORMAT_VERSION = 1


def save_json(path: str | os.PathLike[str], kind: str, content: Mapping[str, Any], read: Collection[Path] = ()) -> None:
    protect_inputs([Path(path)], read)
    document = {"format_version": FORMAT_VERSION, "kind": kind, "machine": describe_machine(), **content}
    with staged(Path(path)) as target:
        target.write_text(json.dumps(_strict(document), indent=2) + "\n", encoding="ascii")


def _strict(value: Any) -> Any:
    """JSON has no infinity or NaN, so they are written as the strings that `float` reads."""
    if isinstance(value, Mapping):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
