import importlib.util

import pytest

if not all(map(importlib.util.find_spec, ("torch", "onnxscript"))):
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture(autouse=True)
def seeded_inference():
    import torch

    torch.manual_seed(0)
    torch.compiler.reset()
    with torch.no_grad():
        yield


@pytest.fixture
def exports(monkeypatch):
    """The models that `torch.compile` has exported."""
    from webnn_native.pytorch import piece

    made, load_torch = [], piece.load_torch
    monkeypatch.setattr(piece, "load_torch", lambda *a, **k: made.append(load_torch(*a, **k)) or made[-1])
    return made
