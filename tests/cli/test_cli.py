import io
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from onnx import helper

from webnn_native.cli import info, main
from webnn_native.tools.reports import FORMAT_VERSIONS

from ..helpers import noise, save_model


def saved(name):
    document = json.loads(Path(name).read_text())
    assert document["format_version"] == FORMAT_VERSIONS[document["kind"]] and document["machine"]["cores"]
    return document


def test_run(command, backend):
    status, text = command(f"run m.onnx --backend {backend} --device cpu --inputs in.npz --output out.npz --placement")
    assert status == 0 and f"2 on {backend} (cpu)" in text and "product" in text and "made up" not in text
    with np.load("out.npz") as outputs:
        np.testing.assert_allclose(outputs["y"], np.maximum(noise(3, 4) @ noise(4, 40), 0), atol=1e-5)


def test_made_up_inputs_are_announced(command):
    status, text = command("run m.onnx --device cpu --dim batch=5")
    assert status == 0 and "made up: x [5, 4]" in text


def test_a_total_length_follows_its_parts(command):
    shapes = {"past": [1, "past"], "new": [1, "seq"], "mask": [1, "total"]}
    nodes = [
        helper.make_node("Concat", ["past", "new"], ["all"], axis=1),
        helper.make_node("Mul", ["all", "mask"], ["y"]),
    ]
    save_model("decoder.onnx", nodes, shapes, {"y": [1, "total"]})
    status, text = command("run decoder.onnx --device cpu --dim past=7 --dim seq=2")
    assert status == 0 and "mask [1, 9]" in text


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "COMMAND"),
        ("run missing.onnx", "missing.onnx"),
        ("run in.npz", "in.npz"),
        ("run m.onnx --inputs m.onnx", "not an .npz"),
        ("run m.onnx --inputs missing.npz", "missing.npz"),
        ("run m.onnx --inputs in.npz --dim batch=2", "must have the shape"),
        ("run m.onnx --dim bach=2", "bach"),
        ("run m.onnx --dim batch", "NAME=N"),
        ("run m.onnx --backend cuda", "must be one of"),
        ("run m.onnx --backend-option colour=1", "colour"),
        ("run m.onnx --threads 0", "threads"),
        ("run m.onnx --output nowhere/out.npz", "no folder"),
        ("export m.onnx m.pt", ".tflite"),
        ("export m.onnx m.tflite --backend tflite", "unrecognized"),
        ("export m.onnx m.mlpackage --sizes batch=0..4", "from 1 up"),
        ("export m.onnx m.tflite --mean 0.5", "--image"),
        ("export m.onnx m.tflite --image x", "rank 4"),
        ("bench m.onnx --runs 0", "runs"),
        ("bench", "--suite"),
        ("bench m.onnx --suite", "takes no MODEL"),
        ("bench m.onnx m.onnx --dim bach=2", "bach"),
    ],
)
def test_bad_usage(command, line, message):
    status, text = command(line)
    assert status == 2 and message in text and "Traceback" not in text


def test_a_missing_device_is_a_failed_run(command):
    status, text = command("run m.onnx --backend reference --device npu --no-fallback")
    assert status == 1 and "no NPU" in text


def test_export(command):
    assert command("export m.onnx fixed.onnx --dim batch=2")[0] == 0
    assert "x [2, 4]" in command("run fixed.onnx --device cpu")[1]


def test_info(command):
    status, text = command("info --json info.json")
    assert status == 0 and "has not yet run on Apple hardware" in text
    assert {"name": "reference", "available": True}.items() <= saved("info.json")["backends"][4].items()


def test_info_notices_two_distributions_of_onnx_runtime():
    (note,) = info._clashes({"onnxruntime": "1.32", "onnxruntime-directml": "1.24"})
    assert "pip uninstall -y onnxruntime onnxruntime-directml\n  pip install onnxruntime-directml" in note


def test_bench(command, backend):
    status, text = command(f"bench m.onnx --backend {backend} --device cpu --runs 5 --json b.json")
    (result,) = saved("b.json")["results"]
    assert status == 0 and "p95" in text and (result["backend"], result["runs"]) == (backend, 5)
    assert 0 < result["median"] <= result["p95"] and result["error"] < 1e-5 and result["fallback_share"] == 0


def test_bench_measures_the_error_over_examples(command):
    Path("examples").mkdir()
    for name, x in (("a", np.zeros((2, 4))), ("b", noise(5, 4))):
        np.save(f"examples/{name}.npy", x)
    line = "bench m.onnx m.onnx --backend reference --precision exact --precision float16 --runs 1 --examples examples"
    assert command(f"{line} --json b.json")[0] == 0 and command(f"{line} --json examples/a.npy")[0] == 2
    exact, half, *others = saved("b.json")["results"]
    assert exact["accuracy"] == half["error"] == 0 < half["accuracy"] and others[0]["model"] != exact["model"]


def test_bench_draws(command):
    pytest.importorskip("matplotlib")
    assert command("bench m.onnx --backend reference --runs 3 --plot b.png")[0] == 0
    assert Path("b.png").read_bytes().startswith(b"\x89PNG")


def test_bench_fails_for_a_named_backend_that_cannot_run(command):
    status, text = command("bench m.onnx --backend reference --device npu --no-fallback")
    assert status == 1 and "did not run" in text


def test_cache(command, tmp_path):
    assert "0 entries" in command("cache")[1]
    command("run m.onnx --device cpu")
    (mine := next(tmp_path.glob("*/cache")) / "mine.txt").write_text("kept")
    _, _, *rows, _, total = command("cache")[1].splitlines()
    assert {row.split()[0] for row in rows} == {"m.onnx"} and total.startswith(f"{len(rows)} entries")
    assert "0 entries" in command("cache clear")[1] and mine.exists()


def test_a_console_that_lacks_a_labels_characters(command, monkeypatch):
    save_model("odd.onnx", [helper.make_node("Relu", ["x"], ["y"], "层\n\x1b[31m")], {"x": [1]}, {"y": [1]})
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(console := io.BytesIO(), "cp1252", write_through=True))
    assert main(["run", "odd.onnx", "--device", "cpu", "--placement"]) == 0
    assert rb"\u5c42\n\x1b[31m" in console.getvalue()


def test_as_a_program_it_says_one_plain_thing(tmp_path):
    done = subprocess.run([sys.executable, "-m", "webnn_native", "run", "no.onnx"], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
