"""What it costs `torch.compile(backend="webnn")` to hash its weights at each call, so that they are never stale.

`load_torch` runs the same module with no check. The modules have random weights and the sizes of well-known ones.
"""

import argparse
import statistics
from typing import Any

import torch
from tabulate import tabulate
from timing import interleave
from torch import nn

import webnn_native as webnn
from webnn_native.pytorch.weights import digest


def encoder() -> nn.Module:
    """MiniLM-L6's layers."""
    return nn.Sequential(*(nn.TransformerEncoderLayer(384, 12, 1536, batch_first=True) for _ in range(6)))


def convolutions() -> nn.Module:
    """ResNet-18's, without the shortcuts."""
    layers, before = [nn.Conv2d(3, 64, 7, 2, 3), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], 64
    for width in (width for width in (64, 128, 256, 512) for _ in range(4)):
        layers += [nn.Conv2d(before, width, 3, width // before, 1), nn.BatchNorm2d(width), nn.ReLU()]
        before = width
    return nn.Sequential(*layers)


CASES = {
    "encoder, 16 tokens": (encoder, (1, 16, 384)),
    "encoder, 8 x 128 tokens": (encoder, (8, 128, 384)),
    "convolutions, one image": (convolutions, (1, 3, 224, 224)),
}


def measure(module: nn.Module, x: torch.Tensor, options: dict[str, Any], rounds: int) -> list[float]:
    torch.compiler.reset()
    compiled = torch.compile(module, backend="webnn", options=options)
    model = webnn.load_torch(module, (x,), webnn.create_context(**options))
    weights = [weight for weight in module.state_dict().values() if weight.is_floating_point()]
    torch.testing.assert_close(compiled(x), module(x), atol=1e-3, rtol=1e-3)
    model.warmup({"input": x})
    runs = {
        "eager": lambda: module(x),
        "compiled": lambda: compiled(x),
        "check": lambda: digest(weights),
        "loaded": lambda: model.run({"input": x}),
    }
    times = interleave(runs, rounds, repeats=3)
    return [sum(weight.nbytes for weight in weights) / 1e6, *(1000 * statistics.median(times[name]) for name in runs)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(args.threads)
    torch.set_grad_enabled(False)
    options = {"backend": args.backend, "threads": args.threads, "fallback": False}
    rows = [
        [name, *measure(make().eval(), torch.randn(shape), options, args.rounds)]
        for name, (make, shape) in CASES.items()
    ]
    headers = ["module", "weights, MB", "eager, ms", "torch.compile, ms", "its check, ms", "load_torch, ms"]
    print(tabulate(rows, headers, floatfmt=".1f"))


if __name__ == "__main__":
    main()
