"""Checks for users' own test suites."""

from collections.abc import Mapping, Sequence
from typing import Any

from numpy.typing import ArrayLike

from .tools.parity import parity
from .tools.targets import Target

__all__ = ["assert_parity"]


def assert_parity(
    target: Target,
    inputs: Mapping[str, ArrayLike] | None = None,
    *,
    backends: Sequence[str] | None = None,
    expected: Mapping[str, ArrayLike] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    **context_options: Any,
) -> None:
    """Raise `AssertionError`, with the whole report, unless `parity` with the same arguments finds no mismatch."""
    __tracebackhide__ = True  # pytest then shows the user's line, not this one.
    report = parity(target, inputs, backends=backends, expected=expected, rtol=rtol, atol=atol, **context_options)
    if not report.ok:
        raise AssertionError(f"the backends do not agree\n\n{report}")
