"""The W3C WebNN API for Python, on native runtimes.

The names in `__all__` are the public API. Submodules are private, and may change in any release.
"""

from .backends.registry import available_backends
from .builder import MLGraphBuilder
from .context import MLContext, create_context
from .decoding.decoder import Decoder
from .dropin.patch import patch_onnxruntime
from .dropin.session import InferenceSession
from .errors import FallbackWarning, InvalidStateError, NotSupportedError, OperationError, WebNNError
from .graph import MLGraph
from .importers.safetensors import load_weights
from .ir.external_data import ExternalData
from .loading import load, load_onnx
from .model import Model
from .ops import MLOperand
from .pytorch.export import load_torch
from .tensor import MLTensor
from .tools.bench import bench
from .tools.parity import parity
from .tools.profile import profile

__all__ = [
    "Decoder",
    "ExternalData",
    "FallbackWarning",
    "InferenceSession",
    "InvalidStateError",
    "MLContext",
    "MLGraph",
    "MLGraphBuilder",
    "MLOperand",
    "MLTensor",
    "Model",
    "NotSupportedError",
    "OperationError",
    "WebNNError",
    "available_backends",
    "bench",
    "create_context",
    "load",
    "load_onnx",
    "load_torch",
    "load_weights",
    "parity",
    "patch_onnxruntime",
    "profile",
]
