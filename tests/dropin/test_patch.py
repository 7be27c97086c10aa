import importlib
import pickle
import sys

import numpy as np
import pytest

from webnn_native import FallbackWarning, InferenceSession, patch_onnxruntime

from .test_session import CPU, FEED, Y


@pytest.fixture
def import_client(ort, tmp_path, monkeypatch):
    """Imports a library that gets at the class in each of the usual ways."""
    (tmp_path / "client.py").write_text(
        "import onnxruntime\n"
        "from onnxruntime import InferenceSession, InferenceSession as Session\n"
        "saved = onnxruntime.InferenceSession\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    yield lambda: importlib.import_module("client")
    del sys.modules["client"]


def test_names_that_were_imported_before_are_replaced_and_put_back(ort, path, import_client):
    client, baseline = import_client(), ort.InferenceSession
    earlier = baseline(path, providers=CPU)
    with patch_onnxruntime(backend="reference"):
        kinds = ort.InferenceSession, client.InferenceSession, client.Session
        sessions = [kind(path, providers=CPU) for kind in kinds]
        assert client.saved is baseline
        assert all(isinstance(session, client.InferenceSession) for session in (*sessions, earlier))
    assert ort.InferenceSession is client.InferenceSession is client.Session is baseline
    for session in sessions:
        np.testing.assert_array_equal(session.run(["y"], FEED)[0], Y)
        assert isinstance(session, InferenceSession) and session.model.placement[0].backend == "reference"


def test_a_name_that_was_imported_inside_makes_baseline_sessions_afterwards(ort, path, import_client):
    baseline = ort.InferenceSession
    with patch_onnxruntime():
        from onnxruntime import InferenceSession as local

        client = import_client()
    assert client.InferenceSession is client.saved is baseline and type(local(path, providers=CPU)) is baseline


def test_the_patchs_options_win_and_our_backend_gets_the_baseline_class(ort, path):
    (options := ort.SessionOptions()).intra_op_num_threads = 3
    with patch_onnxruntime(backend="reference"):
        with patch_onnxruntime(backend="onnxruntime", device="cpu", threads=1):

            class Subclass(ort.InferenceSession):
                def __init__(self, name):
                    super().__init__(name, options, providers=["CUDAExecutionProvider"], enable_fallback=0)

            inner = Subclass(path)
            np.testing.assert_array_equal(inner.run(["y"], FEED)[0], Y)
        outer = ort.InferenceSession(path, options)
        assert not isinstance(outer, Subclass)
    firsts = [session.model._context._candidates.first for session in (inner, outer)]
    assert [(first.name, first.settings.threads) for first in firsts] == [("onnxruntime", 1), ("reference", 3)]


def test_a_mistake_in_the_options_patches_nothing(ort):
    baseline = ort.InferenceSession
    with pytest.raises(TypeError, match="backend"):
        patch_onnxruntime(backend="cuda")
    assert ort.InferenceSession is baseline


def test_a_subclass_from_before_the_patch_is_ours_only_inside_it(ort, path, tmp_path, monkeypatch):
    (tmp_path / "pickling_client.py").write_text(
        "import onnxruntime\n"
        "class Session(onnxruntime.InferenceSession):\n"
        "    def __init__(self, path):\n"
        "        super().__init__(path, providers=['CPUExecutionProvider'])\n"
        "        self.path = path\n"
        "    def __getstate__(self): return self.path\n"
        "    def __setstate__(self, path): self.__init__(path)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    kind = importlib.import_module("pickling_client").Session
    with patch_onnxruntime(backend="reference"):
        inside = [session := kind(path), pickle.loads(pickle.dumps(session))]
    for session in (*inside, after := kind(path)):
        np.testing.assert_array_equal(session.run(["y"], FEED)[0], Y)
        assert isinstance(session, kind)
    assert [session.model.placement[0].backend for session in inside] == ["reference"] * 2
    assert not isinstance(after, InferenceSession)


def test_a_subclass_from_inside_the_patch_is_baseline_afterwards(ort, path):
    with patch_onnxruntime():
        kind = type("Subclass", (ort.InferenceSession,), {})
    session = kind(path, providers=CPU)
    np.testing.assert_array_equal(session.run(["y"], FEED)[0], Y)
    assert isinstance(session, kind) and session.model is None


def test_any_subclass_may_be_left_to_baseline(ort, path):
    options, zeros = ort.SessionOptions(), ort.OrtValue.ortvalue_from_numpy(np.zeros(4, np.float32))
    options.add_initializer("w", zeros)
    before = type("Before", (ort.InferenceSession,), {})
    with patch_onnxruntime():
        for kind in (before, ort.InferenceSession, type("Inside", (ort.InferenceSession,), {})):
            with pytest.warns(FallbackWarning, match="own engine"):
                session = kind(path, options, CPU)
            np.testing.assert_array_equal(session.run(["y"], FEED)[0], FEED["x"])
            assert isinstance(session, kind) and session.model is None
