"""Whatever is done to a loaded model's files, it gives the old answers or an `OperationError`."""

import contextlib
import os
import pickle
import shutil
import signal
import socket
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import webnn_native as webnn
from webnn_native import _native

from .helpers import assert_same, build, in_new_process, needs, save_model

SIZE = 1 << 20
ROWS = 512
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


def overwrite(path, other):
    """At the same size and date."""
    before = path.stat()
    with path.open("r+b") as file:
        file.write(other.read_bytes())
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def through_a_mapping(path, other):
    np.memmap(path, mode="r+")[:] = np.fromfile(other, np.uint8)


CHANGES = {
    "overwrite": overwrite,
    "mapping": through_a_mapping,
    "copy": lambda path, other: shutil.copyfile(other, path),
    "truncate": lambda path, other: os.truncate(path, 0),
    "rename": lambda path, other: other.replace(path),
    "delete": lambda path, other: path.unlink(),
}


def apply(change, path, other):
    try:
        CHANGES[change](path, other)
    except OSError:
        if sys.platform != "win32":  # Where it is the writer that is refused.
            raise


@pytest.fixture
def files(tmp_path):
    for value in (1, 2):
        np.full(SIZE, value, np.uint8).tofile(tmp_path / str(value))
    return tmp_path / "1", tmp_path / "2"


def is_mapped(path):
    return f"{path}\n" in Path("/proc/self/maps").read_text()


def require_lease(path):
    view = _native.map_file(path, 0, SIZE)
    if not is_mapped(path):
        pytest.skip("this file system has no leases")
    return view


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("is_being_written", [False, True])
def test_a_mapping_never_changes(files, change, is_being_written):
    with files[0].open("r+b" if is_being_written else "rb"):
        views = [np.asarray(_native.map_file(files[0], *part)) for part in ((0, SIZE), (70_001, 500_000), (9, 100))]
    apply(change, *files)
    assert all((view == 1).all() for view in views)


def test_a_new_mapping_has_the_new_content(files):
    old = _native.map_file(files[0], 0, SIZE)
    apply("overwrite", *files)
    assert bytes(_native.map_file(files[0], 0, SIZE)) == files[0].read_bytes()
    assert bytes(old) == bytes([1]) * SIZE


def test_readers_notice_nothing_while_another_process_writes(files):
    view = np.asarray(_native.map_file(files[0], 0, SIZE))
    with ThreadPoolExecutor(1) as pool:
        writing = pool.submit(subprocess.run, [sys.executable, "-c", f"open({str(files[0])!r}, 'wb')"])
        while not writing.done():
            assert view.sum() == SIZE
    assert view.sum() == SIZE


@on_linux
def test_a_file_is_copied_only_for_a_writer_and_holds_nothing_afterwards(files):
    descriptors = len(list(Path("/proc/self/fd").iterdir()))
    view, own = require_lease(files[0]), np.memmap(files[0], mode="r")
    files[0].read_bytes()
    files[0].chmod(0o600)
    assert Path("/proc/self/maps").read_text().count(f"{files[0]}\n") == 2
    overwrite(*files)
    assert bytes(view)[0] == 1 and own[0] == 2  # The program's own mapping is left alone.
    del view, own
    require_lease(files[1])
    assert len(list(Path("/proc/self/fd").iterdir())) == descriptors


