"""Nothing that writes a file may destroy another, and saving behaves as an ordinary write does."""

import json
import os
import stat
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper

import webnn_native as webnn
from webnn_native.cli import main

from .helpers import noise, save_model, save_small_model

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="it needs links, pipes and modes")


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    """`source.onnx`, whose weights are in `m.onnx.data`, as after a rename."""
    monkeypatch.chdir(tmp_path)
    save_small_model("source.onnx")
    onnx.save(
        onnx.load("source.onnx"), "source.onnx", save_as_external_data=True, location="m.onnx.data", size_threshold=0
    )
    np.savez("case.npz", x=noise(1, 4))
    return webnn.load_onnx("source.onnx", webnn.create_context(backend="reference"))


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "command",
    [
        "export source.onnx m.onnx",
        "export source.onnx source.onnx",
        "run source.onnx --output source.onnx",
        "run source.onnx --output m.onnx.data",
        "run source.onnx --inputs case.npz --output case.npz",
        "bench source.onnx --json source.onnx",
        "bench source.onnx --json both.png --plot both.png",
        "parity source.onnx --expected case.npz --json case.npz",
        "parity source.onnx --inputs case.npz --reproduction case.py",
        "parity source.onnx --reproduction case.py",
    ],
)
def test_a_command_refuses_before_any_work(command, capsys):
    before = contents()
    assert main(command.split() + ([] if command.startswith("export") else ["--no-cache"])) == 2
    assert contents() == before and capsys.readouterr().out == ""


def test_methods_keep_what_their_target_was_read_from(model):
    before = contents()
    builder = webnn.MLGraphBuilder(model._context)
    applied = builder.build(model.apply(builder, {"x": builder.input("x", [1, 4])}))
    reports = webnn.parity(model, backends=["reference"]), webnn.bench(model, backends=["reference"], runs=1)
    for write in (model.build().export, applied.export):
        for name in ("source.onnx", "m.onnx"):
            with pytest.raises(webnn.OperationError, match="read as an input"):
                write(name)
    for report in reports:
        with pytest.raises(webnn.OperationError, match="read as an input"):
            report.save("m.onnx.data")
    assert contents() == before


@pytest.mark.parametrize("as_tensor", [False, True])
def test_export_keeps_a_mapped_constant(as_tensor):
    context = webnn.create_context(backend="reference")
    noise(64).tofile("w.tflite")
    data = webnn.ExternalData("w.tflite", [64], "float32")
    builder = webnn.MLGraphBuilder(context)
    weight = builder.constant(context.create_constant_tensor(data) if as_tensor else data)
    with pytest.raises(webnn.OperationError, match="read as an input"):
        builder.build({"y": builder.input("x", [64]) + weight}).export("w.tflite")


def test_a_side_file_is_replaced_only_along_with_the_model_that_refers_to_it():
    save_model("other.onnx", [helper.make_node("Add", ["x", "w"], ["y"])], {"x": [64]}, {"y": [64]}, {"w": noise(64)})
    graph = webnn.load_onnx("other.onnx", webnn.create_context(backend="reference")).build()
    before = contents()
    with pytest.raises(webnn.OperationError, match="does not refer to"):
        graph.export("m.onnx")
    assert contents() == before
    graph.export("new.onnx")
    graph.export("new.onnx")
    assert Path("new.onnx.data").read_bytes() == noise(64).tobytes()


@posix_only
@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_another_name_for_an_input_is_no_way_round(model, link):
    link("source.onnx", "alias.onnx")
    with pytest.raises(webnn.OperationError, match="read as an input"):
        model.build().export("alias.onnx")


@posix_only
def test_saving_follows_links_keeps_modes_and_writes_into_pipes(model):
    Path("real.json").touch(0o600)
    Path("link.json").symlink_to("real.json")
    os.mkfifo("pipe.json")
    reader = os.open("pipe.json", os.O_RDONLY | os.O_NONBLOCK)
    report = webnn.parity(model, backends=["reference"])
    for name in ("link.json", "pipe.json"):
        report.save(name)
    assert Path("link.json").is_symlink() and stat.S_IMODE(Path("real.json").stat().st_mode) == 0o600
    assert json.loads(os.read(reader, 1 << 16)) == json.loads(Path("real.json").read_text())
    os.close(reader)
