"""The public names."""

import dataclasses
import inspect

import webnn_native as webnn
from webnn_native import testing
from webnn_native.backends.registry import BackendInfo
from webnn_native.placement import OperatorPlacement
from webnn_native.signature import MLOperandDescriptor
from webnn_native.tools.bench import BenchReport, BenchResult
from webnn_native.tools.parity.report import Mismatch, ParityReport
from webnn_native.tools.profile import ProfileReport, ProfileRow

from .helpers import in_new_process

# Users get these from calls, and never construct them.
RETURNED = (
    BackendInfo,
    BenchReport,
    BenchResult,
    Mismatch,
    MLOperandDescriptor,
    OperatorPlacement,
    ParityReport,
    ProfileReport,
    ProfileRow,
)


def public_objects():
    for found in (*(getattr(webnn, name) for name in webnn.__all__), testing.assert_parity, *RETURNED):
        yield found.__name__, found
        if inspect.isclass(found) and not issubclass(found, Exception):
            fields = [field.name for field in dataclasses.fields(found)] if dataclasses.is_dataclass(found) else []
            for name in sorted({*fields, *dir(found)}):
                if not name.startswith("_"):
                    yield f"{found.__name__}.{name}", None if name in fields else getattr(found, name)


def test_every_public_name_has_a_docstring():
    assert [name for name, found in public_objects() if found is not None and not found.__doc__] == []


def test_importing_loads_no_runtime():
    loaded = in_new_process("import sys, webnn_native, webnn_native.testing; print(*sys.modules)").split()
    assert not {"ai_edge_litert", "coremltools", "matplotlib", "onnx", "onnxruntime", "openvino"} & set(loaded)