@on_linux
def test_many_files_with_few_descriptors_and_no_temporary_folder(tmp_path):
    code = """
        import os, resource, sys
        from webnn_native import _native
        os.environ["TMPDIR"] = "missing"
        resource.setrlimit(resource.RLIMIT_NOFILE, (32, 32))
        views = []
        for i in range(64):
            with open(str(i), "wb") as file:
                file.write(bytes([i]) * 100_000)
            views.append(_native.map_file(str(i), 0, 100_000))
        for i in range(64):
            os.truncate(str(i), 0)
        assert [bytes(view) for view in views] == [bytes([i]) * 100_000 for i in range(64)]"""
    in_new_process(f"import os; os.chdir({str(tmp_path)!r})\n{textwrap.dedent(code)}")


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")
@pytest.mark.parametrize("parent", ["keeps", "drops"])
def test_a_forked_child_keeps_its_mappings(files, parent):
    code = """
        import os, sys
        from webnn_native import _native
        view, (wait, go) = _native.map_file(sys.argv[1], 0, 1 << 20), os.pipe()
        if not os.fork():
            os.read(wait, 1)
            os._exit(bytes(view) != bytes([1]) * (1 << 20))
        view = view if sys.argv[2] == "keeps" else None
        os.truncate(sys.argv[1], 0)
        os.write(go, b"!")
        assert os.wait()[1] == 0 and (view is None or bytes(view)[-1] == 1)"""
    in_new_process(code, files[0], parent)


@on_linux
def test_a_process_that_misses_the_writer_refuses_to_run(files):
    """Giving up the stopped process's lease stands in for the 45 seconds after which the system would."""
    fcntl = pytest.importorskip("fcntl")
    require_lease(files[1])
    code = """
        import os, signal, socket, sys
        import pytest, webnn_native as webnn
        context = webnn.create_context(backend="reference")
        def build():
            b = webnn.MLGraphBuilder(context)
            table = b.constant(webnn.ExternalData(sys.argv[1], [1 << 20], "uint8"))
            return b.build({"y": b.gather(table, b.input("i", [1], "int32"))})
        graph = build()
        lease = next(n for n in range(64) if os.path.realpath(f"/proc/self/fd/{n}") == sys.argv[1])
        socket.send_fds(socket.socket(fileno=int(sys.argv[2])), [b"!"], [lease])
        os.kill(os.getpid(), signal.SIGSTOP)
        while os.path.realpath(f"/proc/self/fd/{lease}") == sys.argv[1]:
            os.sched_yield()
        with pytest.raises(webnn.OperationError, match="was written over"):
            context.compute(graph, {"i": [5]})
        graph.destroy()
        assert context.compute(build(), {"i": [5]})["y"] == 2"""
    ours, theirs = socket.socketpair()
    command = [sys.executable, "-c", textwrap.dedent(code), files[0], str(theirs.fileno())]
    with ours, subprocess.Popen(command, pass_fds=[theirs.fileno()]) as process:
        theirs.close()
        (lease,) = socket.recv_fds(ours, 1, 1)[1]
        os.waitpid(process.pid, os.WUNTRACED)
        try:
            with pytest.raises(BlockingIOError):
                os.open(files[0], os.O_WRONLY | os.O_NONBLOCK)
            fcntl.fcntl(lease, fcntl.F_SETLEASE, fcntl.F_UNLCK)
            overwrite(*files)
        finally:
            os.close(lease)
            process.send_signal(signal.SIGCONT)
    assert process.returncode == 0


def save(folder, value, form):
    """`y = x @ w + w[0]`, and `w` is `value` throughout. Returns the model's path, and the file that has `w`."""
    folder.mkdir()
    path, w = folder / "m.onnx", np.full((ROWS, ROWS), value, np.float32)
    nodes = [
        helper.make_node("MatMul", ["x", "w"], ["h"]),
        helper.make_node("Cast", ["x"], ["i"], to=onnx.TensorProto.INT32),
        helper.make_node("GatherElements", ["w", "i"], ["first"]),
        helper.make_node("Add", ["h", "first"], ["y"]),
    ]
    if form == "attribute":
        nodes.insert(0, helper.make_node("Constant", [], ["w"], value=numpy_helper.from_array(w)))
    save_model(path, nodes, {"x": [1, ROWS]}, {"y": [1, ROWS]}, {} if form == "attribute" else {"w": w})
    if form == "tflite":
        webnn.load(path, needs("tflite")).build().export(path := folder / "m.tflite")
    if form in ("tflite", "onnx"):
        return path, path
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="w.bin", convert_attribute=True)
    return path, folder / "w.bin"


