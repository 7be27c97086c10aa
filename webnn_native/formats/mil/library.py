"""Imports coremltools, which takes seconds, only when it is needed."""

import functools
import importlib
import importlib.util
import logging
import warnings
from typing import Any

_INSTALL = "install it with: pip install coremltools (macOS or Linux x86-64, Python 3.13 at most)"


@functools.cache
def coremltools() -> Any:
    """Its import reports every part that this system lacks and every framework of an untested version: not news."""
    logger = logging.getLogger("coremltools")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return importlib.import_module("coremltools")
    finally:
        logger.setLevel(level)


def why_unusable() -> str | None:
    """Why no package can be written here, or None."""
    try:
        coremltools()
    except ImportError as error:
        return f"{error}; {_INSTALL}"
    if importlib.util.find_spec("coremltools.libmilstoragepython") is None:
        return f"coremltools was installed from source, without the part that writes weights; {_INSTALL}"
    return None
