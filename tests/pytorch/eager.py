"""Compares `torch.compile` with eager PyTorch. Each export takes a second or so, so tests make few."""

import importlib
import tomllib
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils._pytree import tree_leaves


def transformer():
    return nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval(), torch.randn(2, 5, 16)


def convolutional():
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.MaxPool2d(2), nn.Flatten()
    network = nn.Sequential(*layers, nn.Linear(36, 5))
    network(torch.randn(4, 3, 8, 8))  # Gives the normalisation statistics of its own.
    return network.eval(), torch.randn(2, 3, 8, 8)


def compiled(function, **arguments):
    """Through the entry point that the project declares, whether or not this checkout is the one that is installed."""
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    module, _, name = project["entry-points"]["torch_dynamo_backends"]["webnn"].partition(":")
    backend = getattr(importlib.import_module(module), name)
    return torch.compile(function, **{"backend": backend, "options": {"device": "cpu", "threads": 1}, **arguments})


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-4, equal_nan=True)


def assert_like_eager(function, *makers, **arguments):
    """For the inputs from each maker: the results, the inputs afterwards, their memory, and the random generator."""
    fast = compiled(function, **arguments)
    for seed, make in enumerate(makers):
        seen = []
        for run in (fast, function):
            torch.manual_seed(seed)
            inputs = make()
            results = run(*inputs)
            after = [given.state() if isinstance(given, nn.Module) else given for given in inputs]
            seen.append(tree_leaves([results, after, torch.rand(3)]))
        assert_close(*seen)
        np.testing.assert_equal(*map(_memory, seen))


def _memory(values):
    """Each tensor's strides and offset, and the first that has its storage. An axis of one element has no stride."""
    tensors = [value for value in values if isinstance(value, torch.Tensor) and value.numel()]
    storages = [tensor.untyped_storage().data_ptr() for tensor in tensors]
    return [
        ([stride for stride, size in zip(t.stride(), t.shape) if size > 1], t.storage_offset(), storages.index(storage))
        for t, storage in zip(tensors, storages)
    ]
