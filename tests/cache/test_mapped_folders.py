"""Windows refuses to delete a file that is mapped, and a finaliser runs while its object still maps it."""

import shutil
import tempfile
import weakref

from webnn_native.cache import folders


def test_a_folder_that_could_not_be_removed_is_tried_again(tmp_path, monkeypatch):
    mapped, remove = set(), shutil.rmtree
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(shutil, "rmtree", lambda folder, **options: folder in mapped or remove(folder, **options))

    def load(folder):
        mapped.add(folder)
        model = folders.HeldFolder(folder)
        model.mapping = folders.HeldFolder(folder)  # Like any attribute, it goes only after the model's finaliser.
        weakref.finalize(model.mapping, mapped.remove, folder)
        return model

    for _ in range(3):
        folders.in_temporary_folder(lambda folder: (folder / "model").touch(), load)
        assert len(list(tmp_path.iterdir())) == 1
    folders.remove_released_folders()
    assert not list(tmp_path.iterdir())
