"""`load`: from a path, from memory, and from a hub that the test serves itself."""

import hashlib
import http.server
import json
import threading
import urllib.parse

import huggingface_hub.utils
import numpy as np
import onnx
import pytest

import webnn_native as webnn

from .helpers import noise, require_installed, save_small_model

X = noise(2, 4)
Y = np.maximum(X @ noise(4, 40), 0)
COMMITS = {"main": "a" * 40, "refs/pr/1": "b" * 40}


@pytest.fixture
def path(tmp_path):
    save_small_model(tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


def answer(source, **options):
    (y,) = webnn.load(source, webnn.create_context(backend="reference"), **options).run({"x": X}).values()
    return y


@pytest.mark.parametrize("form", [str, onnx.load, *(lambda p, k=k: k(p.read_bytes()) for k in (bytes, bytearray))])
def test_each_form_of_an_onnx_model(path, form):
    np.testing.assert_allclose(answer(form(path)), Y, atol=1e-5)
    np.testing.assert_allclose(answer(form(path), dims={"batch": 2}, outputs=["h"]), X @ noise(4, 40), atol=1e-5)


def test_a_tflite_model_goes_by_its_content(path):
    require_installed("tflite")
    exported = path.with_suffix(".tflite")
    webnn.load(path, webnn.create_context(backend="reference")).build({"batch": 2}).export(exported)
    for source in (exported.read_bytes(), exported.rename(path.with_suffix(".bin"))):
        np.testing.assert_allclose(answer(source), Y, atol=1e-5)


@pytest.mark.parametrize(
    ("source", "kind", "message"),
    [
        (7, TypeError, "got int"),
        (b"", webnn.OperationError, "empty"),
        (b"PK\x03\x04....", webnn.OperationError, "ZIP"),
        ("missing.tflite", webnn.OperationError, "missing.tflite"),
        ("hf://minilm", TypeError, "OWNER/REPO"),
        ("hf://a/b/../../c.onnx", TypeError, "OWNER/REPO"),
    ],
)
def test_what_is_not_a_model(source, kind, message):
    with pytest.raises(kind, match=message):
        answer(source)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The files of `owner/repo` by commit, served to the real client as the hub's API serves them."""
    files = {commit: {} for commit in COMMITS.values()}

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            route = urllib.parse.urlsplit(self.path).path.removeprefix("/api/models").removeprefix("/owner/repo/")
            action, revision, name = map(urllib.parse.unquote, [*route.split("/", 2), "", ""][:3])
            commit = COMMITS.get(revision, revision)
            listing = [{"type": "file", "path": file, "size": 1, "oid": "0"} for file in files.get(commit, ())]
            body = json.dumps(listing).encode() if action == "tree" else files.get(commit, {}).get(name)
            self.send_response(404 if body is None else 200)
            self.send_header("X-Repo-Commit", commit)
            self.send_header("ETag", hashlib.sha256(body or b"").hexdigest())
            self.send_header("Content-Length", str(len(body or b"")))
            self.end_headers()
            self.wfile.write(body if body and self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *arguments):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", endpoint)
        constants = {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in constants.items():
            monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
            monkeypatch.setattr(f"huggingface_hub.file_download.{name}", value, raising=False)  # 0.x has copies.
        forget_connections()
        yield {revision: files[commit] for revision, commit in COMMITS.items()}
        server.shutdown()


def go_offline(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    forget_connections()


def forget_connections():
    """Before 1.0, the hub's client decides whether it is offline when it makes one."""
    getattr(huggingface_hub.utils, "reset_sessions", lambda: None)()


def test_the_hubs_usual_model_with_its_data_and_then_offline(hub, path, monkeypatch):
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="weights", size_threshold=0)
    hub["main"] |= {f"onnx/{file.name}": file.read_bytes() for file in (path, path.with_name("weights"))}
    hub["main"]["onnx/model_q4.onnx"] = b"another"
    np.testing.assert_allclose(answer("hf://owner/repo"), Y, atol=1e-5)
    go_offline(monkeypatch)
    for name in ("hf://owner/repo", "hf://owner/repo@main/onnx/model.onnx", "hf://models/owner/repo"):
        np.testing.assert_allclose(answer(name), Y, atol=1e-5)
    with pytest.raises(webnn.OperationError, match=r"cannot download hf://owner/repo/onnx/model_q4\.onnx"):
        answer("hf://owner/repo/onnx/model_q4.onnx")


def test_choosing_among_a_repositorys_models(hub, path, monkeypatch):
    with pytest.raises(webnn.OperationError, match=r"no \.onnx or \.tflite file"):
        answer("hf://owner/repo")
    hub["main"] |= {"model_q4.onnx": path.read_bytes(), "b.tflite": b"another"}
    hub["refs/pr/1"] |= {"only one.onnx": path.read_bytes(), "README.md": b"text"}
    with pytest.raises(webnn.OperationError, match=r"\['b.tflite', 'model_q4.onnx'\].*hf://owner/repo/b.tflite"):
        answer("hf://owner/repo")
    for name in ("hf://owner/repo@refs/pr/1", "hf://owner/repo/model_q4.onnx"):
        np.testing.assert_allclose(answer(name), Y, atol=1e-5)
    go_offline(monkeypatch)
    np.testing.assert_allclose(answer("hf://owner/repo@refs%2Fpr%2F1"), Y, atol=1e-5)
    with pytest.raises(webnn.OperationError, match=r"cannot be reached.*model_q4"):
        answer("hf://owner/repo")
