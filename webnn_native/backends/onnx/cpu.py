"""Compiling for ONNX Runtime's CPU provider."""

from ...ir.graph import Graph
from ..base import Executable, Settings
from .session import Session, prepare


def compile_for_cpu(graph: Graph, settings: Settings) -> Executable:
    return Session(prepare(graph, settings), ["CPUExecutionProvider"])
