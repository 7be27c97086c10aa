"""LiteRT's messages are filtered, and the program's own standard error is left alone."""

import subprocess
import sys
import textwrap

import pytest

from ..helpers import require_installed

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="they call the GNU C library")

START = """
import ctypes, os, subprocess, sys, threading
import numpy as np, webnn_native as webnn
from webnn_native.backends.logs import without_chatter
libc = ctypes.CDLL(None)
def from_c(text):
    libc.fputs(text, ctypes.c_void_p.in_dll(libc, "stderr"))
def run():
    context = webnn.create_context(backend="tflite", device="cpu", cache_dir=sys.argv[1])
    b = webnn.MLGraphBuilder(context)
    context.compute(b.build({"y": b.input("x", [1, 1024]) @ np.ones((1024, 1024))}), {"x": np.ones((1, 1024))})
"""


def standard_error(code, *arguments):
    command = [sys.executable, "-c", START + textwrap.dedent(code), *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=300).stderr


def test_only_the_loading_threads_chatter_is_dropped():
    code = """
        with without_chatter():
            from_c(b"INFO: ")
            from_c(b"[environment.cc:36] Creating\\nERROR: kept\\n")
            thread = threading.Thread(target=from_c, args=[b"INFO: [mine.cc:1] kept\\n"])
            thread.start()
            thread.join()
            print("python", file=sys.stderr)
            os.abort()"""
    assert standard_error(code) == "ERROR: kept\nINFO: [mine.cc:1] kept\npython\n"


def test_a_child_that_starts_during_a_load_keeps_standard_error():
    code = """
        with without_chatter():
            child = subprocess.Popen("read line; echo child >&2", shell=True, stdin=subprocess.PIPE)
        child.communicate(b"\\n")"""
    assert standard_error(code) == "child\n"


def test_exit_handlers_write_where_the_program_pointed_standard_error(tmp_path):
    require_installed("tflite")
    code = """
        libc["__cxa_atexit"](libc.perror, ctypes.c_void_p(), None)
        run()
        os.dup2(os.open(sys.argv[1] + "/log", os.O_WRONLY | os.O_CREAT), 2)
        os.close(0)"""
    assert standard_error(code, tmp_path) == ""
    assert len((tmp_path / "log").read_text().splitlines()) == 1


def test_standard_error_may_be_closed(tmp_path):
    require_installed("tflite")
    standard_error("os.close(2); run(); open(sys.argv[1] + '/done', 'w')", tmp_path)
    assert (tmp_path / "done").exists()
