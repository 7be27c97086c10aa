"""What `bench` measured."""

import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ...text import printable, table
from ..reports import Bar, describe_models, plot_times, save_json
from ..results import BenchResult, ModelRecord
from .tables import tables, title


class BenchReport:
    """What `bench` measured: `results` has a record for each model, precision, backend and device.

    It prints as tables. A model's rows start with the baseline on its own file, and each speed is a ratio to the
    baseline on the original.
    """

    def __init__(
        self,
        models: Sequence[ModelRecord],
        results: Sequence[BenchResult],
        baselines: Sequence[BenchResult],
        setting: Mapping[str, Any],
        read: Collection[Path],
    ) -> None:
        self.results = tuple(results)
        self._models, self._baselines, self._setting, self._read = models, baselines, dict(setting), read
        self._rows = [row for model in models for row in (*baselines, *results) if row.model == model.name]

    @property
    def ok(self) -> bool:
        """Whether each model ran on some backend, and no backend's answer was beyond its tolerance."""
        ran = {row.model for row in self.results if row.failure is None}
        return len(ran) == len(self._models) and not any(row.fault for row in self.results)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the results as JSON, with a format version, each model's hash and a description of the machine."""
        baselines = [asdict(row) for row in self._baselines]
        content = {
            **describe_models(self._models),
            **self._setting,
            "results": [asdict(row) for row in self.results],
            "stock": next((row for row in baselines if row["model"] == self._models[0].name), None),
            "baselines": baselines,
        }
        save_json(path, "bench", content, self._read)

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draw the medians and 95th percentiles, in the format that the path's suffix names. It needs Matplotlib."""
        bars = [
            Bar(title(row, len(self._models) > 1), row.median, row.p95) for row in self._rows if row.median and row.p95
        ]
        plot_times(path, bars, "ms a run: median, and a line to the 95th percentile", self._read)

    def __repr__(self) -> str:
        shown = [table(found.headers, found.rows) for found in tables(self._rows)]
        return "\n\n".join([*shown, "\n".join(map(printable, self._notes()))])

    def _notes(self) -> Iterator[str]:
        yield "error: against the model's float meaning, as `optimize` measures it; it allows 0.05 by default"
        yield "largest error: the largest difference from the reference, over the largest magnitude in that output"
        if any(row.speed for row in self._rows):
            yield f"speed: how many times as fast as {self._baselines[0].backend} on the original file"
        for model in (model for model in self._models if model.original != model.name):
            yield f"{model.name} is taken for a form of {model.original}: its error and speed are against that"
        if random := sorted({name for row in self._rows for name in row.random_outputs or ()}):
            yield f"The outputs {random} are random, or follow from the last bits. They count in no error."
        if any(row.was_busy for row in self._rows):
            yield "Other programs kept the machine busy, so these times are too long. `compare` allows for that."
        for row in self._rows:
            name = title(row, len(self._models) > 1)
            if row.failure:
                yield f"{name} did not run: {row.failure}"
            elif row.fault and row in self._baselines:
                yield f"{name}, which is timed only for comparison, is far off: {row.fault}"
            elif row.fault:
                yield f"{name} is beyond the tolerance of its precision: {row.fault}"
