"""Draws what `optimize.py` saved, with a panel for each model, and prints it as a table."""

import argparse
import json
import statistics
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from tabulate import tabulate

# By the start of a row's name: its label, colour and marker.
SERIES = {
    "optimize": ("webnn_native.optimize", "#1f5fa8", "o"),
    "ONNX Runtime": ("ONNX Runtime", "black", "s"),
    "quantize_dynamic": ("its quantize_dynamic", "#c4622d", "^"),
    "OpenVINO": ("OpenVINO's defaults", "#8a939d", "D"),
    "NNCF": ("NNCF", "#4f8a5b", "v"),
}


def draw(models: list[dict[str, Any]], path: Path) -> None:
    figure = Figure(figsize=(max(2.1 * len(models), 9.5), 3.2), layout="constrained")
    panels = figure.subplots(1, len(models), sharey=True, squeeze=False)[0]
    for axes, model in zip(panels, models):
        for start, (label, color, marker) in SERIES.items():
            points = sorted((row["error"], row["speed"]) for row in model["rows"] if row["name"].startswith(start))
            if points:
                axes.plot(*zip(*points), color=color, marker=marker, label=label, clip_on=False)
        axes.axhline(1, color="black", linewidth=0.5, zorder=0)
        axes.set_title(model["model"], parse_math=False)
        axes.set_xlabel(model["error"])
        axes.margins(0.12)
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set(ylabel="speed", ylim=(0, None))
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=5, frameon=False)
    figure.savefig(path, dpi=120)


def table(models: list[dict[str, Any]]) -> str:
    def cell(row: dict[str, Any] | None) -> str:
        same = f", {row['same']:.0%}" if row and row["same"] is not None else ""
        return f"{row['speed']:.2f} ({row['error']:.3f}{same})" if row else ""

    found = [{row["name"]: row for row in model["rows"]} for model in models]
    lines = []
    for name in found[0]:
        mean = statistics.geometric_mean(rows[name]["speed"] for rows in found if name in rows)
        lines.append([name, *(cell(rows.get(name)) for rows in found), f"{mean:.2f}"])
    headers = [model["model"] + (f", same {model['same']}" if model["same"] else "") for model in models]
    return tabulate(lines, ["speed (error, same)", *headers, "geometric mean"], "github", disable_numparse=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="+", type=Path, metavar="RESULTS.json")
    parser.add_argument("--plot", type=Path, metavar="FILE.png")
    args = parser.parse_args()
    models = [json.loads(path.read_text()) for path in args.results]
    print(table(models))
    if args.plot:
        draw(models, args.plot)


if __name__ == "__main__":
    main()
