"""The W3C WebNN API for Python, on native runtimes.

The names in `__all__` are the public API. Submodules are private, and may change in any release. Each name is
imported when it is first used, so a program pays only for what it needs.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .backends.registry import available_backends as available_backends
    from .builder import MLGraphBuilder as MLGraphBuilder
    from .context import MLContext as MLContext
    from .context import create_context as create_context
    from .decoding.decoder import Decoder as Decoder
    from .dropin.patch import patch_onnxruntime as patch_onnxruntime
    from .dropin.session import InferenceSession as InferenceSession
    from .errors import FallbackWarning as FallbackWarning
    from .errors import InvalidStateError as InvalidStateError
    from .errors import NotSupportedError as NotSupportedError
    from .errors import OperationError as OperationError
    from .errors import WebNNError as WebNNError
    from .graph import MLGraph as MLGraph
    from .importers.safetensors import load_weights as load_weights
    from .ir.external_data import ExternalData as ExternalData
    from .loading import load as load
    from .loading import load_onnx as load_onnx
    from .model import Model as Model
    from .ops import MLOperand as MLOperand
    from .optimizer import optimize as optimize
    from .pytorch.export import load_torch as load_torch
    from .tensor import MLTensor as MLTensor
    from .tools.bench import bench as bench
    from .tools.parity import parity as parity
    from .tools.profile import profile as profile

_MODULES = {
    "Decoder": ".decoding.decoder",
    "ExternalData": ".ir.external_data",
    "FallbackWarning": ".errors",
    "InferenceSession": ".dropin.session",
    "InvalidStateError": ".errors",
    "MLContext": ".context",
    "MLGraph": ".graph",
    "MLGraphBuilder": ".builder",
    "MLOperand": ".ops",
    "MLTensor": ".tensor",
    "Model": ".model",
    "NotSupportedError": ".errors",
    "OperationError": ".errors",
    "WebNNError": ".errors",
    "available_backends": ".backends.registry",
    "bench": ".tools.bench",
    "create_context": ".context",
    "load": ".loading",
    "load_onnx": ".loading",
    "load_torch": ".pytorch.export",
    "load_weights": ".importers.safetensors",
    "optimize": ".optimizer",
    "parity": ".tools.parity",
    "patch_onnxruntime": ".dropin.patch",
    "profile": ".tools.profile",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = found = getattr(importlib.import_module(_MODULES[name], __name__), name)
    return found


def __dir__() -> list[str]:
    return sorted({*globals(), *_MODULES})
