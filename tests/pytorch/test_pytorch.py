"""Both ways in from PyTorch, against its eager answer. Each export takes a second or so, so they are few."""

import copy
import importlib
import pickle
import tomllib
from pathlib import Path

import numpy as np
import pytest

import webnn_native as webnn
from webnn_native import load_torch

torch = pytest.importorskip("torch")
pytest.importorskip("onnxscript")
nn = torch.nn


def transformer():
    return nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval(), torch.randn(2, 5, 16)


def convolutional():
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.MaxPool2d(2), nn.Flatten()
    network = nn.Sequential(*layers, nn.Linear(36, 5))
    network(torch.randn(4, 3, 8, 8))  # Gives the normalisation statistics of its own.
    return network.eval(), torch.randn(2, 3, 8, 8)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def exports(monkeypatch):
    """The models that `torch.compile` has exported."""
    made = []
    module = importlib.import_module("webnn_native.pytorch.backend")
    monkeypatch.setattr(module, "load_torch", lambda *a, **k: made.append(load_torch(*a, **k)) or made[-1])
    torch.compiler.reset()
    return made


def compiled(function, **arguments):
    """Through the entry point that the project declares, whether or not this checkout is the one that is installed."""
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    module, _, name = project["entry-points"]["torch_dynamo_backends"]["webnn"].partition(":")
    backend = getattr(importlib.import_module(module), name)
    return torch.compile(function, backend=backend, **{"options": {"device": "cpu", "threads": 1}, **arguments})


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("make", [transformer, convolutional])
def test_load_torch(make, capfd):
    module, x = make()
    context = webnn.create_context(device="cpu", fallback=False)
    model = load_torch(module, (x,), context, dynamic_shapes=({0: "batch"},))
    ((name, found),) = model.inputs.items()
    assert found.shape == ("batch", *x.shape[1:])
    for batch in (x[:1], torch.cat([x, -x])):
        (y,) = pickle.loads(pickle.dumps(model)).run({name: batch}).values()
        np.testing.assert_allclose(y, module(batch).detach().numpy(), atol=1e-4)
    assert capfd.readouterr() == ("", "")


@pytest.mark.filterwarnings("ignore:.*training mode")
def test_what_load_torch_refuses():
    with pytest.raises(TypeError, match=r"such as \(x,\)"):
        load_torch(nn.ReLU(), torch.ones(2))
    with pytest.raises(webnn.NotSupportedError, match=r"running_mean.*eval\(\)"):
        load_torch(nn.BatchNorm1d(2), (torch.randn(3, 2),))
    with pytest.raises(webnn.NotSupportedError, match="cannot export Linear"):
        load_torch(nn.Linear(3, 2).eval(), (torch.ones(2),))


@pytest.mark.parametrize("make", [transformer, convolutional])
def test_compile_freezes_the_weights_and_follows_the_batch(make, exports):
    module, x = make()
    fast = compiled(module, dynamic=True, options={"backend": "reference"})
    with torch.inference_mode():
        for batch in (torch.cat([x, -x, x])[:n].clone() for n in (4, 6, 2)):
            assert_close(fast(batch), module(batch))
    (model,) = exports
    assert len(model.inputs) == 1 and {found.backend for found in model.placement} <= {"reference", None}


def test_compile_follows_changed_weights(exports):
    first, x = nn.Linear(40, 30), torch.randn(2, 40)
    second = copy.deepcopy(first)
    with torch.no_grad():
        for change in (lambda: None, lambda: first.bias[7].add_(1), lambda: first.weight.data.mul_(2)):
            change()
            for module in (first, second):
                assert_close(compiled(module)(x), module(x))
    assert len(exports) == 4


def test_compile_across_graph_breaks_with_numbers_and_writes(exports):
    def function(x, total, factor):
        total += x.sum()
        if total > 0:
            return x * factor, x.shape[0]
        return -x, 0

    fast = compiled(function)
    ours, theirs = torch.zeros(()), torch.zeros(())
    for rows, factor in ((2, 0.5), (3, 1.5), (4, 2.5)):
        x = torch.rand(rows, 3)
        assert_close(fast(x, ours, factor), function(x, theirs, factor))
        assert_close(ours, theirs)


def test_compile_refuses_gradients(exports):
    module, x = nn.Linear(4, 3), torch.randn(2, 4)
    y = compiled(module)(x)
    assert_close(y, module(x))
    with pytest.raises(webnn.NotSupportedError, match="no gradients"):
        y.sum().backward()
    with pytest.raises(webnn.NotSupportedError, match="no gradients"):
        compiled(module)(x.requires_grad_())


@pytest.mark.filterwarnings("ignore:.*mask")
def test_the_fused_kernels_of_inference_in_plain_operators():
    from webnn_native.pytorch.fast_paths import expand_fast_paths

    def plain(graph, _):
        assert "torch._native_multi" in graph.code or "torch._transformer_encoder" in graph.code
        expand_fast_paths(graph)
        assert "torch._native_multi" not in graph.code and "torch._transformer_encoder" not in graph.code
        return graph

    x, causal, padding = torch.randn(2, 5, 16), torch.ones(5, 5).triu(1).bool(), torch.arange(10).view(2, 5) > 7
    layer = nn.TransformerEncoderLayer(16, 2, 32, activation="gelu", batch_first=True, norm_first=True).eval()

    def fused(x):
        found = layer.self_attn
        weights = found.in_proj_weight, found.in_proj_bias, found.out_proj.weight, found.out_proj.bias
        return torch._native_multi_head_attention(x, x, x, 16, 2, *weights, padding, True, True, 1)

    with torch.no_grad():
        for masks in ((causal, None), (None, padding), (causal, padding)):
            assert_close(torch.compile(layer, backend=plain)(x, *masks), layer(x, *masks))
        assert_close(torch.compile(fused, backend=plain)(x), fused(x))
