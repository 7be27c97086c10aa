import pytest

import webnn_native as webnn
from webnn_native.decoding.sequences import Sequences

from . import models


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return models.load(models.save_checkpoint(tmp_path_factory.mktemp("llama")))


@pytest.fixture
def chat(model):
    return webnn.LanguageModel(model)


@pytest.fixture
def folder(tmp_path):
    """The same checkpoint, for a test that changes its files."""
    return models.save_checkpoint(tmp_path / "llama")


@pytest.fixture
def steps(monkeypatch):
    """For each step of the decoder, how many tokens each sequence had in it."""
    found, feed = [], Sequences.feed

    def counting(self, new, **options):
        found.append([len(ids) for ids in new.values()])
        return feed(self, new, **options)

    monkeypatch.setattr(Sequences, "feed", counting)
    return found
