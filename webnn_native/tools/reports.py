"""Saving and drawing what a tool found."""

import json
import math
import os
import re
import sys
import tempfile
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from ..files import protect_inputs, staged
from ..machine import describe_machine
from ..text import printable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from .results import ModelRecord

FORMAT_VERSIONS = {"bench": 2, "parity": 2, "parity-suite": 2, "info": 1, "inspect": 1, "optimize": 1, "profile": 1}
_MAX_SHOWN_TEXT = 70


def save_json(path: str | os.PathLike[str], kind: str, content: Mapping[str, Any], read: Collection[Path] = ()) -> None:
    protect_inputs([Path(path)], read)
    document = {"format_version": FORMAT_VERSIONS[kind], "kind": kind, "machine": describe_machine(), **content}
    with staged(Path(path)) as target:
        target.write_text(json.dumps(_shareable(document, _personal_folders(read)), indent=2) + "\n", encoding="ascii")


def describe_models(models: Sequence["ModelRecord"]) -> dict[str, Any]:
    """Programs that read format version 1 find the first model under the keys that they know."""
    records = [asdict(model) for model in models]
    return {
        "model": models[0].name,
        **{key: records[0][key] for key in ("inputs", "inputs_made_up")},
        "models": records,
    }


def _personal_folders(read: Collection[Path]) -> list[str]:
    """As messages spell them, the longest first. Runtimes' errors name files, and a report is meant to be passed on."""
    folders = {Path.home(), Path.cwd(), Path(sys.prefix), Path(tempfile.gettempdir()), *(file.parent for file in read)}
    folders.add(Path(__file__).parents[2])
    named = [str(folder) for folder in folders if folder.name]
    return sorted({form for name in named for form in (name, repr(name)[1:-1], Path(name).as_posix())}, key=len)[::-1]


def _shareable(value: Any, folders: Sequence[str]) -> Any:
    """JSON has no infinity or NaN, so they are written as the strings that `float` reads."""
    if isinstance(value, Mapping):
        return {key: _shareable(item, folders) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_shareable(item, folders) for item in value]
    if isinstance(value, str):
        return re.sub(rf"(?<![\w/])({'|'.join(map(re.escape, folders))})(?!\w)", "...", value)
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def milliseconds(seconds: float | None) -> str | None:
    return None if seconds is None else format(seconds * 1000, ".3f" if seconds < 0.01 else ".1f")


def shortened(text: str) -> str:
    """For a table. Converters join the names of all that they fuse, and metadata may hold a whole vocabulary."""
    half = _MAX_SHOWN_TEXT // 2
    return text if len(text) <= _MAX_SHOWN_TEXT else f"{text[:half]}...{text[-half:]}"


class Bar(NamedTuple):
    name: str
    seconds: float
    up_to: float | None = None  # Where a line from its end stops.


def plot_times(path: str | os.PathLike[str], bars: Sequence[Bar], caption: str, read: Collection[Path]) -> None:
    from matplotlib.figure import Figure

    times = [1000 * bar.seconds for bar in bars]
    tails = [[0] * len(bars), [1000 * (bar.up_to - bar.seconds) if bar.up_to else math.nan for bar in bars]]
    figure = Figure(figsize=(8, 1.3 + 0.4 * len(bars)), layout="constrained")
    axes = figure.subplots()
    drawn = axes.barh(range(len(bars)), times, xerr=tails if any(bar.up_to for bar in bars) else None, capsize=3)
    axes.bar_label(drawn, [f"{time:.4g}" for time in times], padding=4)
    axes.set_yticks(range(len(bars)), [printable(bar.name) for bar in bars], parse_math=False)
    axes.set(xlabel=caption, xmargin=0.15)
    axes.invert_yaxis()
    save_figure(path, figure, read)


def save_figure(path: str | os.PathLike[str], figure: "Figure", read: Collection[Path]) -> None:
    picture = Path(path)
    if picture.suffix.lower()[1:] not in (formats := figure.canvas.get_supported_filetypes()):
        raise TypeError(f"plot: the path must end in one of {', '.join(formats)}; got {picture.name!r}")
    protect_inputs([picture], read)
    with staged(picture) as target:
        figure.savefig(target, dpi=150, format=picture.suffix.lower()[1:])
