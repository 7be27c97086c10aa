"""Measures models and graphs on several backends: speed, start, memory, placement and accuracy."""

from ..results import BenchResult
from .measure import bench
from .report import BenchReport

__all__ = ["BenchReport", "BenchResult", "bench"]
