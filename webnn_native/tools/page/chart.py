"""Speed against error, as SVG that takes its colours from the page."""

import io
import math
import re
from typing import Any

from markupsafe import Markup

from .advice import Entry, Ranking

_LEAST_ERROR, _GREATEST_ERROR = 1e-7, 10.0
# Matplotlib needs real colours, so these stand for the page's own until the picture is written.
_INK, _GRID, _PAPER, _PICKED, _FIT, _UNFIT = _STAND_INS = [f"#01020{index}" for index in range(6)]
_VARIABLES = "soft", "line", "card", "good", "accent", "bad"


def draw(ranking: Ranking, max_error: float) -> Markup:
    """Points carry their rank, and the page lists the names. So no text from a file is in the picture."""
    import matplotlib.style
    from matplotlib.figure import Figure

    inks = dict.fromkeys(("text.color", "axes.labelcolor", "axes.edgecolor", "xtick.color", "ytick.color"), _INK)
    style: Any = ["default", {**inks, "svg.fonttype": "none", "svg.hashsalt": "0"}]
    with matplotlib.style.context(style):
        figure = Figure(figsize=(4.8, 3.3), layout="constrained")
        axes = figure.subplots()
        errors = [_on_axis(entry.error) for entry in ranking.entries]
        for rank, (entry, error) in reversed(list(enumerate(zip(ranking.entries, errors), 1))):
            order = 3 + len(errors) - rank
            axes.scatter(error, entry.pace, s=230, color=_colour(entry, ranking), edgecolors=_PAPER, zorder=order)
            axes.text(
                error,
                entry.pace,
                str(rank),
                color=_PAPER,
                ha="center",
                va="center_baseline",
                size=9,
                weight="bold",
                zorder=order + 0.5,
            )
        limit = _on_axis(max_error)
        axes.axvline(limit, color=_UNFIT, linestyle="--", linewidth=1)
        axes.set(xscale="log", xlim=(min(*errors, limit) / 5, max(*errors, limit) * 5), xlabel="error (left is better)")
        unit = "tokens" if ranking.entries[0].row.tokens_per_second else "runs"
        axes.set(ylim=(0, 1.15 * ranking.entries[0].pace), ylabel=f"{unit} a second (higher is better)")
        axes.xaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_major_formatter("{x:,g}")
        axes.minorticks_off()
        axes.grid(color=_GRID, linewidth=0.6)
        axes.spines[["top", "right"]].set_visible(False)
        written = io.StringIO()
        figure.savefig(
            written, format="svg", transparent=True, metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
        )
    # Inside HTML it needs no namespaces, and the names of its groups would repeat from one chart to the next.
    svg = re.sub(r' xmlns(:\w+)?="[^"]*"|(?<=<g) id="[^"]*"', "", "<svg" + written.getvalue().partition("<svg")[2])
    for stand_in, variable in zip(_STAND_INS, _VARIABLES):
        svg = svg.replace(stand_in, f"var(--{variable})")
    return Markup(svg)


def _colour(entry: Entry, ranking: Ranking) -> str:
    return _PICKED if entry is ranking.pick else _UNFIT if entry.obstacle else _FIT


def _on_axis(error: float) -> float:
    return _GREATEST_ERROR if math.isnan(error) else min(max(error, _LEAST_ERROR), _GREATEST_ERROR)
