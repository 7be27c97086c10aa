"""What setup.py asks of the compiler on macOS."""

import os
import runpy
import sys
import sysconfig
from pathlib import Path
from unittest import mock

import pytest

SETUP = Path(__file__).parent.parent / "setup.py"
NAME = "MACOSX_DEPLOYMENT_TARGET"


@pytest.mark.parametrize(
    ("given", "pythons", "expected"),
    [
        (None, "10.9", "11.0"),
        (None, 14, "14"),
        ("10.13", "10.13", "11.0"),
        ("13.3", "11.0", "13.3"),
        ("", None, "11.0"),
    ],
)
def test_the_deployment_target_has_std_filesystem(monkeypatch, given, pythons, expected):
    seen = []
    helpers = mock.Mock(Pybind11Extension=lambda *args, **options: seen.append(os.environ[NAME]))
    for module in ("pybind11", "pybind11.setup_helpers", "setuptools"):
        monkeypatch.setitem(sys.modules, module, helpers)
    monkeypatch.setattr(os, "environ", {} if given is None else {NAME: given})
    monkeypatch.setattr(sysconfig, "get_config_var", {NAME: pythons}.get)
    monkeypatch.setattr(sys, "platform", "darwin")
    runpy.run_path(str(SETUP))
    assert seen == [expected]
