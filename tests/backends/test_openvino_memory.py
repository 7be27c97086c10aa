import weakref

from webnn_native.backends.openvino import library
from webnn_native.backends.openvino.request import Request

from ..helpers import build, in_new_process, needs, noise, require_installed


def test_memory_levels_off_over_many_shapes():
    """In a new process, since oneDNN takes the size of its cache only once."""
    require_installed("openvino")
    code = """
        import os, numpy as np, psutil, webnn_native as webnn
        environment = dict(os.environ)
        context = webnn.create_context(backend="openvino", device="cpu", threads=1)
        b = webnn.MLGraphBuilder(context)
        graph = b.build({"y": b.relu(b.input("x", ["n", 64]) @ np.ones((64, 64), np.float32))})
        used = []
        for sizes in (range(600, 450, -1), range(1, 450)):
            for n in sizes:
                assert (context.compute(graph, {"x": np.ones((n, 64))})["y"] == 64).all()
            used.append(psutil.Process().memory_info().rss)
        assert os.environ.get("ONEDNN_PRIMITIVE_CACHE_CAPACITY") == environment.get("ONEDNN_PRIMITIVE_CACHE_CAPACITY")
        print(used[1] - used[0] >> 20)"""
    assert int(in_new_process(code)) < 20


def test_the_weights_that_were_lent_outlive_the_export_to_the_cache(tmp_path, monkeypatch):
    require_installed("openvino")
    requests, alive = weakref.WeakSet(), []
    start, export = Request.__init__, library.import_runtime().CompiledModel.export_model
    monkeypatch.setattr(Request, "__init__", lambda request, *rest: requests.add(request) or start(request, *rest))
    monkeypatch.setattr(
        "openvino.CompiledModel.export_model", lambda model: alive.append(len(requests)) or export(model)
    )
    build(needs("openvino", cache_dir=tmp_path), lambda b, x: x @ b.constant(noise(64, 64)), noise(2, 64))
    assert alive == [1]