def assert_old_answer(model):
    assert_same(model.run({"x": np.ones((1, ROWS))})["y"], np.full((1, ROWS), ROWS + 1))


@pytest.mark.parametrize("change", ["overwrite", "truncate"])
@pytest.mark.parametrize("form", ["onnx", "external", "attribute", "tflite"])
def test_a_loaded_model_keeps_its_answers(context, tmp_path, form, change):
    (path, data), (_, other) = save(tmp_path / "a", 1, form), save(tmp_path / "b", 2, form)
    running, waiting = webnn.load(path, context), webnn.load(path, context)
    assert_old_answer(running)
    apply(change, data, other)
    assert_old_answer(running)
    assert_old_answer(waiting)
    graph = waiting.build(inputs={"x": np.ones((1, ROWS))})
    assert context.compute(graph, {"x": np.ones((1, ROWS))})["y"][0, 0] == ROWS + 1


@pytest.mark.filterwarnings("ignore::webnn_native.FallbackWarning")
@pytest.mark.parametrize("change", ["overwrite", "truncate"])
@pytest.mark.parametrize("cached", [False, True])
@pytest.mark.parametrize("location", ["initializer", "attribute"])
def test_a_model_with_host_steps_keeps_its_answers(tmp_path, location, cached, change):
    for value in (1, 2):
        (folder := tmp_path / str(value)).mkdir()
        table = np.full((ROWS, ROWS), value, np.float32)
        nodes = [
            helper.make_node("Constant", [], ["w"], value=numpy_helper.from_array(table)),
            helper.make_node("Cast", ["x"], ["keep"], to=onnx.TensorProto.BOOL),
            helper.make_node("Compress", ["w", "keep"], ["y"], axis=0),
        ]
        nodes, constants = (nodes, {}) if location == "attribute" else (nodes[1:], {"w": table})
        path = save_model(folder / "m.onnx", nodes, {"x": [ROWS]}, {"y": ["n", ROWS]}, constants)
        onnx.save(onnx.load(path), path, save_as_external_data=True, location="w.bin", convert_attribute=True)
    context, feed = needs("onnxruntime", cache_dir=tmp_path / "cache" if cached else None), {"x": np.ones(ROWS)}
    running = webnn.load(tmp_path / "1" / "m.onnx", context)
    running.run(feed)
    waiting = webnn.load(tmp_path / "1" / "m.onnx", context)
    apply(change, tmp_path / "1" / "w.bin", tmp_path / "2" / "w.bin")
    assert_same(running.run(feed)["y"], np.ones((ROWS, ROWS)))
    with contextlib.suppress(webnn.OperationError) if cached else contextlib.nullcontext():
        assert_same(waiting.run(feed)["y"], np.ones((ROWS, ROWS)))


@pytest.mark.parametrize("form", ["onnx", "external", "attribute", "tflite"])
def test_a_warm_start_never_takes_new_weights_for_the_old(tmp_path, form):
    (path, data), (_, other) = save(tmp_path / "a", 1, form), save(tmp_path / "b", 2, form)
    feed, cache = {"x": np.ones((1, ROWS))}, tmp_path / "cache"
    with webnn.load(path, needs("reference", cache_dir=cache)) as first:
        first.build(inputs=feed)
    shutil.copyfile(data, tmp_path / "old")
    model = webnn.load(path, context := needs("onnxruntime", cache_dir=cache))
    apply("overwrite", data, other)
    with contextlib.suppress(webnn.OperationError):
        assert context.compute(model.build(inputs=feed), feed)["y"][0, 0] == ROWS + 1
    with contextlib.suppress(webnn.OperationError):
        assert_old_answer(model)
    apply("overwrite", data, tmp_path / "old")
    assert_old_answer(webnn.load(path, context))


