"""What `optimize` writes into a model's metadata, so that loading it gets the speed back with no search.

The model is right without it. So a record that is damaged, or from a later release, is ignored.
"""

import json
from collections.abc import Mapping
from typing import Any

import xxhash

from ..machine import processor_identity

KEY = "webnn_native.optimization"

_FORMAT_VERSION = 1
_PRECISIONS = ("exact", "bfloat16", "int8", "int4")


def write_record(
    precisions: Mapping[str, str], backend: str | None, report: Mapping[str, Any] | None = None
) -> dict[str, str]:
    """`precisions` goes by the names of nodes."""
    record = {"format_version": _FORMAT_VERSION, "precisions": precisions, "backend": backend, "processor": _here()}
    return {KEY: json.dumps(record | {"report": report})}


def recorded_precisions(metadata: Mapping[str, str]) -> dict[str, str]:
    found = _read(metadata).get("precisions")
    return {label: name for label, name in found.items() if name in _PRECISIONS} if isinstance(found, dict) else {}


def recorded_report(metadata: Mapping[str, str]) -> Any:
    """None in a file of an earlier release."""
    return _read(metadata).get("report")


def recorded_backend(metadata: Mapping[str, str]) -> str | None:
    """The backend that won, if it did so on this kind of processor."""
    record = _read(metadata)
    backend = record.get("backend")
    return backend if isinstance(backend, str) and record.get("processor") == _here() else None


def _read(metadata: Mapping[str, str]) -> dict[str, Any]:
    try:
        record = json.loads(metadata.get(KEY, "{}"))
    except (ValueError, RecursionError):
        return {}
    return record if isinstance(record, dict) and record.get("format_version") == _FORMAT_VERSION else {}


def _here() -> str:
    return xxhash.xxh3_64_hexdigest(processor_identity().encode())
