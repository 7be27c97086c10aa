"""Compares backends with the reference, and finds the operator at which they part."""

from .compare import parity

__all__ = ["parity"]
