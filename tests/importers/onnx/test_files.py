"""Files as they really arrive: damaged, of another format, split in two, or in a Hugging Face cache."""

import io
import os
import pickle
import subprocess
import sys

import numpy as np
import onnx
import pytest

import webnn_native as webnn

from .models import floats, parse, save

TEXT = "g (float[2, 64] x) => (float[2, 64] y) { y = MatMul(x, w) }"
X, W = floats(2, 64), floats(64, 64)
WHOLE = parse(TEXT, w=W).SerializeToString()
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 16384\n"


def npz():
    np.savez(stream := io.BytesIO(), w=W)
    return stream.getvalue()


def with_external_data(folder, location="model.onnx.data", offset=0):
    """Writes the model, and returns it with the bytes that belong at `location`."""
    model = parse(TEXT, w=W)
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], "placeholder", offset, W.nbytes)
    model.graph.initializer[0].external_data[0].value = location
    model.graph.initializer[0].ClearField("raw_data")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx", bytes(offset) + W.tobytes()


def assert_runs(model):
    np.testing.assert_allclose(model.run({"x": X})["y"], X @ W, atol=1e-4)


def link(path, target):
    try:
        path.symlink_to(target)
        path.lstat()  # Wine reports success, and makes none.
    except OSError as error:
        pytest.skip(f"no symbolic links here: {error}")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (WHOLE[: len(WHOLE) // 2], "cut short"),
        (WHOLE[:2], "cut short"),
        (LFS_POINTER, "Git LFS pointer"),
        (npz(), "ZIP archive"),
        (pickle.dumps({"w": 1}, 2), "pickle"),
        (pickle.dumps({"w": 1}, 4), "pickle"),
        (b"\x1c\0\0\0TFL3" + bytes(40), "TFLite"),
        (b"\x02" + bytes(7) + b"{}", "safetensors"),
        (b"<!doctype html>", "web page"),
        (b"\x89PNG\r\n\x1a\n" + bytes(99), "not an ONNX model"),
        (b"just some words\n", "not an ONNX model"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_with_the_cause(reference, tmp_path, content, cause):
    (tmp_path / "bad.onnx").write_bytes(content)
    with pytest.raises(webnn.OperationError, match=rf"bad\.onnx: .*{cause}"):
        webnn.load_onnx(tmp_path / "bad.onnx", reference)


def test_a_missing_file_and_a_folder(reference, tmp_path):
    with pytest.raises(webnn.OperationError, match=r"gone\.onnx: (No such file|The system cannot find|File not found)"):
        webnn.load_onnx(tmp_path / "gone.onnx", reference)
    with pytest.raises(webnn.OperationError, match="it is a folder"):
        webnn.load_onnx(tmp_path, reference)


def test_a_file_that_is_cut_anywhere_loads_or_says_so(reference, tmp_path):
    content = parse("g (float[2] x) => (float[2] y) { y = Add(x, w) }", w=floats(2)).SerializeToString()
    loaded = 0
    for length in range(len(content)):
        (path := tmp_path / f"{length}.onnx").write_bytes(content[:length])
        try:
            loaded += bool(webnn.load_onnx(path, reference))
        except webnn.OperationError as error:
            assert path.name in str(error)
    assert loaded == 2  # Only the two domains that nothing uses can be spared.


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("g (float[2] x) => (float[2] y) { y = Add(x, nothing) }", "nothing computes its inputs"),
        ("g (float[2] x) => (float[2] y) { z = Relu(x) }", "nothing computes its outputs"),
        ("g (float[2] x) => (float[2] y) { y = Add(x, z) z = Relu(y) }", "cycle"),
        ("g (float[2] x) => (float[2] y) { y = Add(x) }", "Add node 'y' is invalid"),
        ("g (float[2] x) => (float[2] y) { y = Softmax<axis=3>(x) }", "axes must be"),
        ('g (float[2] x) => (float[2] y) { y = Softmax<axis="last">(x) }', "Softmax node 'y' is invalid"),
        ("g (float[2] x, float[3] z) => (float[2] y) { y = Add(x, z) }", r"add \[y\].*do not broadcast"),
    ],
)
def test_an_invalid_model(reference, tmp_path, text, cause):
    with pytest.raises(webnn.OperationError, match=rf"model\.onnx.*{cause}"):
        webnn.load_onnx(save(tmp_path, text), reference)


def test_a_weight_of_the_wrong_length(reference, tmp_path):
    model = parse(TEXT, w=W)
    model.graph.initializer[0].raw_data = bytes(12)
    onnx.save(model, tmp_path / "model.onnx")
    with pytest.raises(webnn.OperationError, match="'w' has 12 bytes"):
        webnn.load_onnx(tmp_path / "model.onnx", reference)


def test_an_opset_that_is_too_old(reference, tmp_path):
    with pytest.raises(webnn.NotSupportedError, match=r"opset 6.*version_converter"):
        webnn.load_onnx(save(tmp_path, TEXT, 6, w=W), reference)


@pytest.mark.parametrize(("location", "offset"), [("w.bin", 0), ("./parts/w ä.bin", 4096), ("parts\\w ä.bin", 3)])
def test_external_data(context, tmp_path, monkeypatch, location, offset):
    path, data = with_external_data(tmp_path / "modèle", location, offset)
    target = path.parent / location.replace("\\", "/")
    target.parent.mkdir(exist_ok=True)
    target.write_bytes(data)
    monkeypatch.chdir(path.parent)
    model = webnn.load_onnx(path.name, context)
    monkeypatch.chdir(tmp_path)
    assert_runs(model)


@pytest.mark.parametrize(
    ("content", "cause"),
    [(None, "is missing"), (W.tobytes()[:-1], "too short"), (LFS_POINTER, "Git LFS pointer")],
    ids=["missing", "short", "pointer"],
)
def test_a_bad_data_file(reference, tmp_path, content, cause):
    path, _ = with_external_data(tmp_path)
    if content is not None:
        (tmp_path / "model.onnx.data").write_bytes(content)
    with pytest.raises(webnn.OperationError, match=rf"model\.onnx\.data.*{cause}"):
        webnn.load_onnx(path, reference)


@pytest.mark.parametrize("way", ["../w.bin", "parts/../../w.bin", "..\\w.bin", "absolute", "link"])
def test_data_outside_the_models_folder_is_refused(reference, tmp_path, way):
    path, data = with_external_data(tmp_path / "inside", str(tmp_path / "w.bin") if way == "absolute" else way)
    (tmp_path / "w.bin").write_bytes(data)
    if way == "link":
        link(path.parent / "link", tmp_path / "w.bin")
    with pytest.raises(webnn.OperationError, match="outside the model's folder"):
        webnn.load_onnx(path, reference)


@pytest.mark.parametrize("model_is_a_link", [True, False])
def test_the_links_of_a_hugging_face_cache(context, tmp_path, model_is_a_link):
    repository = tmp_path / "models--some--model"
    path, data = with_external_data(repository / "snapshots" / "abc" / "onnx")
    (repository / "blobs").mkdir()
    (repository / "blobs" / "2222").write_bytes(data)
    link(path.with_name("model.onnx.data"), os.path.relpath(repository / "blobs" / "2222", path.parent))
    if model_is_a_link:
        link(path, os.path.relpath(path.rename(repository / "blobs" / "1111"), path.parent))
    assert_runs(webnn.load_onnx(path, context))


def in_the_shared_store(cache, location="model.onnx.data"):
    """As a Xet download leaves a model: each file links to a blob, which links into a store for all repositories."""
    repository, store = cache / "models--some--model", cache / "blobs"
    path, data = with_external_data(repository / "snapshots" / "abc", location)
    for file, name, content in ((path, "1111", path.read_bytes()), (path.with_name("model.onnx.data"), "2222", data)):
        stored, blob = store / name[:2] / name, repository / "blobs" / name
        for folder in (stored.parent, blob.parent):
            folder.mkdir(parents=True, exist_ok=True)
        stored.write_bytes(content)
        file.unlink(missing_ok=True)
        link(blob, os.path.relpath(stored, blob.parent))
        link(file, os.path.relpath(blob, file.parent))
    (store / ".huggingface-shared-blobs").write_text("1\n")
    return path


def test_the_hubs_shared_store(context, tmp_path):
    assert_runs(webnn.load_onnx(in_the_shared_store(tmp_path), context))


@pytest.mark.parametrize("way", ["climbing", "unmarked", "link out"])
def test_the_shared_store_is_no_way_to_other_files(reference, tmp_path, way):
    path = in_the_shared_store(tmp_path, "../../../blobs/22/2222" if way == "climbing" else "model.onnx.data")
    if way == "unmarked":
        (tmp_path / "blobs" / ".huggingface-shared-blobs").unlink()
    elif way == "link out":
        link(stored := tmp_path / "blobs" / "22" / "2222", stored.rename(tmp_path / "token"))
    with pytest.raises(webnn.OperationError, match="outside the model's folder"):
        webnn.load_onnx(path, reference)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows keeps a mapped file")
def test_a_loaded_model_outlives_its_files(context, tmp_path):
    path, data = with_external_data(tmp_path)
    (tmp_path / "model.onnx.data").write_bytes(data)
    model = webnn.load_onnx(path, context)
    for file in list(tmp_path.iterdir()):
        file.unlink()
    assert_runs(model)


HUGE_CONSTANTS = """
import resource, sys
import webnn_native as webnn
resource.setrlimit(resource.RLIMIT_DATA, (4 << 30, 4 << 30))
context = webnn.create_context(backend=sys.argv[1], device="cpu", threads=1)
for path in sys.argv[2:]:
    try:
        print(webnn.load_onnx(path, context).run({"x": [1.0]})["y"].shape)
    except webnn.WebNNError as error:
        print(type(error).__name__)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it limits memory as Linux does")
def test_a_constant_of_many_gigabytes_gives_an_answer_or_an_error(backend, tmp_path):
    makers = [
        ("c = ConstantOfShape(a)", {"a": [1 << 20, 1 << 20]}),
        ("c = ConstantOfShape(a)", {"a": [40_000, 50_000]}),
        ("c = Expand(a, b)", {"a": np.float32([1]), "b": [2_000_000_000]}),
        ("c = Tile(a, b)", {"a": np.float32([1, 2]), "b": [1_000_000_000]}),
        ("c = Range(a, b, d)", {"a": np.float32(0), "b": np.float32(2e9), "d": np.float32(1)}),
        ('c = Pad<mode="wrap">(a, b)', {"a": np.float32([1, 2]), "b": [0, 2_000_000_000]}),
        ("c = Resize(a, , b)", {"a": np.float32([1, 2]), "b": np.float32([1e9])}),
    ]
    paths = []
    for index, (maker, weights) in enumerate(makers):
        (folder := tmp_path / str(index)).mkdir()
        text = f"g (float[1] x) => (float[1] y) {{ {maker} s = ReduceMax<keepdims=0>(c) y = Add(x, s) }}"
        paths.append(save(folder, text, **weights))
    command = [sys.executable, "-c", HUGE_CONSTANTS, backend, *paths]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"OPENBLAS_NUM_THREADS": "1"})
    assert done.returncode == 0, done.stderr
    assert len(done.stdout.split()) == len(makers)
    assert set(done.stdout.split()) <= {"(1,)", "NotSupportedError", "OperationError"}
