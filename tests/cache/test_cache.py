import errno
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import webnn_native as webnn
from webnn_native.cache import store
from webnn_native.cache.store import Store

from ..helpers import build, in_new_process, needs, noise

SHAPE = (1024, 1100)  # Large enough for XNNPACK's packed weights to get a file.


@pytest.fixture(params=["onnxruntime", "tflite"])
def compiler(request):
    needs(request.param)
    return request.param


@pytest.fixture
def writes(monkeypatch):
    """The names of the entries that get written."""
    names, add = [], Store.add
    monkeypatch.setattr(Store, "add", lambda self, name, write: names.append(name) or add(self, name, write))
    return names


def check(backend, folder, weight):
    with needs(backend, cache_dir=folder) as context:
        graph, feeds = build(context, lambda b, x: x @ weight, noise(2, len(weight)))
        np.testing.assert_allclose(context.compute(graph, feeds)["y"], feeds["x0"] @ weight, atol=1e-3)


def test_a_second_process_compiles_nothing_until_a_weight_changes(compiler, tmp_path):
    code = """
        import sys, numpy as np, webnn_native as webnn
        from webnn_native.cache.store import Store
        add, written = Store.add, []
        Store.add = lambda *arguments: written.append(1) or add(*arguments)
        context = webnn.create_context(backend=sys.argv[1], device="cpu", cache_dir=sys.argv[2])
        b = webnn.MLGraphBuilder(context)
        weight = b.constant(webnn.ExternalData(sys.argv[3], [1024, 1100], "float32"))
        y = context.compute(b.build({"y": b.input("x", [1, 1024]) @ weight}), {"x": np.ones((1, 1024))})["y"]
        print(bool(written), y.max())
    """
    weight, arguments = np.ones(SHAPE, np.float32), (compiler, tmp_path / "cache", tmp_path / "w.bin")
    weight.tofile(tmp_path / "w.bin")
    assert [in_new_process(code, *arguments).strip() for _ in range(2)] == ["True 1024.0", "False 1024.0"]
    weight[700, 333] = 5
    weight.tofile(tmp_path / "w.bin")
    assert in_new_process(code, *arguments).strip() == "True 1028.0"


@pytest.mark.parametrize("damage", ["flip", "cut", "delete"])
def test_a_damaged_entry_is_rebuilt(compiler, tmp_path, writes, damage):
    check(compiler, tmp_path, noise(*SHAPE))
    for file in [file for file in tmp_path.rglob("*") if file.is_file()]:
        data = bytearray(file.read_bytes())
        data[len(data) // 2] ^= 0x40
        file.unlink()
        if damage != "delete":
            file.write_bytes(data if damage == "flip" else data[: len(data) // 2])
        writes.clear()
        check(compiler, tmp_path, noise(*SHAPE))
        assert len(writes) == 1


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("cached", [False, True])
def test_folders_outside_ascii(compiler, tmp_path, monkeypatch, cached):
    (folder := tmp_path / "Zoë 模型").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(folder))
    check(compiler, folder if cached else None, noise(*SHAPE))
    assert bool(Store(folder).entries()) is cached


def test_builders_may_race_for_one_entry(compiler, tmp_path):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: check(compiler, tmp_path, noise(*SHAPE)), range(4)))
    kinds = [entry.kind for entry in Store(tmp_path).entries()]
    assert kinds and len(kinds) == len(set(kinds)) and "unfinished" not in kinds


def test_the_size_is_bounded(compiler, tmp_path, monkeypatch, writes):
    monkeypatch.setenv(store.LIMIT_VARIABLE, "20")
    for seed in range(5):
        check(compiler, tmp_path, noise(*SHAPE, seed=seed))
        assert sum(entry.size for entry in Store(tmp_path).entries()) <= 20 << 20
    writes.clear()
    check(compiler, tmp_path, noise(*SHAPE, seed=4))
    assert not writes


def test_a_full_disk_costs_only_the_cache(compiler, tmp_path, monkeypatch):
    def full(folder, name):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(store, "_manifest", full)
    with pytest.warns(UserWarning, match="without the cache.*No space"):
        check(compiler, tmp_path, noise(*SHAPE))
    assert not [file for file in tmp_path.rglob("*") if file.is_file()]


def test_a_cache_dir_that_is_a_file(compiler, tmp_path):
    (tmp_path / "file").write_text("mine")
    with pytest.warns(UserWarning, match="without the cache"):
        check(compiler, tmp_path / "file", noise(8, 8))
    assert (tmp_path / "file").read_text() == "mine"


@pytest.mark.parametrize(("takes_names", "kind"), [(True, "tflite"), (False, "xnnpack")])
def test_shapes_share_one_copy_of_the_weights(tmp_path, takes_names, kind):
    context, weight = needs("tflite", cache_dir=tmp_path), noise(*SHAPE)
    context._candidates.first.takes_dynamic_dimensions = takes_names
    builder = webnn.MLGraphBuilder(context)
    graph = builder.build({"y": builder.input("x", ["rows", 1024]) @ weight + noise(1100)})
    for rows in (1, 7, 64, 1):
        x = noise(rows, 1024)
        np.testing.assert_allclose(context.compute(graph, {"x": x})["y"], x @ weight + noise(1100), atol=1e-3)
    assert [entry.kind for entry in Store(tmp_path).entries()] == [kind]


def test_nothing_lasting_is_written_without_a_cache_dir(compiler, writes):
    check(compiler, None, noise(*SHAPE))
    assert not writes