def test_a_worker_is_not_sent_to_a_file_that_has_changed(tmp_path):
    (path, data), (_, other) = save(tmp_path / "a", 1, "onnx"), save(tmp_path / "b", 2, "onnx")
    model = webnn.load(path, needs("reference"))
    other.replace(data)
    with pytest.raises(webnn.OperationError, match="has changed"):
        pickle.dumps(model)


def test_the_offsets_of_one_safetensors_file_are_not_used_in_another(tmp_path):
    save_file = pytest.importorskip("safetensors.numpy").save_file
    save_file({"w": np.ones(8, np.float32)}, tmp_path / "w.safetensors")
    weights = webnn.load_weights(tmp_path / "w.safetensors")
    save_file({"a": np.zeros(99, np.float32), "w": np.ones(8, np.float32)}, tmp_path / "w.safetensors")
    with pytest.raises(webnn.OperationError, match="has changed"):
        build(needs("reference"), lambda b, x: x + b.constant(weights["w"]), np.ones(8, np.float32))


@pytest.mark.parametrize("name", ["onnxruntime", "tflite", "openvino"])
def test_a_graph_outlives_its_cache_entry(tmp_path, files, name):
    if sys.platform == "darwin":
        pytest.skip("there an entry is only read-only")
    if sys.platform == "linux":
        require_lease(files[0])
    context = needs(name, cache_dir=tmp_path / "cache")
    graph, feeds = build(context, lambda b, x: x @ np.ones((1024, 1100), np.float32), np.ones((1, 1024), np.float32))
    for file in filter(Path.is_file, (tmp_path / "cache").rglob("*")):
        file.chmod(0o600)
        apply("overwrite", file, files[1])
        apply("truncate", file, None)
    assert_same(context.compute(graph, feeds)["y"], np.full((1, 1100), 1024))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")
def test_a_forked_child_never_runs_a_rewritten_cache_entry(tmp_path):
    needs("onnxruntime")
    code = """
        import os, pathlib, sys, numpy as np, webnn_native as webnn
        cache = pathlib.Path(sys.argv[2])
        model = webnn.load(sys.argv[1], webnn.create_context(backend="onnxruntime", device="cpu", cache_dir=cache))
        feed = {"x": np.ones((1, 512))}
        model.run(feed)
        (weights,) = cache.rglob("weights.bin")
        for _ in range(2):
            if not os.fork():
                try:
                    print(model.run(feed)["y"][0, 0], flush=True)
                except webnn.OperationError as error:
                    print("refused" * ("has changed" in str(error)), flush=True)
                os._exit(0)
            assert os.wait()[1] == 0
            weights.chmod(0o600)
            weights.write_bytes(bytes(weights.stat().st_size))"""
    nodes, weights = [helper.make_node("MatMul", ["x", "w"], ["y"])], {"w": np.ones((ROWS, ROWS), np.float32)}
    path = save_model(tmp_path / "m.onnx", nodes, {"x": [1, ROWS]}, {"y": [1, ROWS]}, weights)
    assert in_new_process(code, path, tmp_path / "cache").split() == ["512.0", "refused"]


@on_linux
@pytest.mark.parametrize("change", ["overwrite", "truncate"])
def test_a_session_that_is_left_to_onnx_runtime_keeps_its_answers(tmp_path, change):
    needs("onnxruntime")
    (path, data), (_, other) = save(tmp_path / "a", 1, "external"), save(tmp_path / "b", 2, "external")
    require_lease(other)
    options = pytest.importorskip("onnxruntime").SessionOptions()
    options.add_session_config_entry("optimization.enable_gelu_approximation", "1")
    with pytest.warns(webnn.FallbackWarning, match="own engine"):
        session = webnn.InferenceSession(path, options, ["CPUExecutionProvider"])
    apply(change, data, other)
    assert_same(session.run(None, {"x": np.ones((1, ROWS), np.float32)})[0], np.full((1, ROWS), ROWS + 1))
