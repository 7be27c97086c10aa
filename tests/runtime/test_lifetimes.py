import contextlib
import gc
import sys
import tempfile
import threading
import time
import weakref

import numpy as np
import psutil
import pytest

import webnn_native as webnn
from webnn_native.cache import store

from ..helpers import assert_same, build, noise


def test_destroyed_objects_say_so(context):
    graph, feeds = build(context, lambda b, x: -x, noise(2))
    with graph, context.create_tensor([2], "float32", readable=True) as tensor:
        assert context.lost is None
    for call in (lambda: context.compute(graph, feeds), lambda: context.read_tensor(tensor)):
        with pytest.raises(webnn.InvalidStateError, match="destroyed"):
            call()
    builder = webnn.MLGraphBuilder(context)
    context.destroy()
    assert "destroyed" in context.lost
    for call in (lambda: builder.input("x", [1]), lambda: context.create_tensor([1], "int32")):
        with pytest.raises(webnn.InvalidStateError):
            call()


@pytest.mark.parametrize("victim", ["context", "graph", "tensor"])
def test_destroying_what_other_threads_use(context, victim):
    weight = np.eye(256, dtype=np.float32)
    graph, feeds = build(context, lambda b, x: x @ weight + 1, np.zeros((64, 256), np.float32))
    tensor, endings, running = context.create_tensor([64, 256], "float32"), [], threading.Barrier(4)

    def work():
        target = context.create_tensor([64, 256], "float32", readable=True)
        running.wait()
        try:
            while True:
                context.dispatch(graph, {"x0": tensor}, {"y": target})
                assert (context.read_tensor(target) == 1).all() and (context.compute(graph, feeds)["y"] == 1).all()
        except Exception as error:
            endings.append(type(error))

    threads = [threading.Thread(target=work, daemon=True) for _ in range(3)]
    for thread in threads:
        thread.start()
    running.wait()
    time.sleep(0.05)
    {"context": context, "graph": graph, "tensor": tensor}[victim].destroy()
    for thread in threads:
        thread.join(60)
    assert endings == [webnn.InvalidStateError] * 3


def test_a_dropped_graph_goes_without_the_cycle_collector(context):
    gc.disable()
    try:
        weight = noise(64, 64).copy()
        graph, _ = build(context, lambda b, x, held=weight: x @ b.constant(held, copy=False), noise(1, 64))
        remains = weakref.ref(graph), weakref.ref(weight)
        del graph, weight
        assert [reference() for reference in remains] == [None, None]
    finally:
        gc.enable()


@pytest.mark.parametrize("cached", [False, True])
def test_ctrl_c_anywhere_in_a_build(backend, tmp_path, monkeypatch, cached):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    context = webnn.create_context(backend=backend, device="cpu", cache_dir=tmp_path / "cache" if cached else None)

    def attempt(shift, calls):
        def interrupt(frame, event, argument):
            nonlocal calls
            # Python drops an exception that is raised while it is ending a generator or an object.
            if event == "call" and "webnn_native" in frame.f_code.co_filename and not frame.f_code.co_flags & 0x20:
                calls -= 1
                if calls == 0:
                    raise KeyboardInterrupt

        sys.setprofile(interrupt)
        try:
            return build(context, lambda b, x: b.relu(x + np.full(64, shift)), np.zeros(64, np.float32))
        finally:
            sys.setprofile(None)

    attempt(0, -1)
    for calls in range(1, 5000, 13):
        with contextlib.suppress(KeyboardInterrupt):
            attempt(calls, calls)
            break
        assert_same(context.compute(*attempt(calls, -1))["y"], [calls] * 64)
    else:
        pytest.fail("no build got to its end")
    context.destroy()
    gc.collect()
    assert calls > 50 and not list(scratch.iterdir()) and not list(tmp_path.glob(f"cache/*/{store._UNFINISHED}*"))


def test_builds_and_runs_leave_nothing_behind(context, tmp_path, monkeypatch):
    """`benchmarks/memory.py` does the same at length, and watches the memory too."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    process = psutil.Process()

    def held_after(builds):
        for _ in range(builds):
            graph, feeds = build(context, lambda b, x: b.relu(x @ noise(64, 64)), noise(1, 64))
            for _ in range(20):
                context.compute(graph, feeds)
        del graph
        gc.collect()
        handles = process.num_handles() if sys.platform == "win32" else process.num_fds()
        return handles, len(list(tmp_path.iterdir())), len(gc.get_objects())

    before, after = held_after(5), held_after(60)
    assert after[0] <= before[0] and after[1] == 0 and after[2] < before[2] + 60
