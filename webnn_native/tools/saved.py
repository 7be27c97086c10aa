"""Reads the results that any release has saved, and refuses a file that is damaged or too large."""

import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from ..errors import OperationError
from . import results
from .reports import FORMAT_VERSIONS
from .results import Bench, BenchResult, ModelRecord, OfModel, ParitySuite, Result

MAX_BYTES, MAX_ROWS_IN_ALL, MAX_OPERATORS, MAX_CELLS = 16 << 20, 5000, 500, 100_000

_KINDS: dict[str, type[Result]] = {
    "bench": Bench,
    "parity": results.Parity,
    "parity-suite": ParitySuite,
    "profile": results.Profile,
    "optimize": results.Optimize,
    "inspect": results.Inspect,
    "info": results.Info,
}


@dataclass(frozen=True)
class LostWorker:
    worker: results.Name
    reason: str


@dataclass(frozen=True)
class _Header:
    kind: str
    format_version: int
    workers: list[dict[str, Any]] | None = None
    lost: list[LostWorker] = field(default_factory=list)


class SavedFile(NamedTuple):
    """`parts` has one result for each worker of a cluster, or else just one."""

    name: str
    kind: str
    parts: list[Result]
    lost: list[LostWorker]


def read_saved(path: Path) -> SavedFile:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise ValueError(f"it is larger than {MAX_BYTES >> 20} MB, which is the limit for results")
        return _parsed(path.name, json.loads(content))  # Given bytes, it finds their encoding.
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise OperationError(f"{path} is not valid JSON: {error}") from error
    except RecursionError as error:
        raise OperationError(f"cannot read {path}: it is nested too deeply") from error
    except msgspec.ValidationError as error:
        raise OperationError(f"{path} is damaged, or is not a result that --json saved: {error!s:.300}") from error
    except (OSError, ValueError, OverflowError) as error:
        raise OperationError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error


def _parsed(name: str, document: Any) -> SavedFile:
    header = msgspec.convert(document, _Header)
    if header.kind not in _KINDS:
        raise ValueError(f"its kind is {header.kind!r:.40}, and this release knows {', '.join(_KINDS)}")
    newest = FORMAT_VERSIONS[header.kind]
    if not 1 <= header.format_version <= newest:
        raise ValueError(f"its format version is {header.format_version}, and this release reads 1 to {newest}")
    found = [document] if header.workers is None else header.workers
    if not 0 < len(found) <= results.MAX_ROWS or len(header.lost) > results.MAX_ROWS:
        raise ValueError(f"it has {len(found) + len(header.lost)} workers, and may have 1 to {results.MAX_ROWS}")
    # Not strictly, since an infinity or a NaN is saved as a string.
    parts = [_completed(msgspec.convert(part, _KINDS[header.kind], strict=False)) for part in found]
    if sum(len(vars(part).get(key, ())) for part in parts for key in ("results", "baselines")) > MAX_ROWS_IN_ALL:
        raise ValueError(f"it has more than {MAX_ROWS_IN_ALL} rows")
    if sum(len(part.models) for part in parts if isinstance(part, OfModel)) > MAX_ROWS_IN_ALL:
        raise ValueError(f"it has more than {MAX_ROWS_IN_ALL} models")
    if sum(len(p.results) * len(p.operators) for p in parts if isinstance(p, ParitySuite)) > MAX_CELLS:
        raise ValueError(f"its tables of operators by backends have more than {MAX_CELLS} cells")
    return SavedFile(name, header.kind, parts, header.lost)


def _completed(result: Result) -> Result:
    """Format version 1 has one model and one precision, and says them once."""
    if isinstance(result, ParitySuite):
        operators = result.operators or list(dict.fromkeys(case.op for row in result.results for case in row.cases))
        if len(operators) > MAX_OPERATORS:
            raise ValueError(f"it has more than {MAX_OPERATORS} operators")
        return replace(result, operators=operators)
    if isinstance(result, OfModel) and not result.models:
        name = result.model or "model"
        only = ModelRecord(name=name, original=name, inputs=result.inputs, inputs_made_up=result.inputs_made_up)
        result = replace(result, models=[only])
    if not isinstance(result, Bench):
        return result
    first, names, precision = result.models[0].name, {model.name for model in result.models}, result.precision

    def row_of(row: BenchResult, precision: str | None) -> BenchResult:
        if row.model and row.model not in names:
            raise ValueError(f"a row is of the model {row.model!r:.80}, which it does not list")
        if row.median is None and row.failure is None:
            raise ValueError(f"the row of {row.backend!r:.80} has neither a time nor a failure")
        on_device = row.on_device if row.on_device is not None or row.fallback_share is None else 1 - row.fallback_share
        default = precision or ("float16" if row.device == "npu" else "exact")
        return replace(row, model=row.model or first, precision=row.precision or default, on_device=on_device)

    baselines = [row_of(row, None) for row in result.baselines or filter(None, [result.stock])]
    return replace(result, results=[row_of(row, precision) for row in result.results], baselines=baselines)
