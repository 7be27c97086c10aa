"""Other users can neither read the cache nor put anything into it."""

import os
import stat
import sys

import pytest

from webnn_native.cache.store import Store

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="Windows has no modes")
as_root = pytest.mark.skipif(sys.platform == "win32" or os.geteuid() != 0, reason="only root can give a file away")
OTHER_USER = 12345


def add(store, name="model-1"):
    return store.add(name, lambda folder: (folder / "weights").write_text("secret"))


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize("umask", [0, 0o022])
def test_entries_are_private_whatever_the_umask(tmp_path, umask):
    tmp_path.chmod(0o755)
    before = os.umask(umask)
    try:
        entry = add(store := Store(tmp_path))
    finally:
        os.umask(before)
    assert [mode(path) for path in (tmp_path, store.root, entry, entry / "weights")] == [0o755, 0o700, 0o700, 0o400]
    assert store.find("model-1") == entry


@pytest.mark.parametrize("use", [add, Store.entries, lambda store: store.find("model-2")])
def test_an_open_folder_is_closed_at_its_first_use(tmp_path, use):
    (store := Store(tmp_path)).root.mkdir()
    store.root.chmod(0o777)
    use(store)
    assert mode(store.root) == 0o700


def linked(entry):
    (entry / "weights").symlink_to((entry / "weights").rename(entry.parent.parent / "elsewhere"))


@pytest.mark.parametrize(
    "expose",
    [
        lambda entry: entry.chmod(0o777),
        lambda entry: (entry / "weights").chmod(0o664),
        linked,
        pytest.param(lambda entry: os.chown(entry / "weights", OTHER_USER, -1), marks=as_root),
    ],
)
def test_an_entry_that_others_could_have_written_is_dropped(tmp_path, expose):
    expose(entry := add(store := Store(tmp_path)))
    assert store.find("model-1") is None and not entry.exists()


def test_an_entry_under_another_name_is_dropped(tmp_path):
    add(store := Store(tmp_path)).rename(store.root / "model-2")
    assert store.find("model-2") is None


@as_root
def test_users_of_one_cache_dir_each_have_a_folder(tmp_path):
    entry = add(theirs := Store(tmp_path))
    os.chown(theirs.root, OTHER_USER, -1)
    ours = Store(tmp_path)
    assert ours.find("model-1") is None and add(ours).parent != theirs.root and entry.exists()
    os.chown(ours.root, OTHER_USER, -1)
    assert ours.find("model-1") is None and not ours.entries()
    with pytest.raises(PermissionError, match="private"):
        add(ours, "model-2")
