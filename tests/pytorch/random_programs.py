"""Seeded random functions with views, writes, layers, state, random numbers, sizes and graph breaks.

`python -m tests.pytorch.random_programs 0 1000` compares those of a range of seeds with eager PyTorch.
"""

import random
import sys
import traceback
import warnings

import torch
from torch import nn

import webnn_native as webnn

from .eager import assert_like_eager

# `a` and `b` are earlier tensors. A line that eager PyTorch refuses for them is dropped.
_VIEWS = [
    "{a}.transpose(0, -1)", "{a}[1:]", "{a}[..., ::2]", "{a}[0]", "{a}[..., -1]", "{a}[None]", "{a}.view(-1)",
    "{a}.reshape(-1)", "{a}.contiguous()", "{a}.flatten(-2)", "{a}.diagonal()", "{a}.chunk(2, -1)[1]", "{a}.detach()",
    "{a}[: -(-{b}.shape[0] // 2)]", "{a}.unbind()[-1]", "{a}.squeeze()", "{a}.unfold(0, 2, 2)", "{a}.float()",
    "{a}.movedim(-1, 0)", "{a}.data", "{a}.as_strided((2,), (1,))", "{a}[None].expand(2, *{a}.shape)",
    "{a}.mT", "{a}.narrow(-1, 1, 2)", "{a}.split(3, -1)[-1]", "{a}.unflatten(-1, (2, -1))", "{a}[:0]", "{a}[-9:-1]",
    "{a}.expand_as({b})", "{a}.view_as({b})", "{a}[:, None]", "{a}.to({b})", "{a}[: {b}.shape[0] - 1]", "net.total",
    "net.cache[: {a}.shape[0]]", "net.linear.weight.T", "{a}.tensor_split(2)[0]", "{a}.permute(2, 0, 1)",
]  # fmt: skip
_VALUES = [
    "{a} + {b}", "{a} * {b}", "{a} * 2", "{a} * 1", "{a}.clone()", "{a}.tanh()", "{a}.relu()", "{a}.sum(0)",
    "{a} @ {b}.transpose(0, -1)", "{a}.softmax(-1)", "torch.cat([{a}, {b}])", "{a}.cumsum(-1)", "{a}.sort().values",
    "{a} / -(-{b}.shape[-1] // 4)", "{a} + (1 - {b}.shape[0]) % 3", "{a} * {b}.shape[0] ** -0.5", "{a}.flip(0)",
    "torch.maximum({a}, {b})", "{a}.tanh().expm1()", "{a}.abs().log1p()", "torch.zeros_like({a})", "{a}.roll(1, 0)",
    "{a} + torch.randn_like({a})", "torch.rand({a}.shape)", "torch.nn.functional.dropout({a})", "{a}.double().float()",
    "{a}[torch.tensor([1, 0])]", "{a}.mean(-1, keepdim=True)", "{a} * scale", "{a} - count", "{a}.repeat(2, 1)",
    "net.linear({a})", "net.norm({a})", "net.conv({a}.mT).mT", "net.batch_norm({a})", "F.gelu({a})", "F.silu({a})",
    "F.pad({a}, (1, -1), value=scale)", "F.normalize({a}, dim=-1)", "F.log_softmax({a}, 0)", "F.softplus({a}, 2, 1)",
    "F.scaled_dot_product_attention({a}[None, None], {b}[None, None], {b}[None, None], is_causal=True)[0, 0]",
    "F.max_pool2d({a}[None], 2, ceil_mode=True)[0]", "F.avg_pool2d({a}[None], 3, 1, 1)[0]", "F.leaky_relu({a}, scale)",
    "F.interpolate({a}[None], scale_factor=2.0, mode='linear')[0]", "torch.einsum('...i,...i->...', {a}, {b})",
    "torch.where({a} > 0.321, {a}, {b})", "torch.where({a} > 0.321, 1, -scale)", "({a} > 0.321) * {b}", "1 - {a}",
    "({a} > 0.321).float().mean(0)", "{a}.masked_fill({b} > 0.321, -torch.inf).softmax(-1)", "{a}[{a} > 0.321]",
    "{a}.amax(-1)", "{a}.max()", "{a}.sum()", "{a}.var(-1)", "{a}.norm(dim=-1)", "{a}.topk(2).values", "{a}.triu(1)",
    "torch.stack([{a}, {b}], -1)", "{a}.clamp(min=-scale)", "{a}.new_full({b}.shape, count)", "{a} ** 2", "{a} + 0",
    "{a} + torch.arange({a}.shape[-1])", "torch.sub({a}, {b}, alpha=count)", "torch.lerp({a}, {b}, 0.25)",
    "{a} * {b}.sum().item()", "torch.from_numpy({a}.numpy() * 2)", "sum(row * 2 for row in {a})", "{a}.sigmoid()",
    "{a} * {b}.stride(-1)", "{a} + {b}.is_contiguous()", "torch.addmm({b}, {a}, net.linear.weight, beta=scale)",
    "torch.cat([{a}[..., 2:], -{a}[..., :2]], -1)", "{a} / ({b}.abs() + 1)", "({a}.abs() + 0.5).rsqrt()",
]  # fmt: skip
_STATEMENTS = [
    "{a}.add_(1)", "{a}.mul_(-0.5)", "{a}.copy_({b}.clone())", "{a}[0] = 3", "{a}[..., 1:] *= 2", "{a}.relu_()",
    "{a}.add_({b} * 2)", "{a}.clamp_(-1, 1)", "{a}.uniform_()", "{a}.normal_()", "{a}[-1].zero_()", "{a}.t_()",
    "{a}.unsqueeze_(0)", "torch.add({b}, 1, out={a}) if {a}.shape == {b}.shape else None", "{a}.data.sub_(2)",
    "{a}[torch.tensor([0])] += 1", "{a}.mul_(scale)", "{a}.bernoulli_(0.5)", "{a}.tril_()",
    "{a}.masked_fill_({b} > 0, 2)", "{a}.cumsum_(0)",
    "{a} += {b}.tanh()", "{a} /= 2", "{a}[{a} < 0.321] = 0", "{a}[:, 0] = {b}[:, -1] * 2", "{a}.fill_(count)",
    "{a}[1:] = {a}[:-1].clone()", "{a}[0], {a}[1] = {a}[1].clone(), {a}[0].clone()", "F.relu({a}, inplace=True)",
    "{a}.index_add_(0, torch.tensor([1, 1]), {b}[:2] * 2)", "{a}.fill_diagonal_(0)", "{a}.squeeze_()",
    "for i in range(2): {a}[i] += i", "{a}.addcmul_({b} * 2, {b} + 1)", "torch._foreach_mul_([{a}, {b}], 0.5)",
    "net.total += {a}.sum(0)", "net.total = net.total * 0.5 + {a}[0]", "net.cache[: {a}.shape[0]] = {a} * 2",
    "net.linear.weight.mul_(0.5)", "net.linear.bias.data.add_(1)", "net.kept.append({a})", "{a}.transpose_(0, -1)",
]  # fmt: skip
_BREAKS = [
    "torch._dynamo.graph_break()", "if {a}.sum() > 0.123: {b}.add_(1)", "{a}.numpy()[...] *= 2", "{a}.tolist()",
    "torch._dynamo.disable(torch.neg_)({a})", "if {a}.shape[0] > 4: {b}.mul_(2)",
]  # fmt: skip


class _Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm, self.conv = nn.Linear(4, 4), nn.LayerNorm(4, eps=0.01), nn.Conv1d(4, 4, 3, padding=1)
        self.batch_norm = nn.BatchNorm1d(4).eval()
        self.total, self.cache = nn.Buffer(torch.randn(4)), nn.Buffer(torch.randn(8, 4))
        self.kept = []

    def state(self):
        return [*self.buffers(), self.linear.weight, self.linear.bias, *self.kept]


def _inputs(rows, kind, scale):
    def make():
        x, y = torch.randn(rows + 1, 4), torch.randn(rows, 4)
        pairs = {
            "separate": (x[1:].clone(), y),
            "transposed": (torch.randn(4, rows).t(), y),
            "sliced": (x[1:], y),
            "overlapping": (x[1:], x[:-1]),
            "same": (y, y),
            "expanded": (x[:1].expand(rows, 4), y),
            "strided": (torch.randn(rows, 8)[:, ::2], y),
        }
        return *pairs[kind], scale, rows - 4, _Net()

    return make


def _function(lines, names):
    source = "\n    ".join(["def function(v0, v1, scale, count, net):", *lines, f"return {', '.join(names)},"])
    namespace = {"torch": torch, "F": nn.functional}
    exec(source, namespace)
    return namespace["function"], source


def random_program(seed):
    """A function, its source, and makers of inputs for it."""
    chance = random.Random(seed)
    kinds = ["separate", "separate", "transposed", "sliced", "overlapping", "same", "expanded", "strided"]
    makers = [
        _inputs(rows, chance.choice(kinds), chance.choice([0.5, 1.5]))
        for rows in (3, 3, 5, 6, 1)[: chance.choice([4, 4, 5])]
    ]
    lines, names = [], ["v0", "v1"]
    while len(lines) < 10:
        (group,) = chance.choices([_VIEWS, _VALUES, _STATEMENTS, _BREAKS], [3, 6, 2.5, 0.7])
        line = chance.choice(group).format(a=chance.choice(names[-4:]), b=chance.choice(names))
        made = [f"v{len(names)}"] if group in (_VIEWS, _VALUES) else []
        line = f"{made[0]} = {line}" if made else line
        try:
            for make in makers:
                _function([*lines, line], names)[0](*make())
        except (RuntimeError, IndexError, ValueError, TypeError, ZeroDivisionError):
            continue
        lines, names = [*lines, line], names + made
    return *_function(lines, chance.sample(names, min(4, len(names)))), makers


def _failure(seed, **arguments):
    torch.compiler.reset()
    function, source, makers = random_program(seed)
    try:
        assert_like_eager(function, *makers, dynamic=[None, None, True][seed % 3], **arguments)
    except Exception:
        return f"{source}\n{traceback.format_exc(-2)}"


if __name__ == "__main__":
    warnings.simplefilter("ignore", UserWarning)
    warnings.simplefilter("always", webnn.FallbackWarning)
    for seed in range(*map(int, sys.argv[1:])):
        with torch.no_grad():
            failure = _failure(seed)
            # What Dynamo gets wrong before any backend sees it is not ours to mend.
            whose = "" if not failure else "Dynamo's" if _failure(seed, backend="eager", options=None) else "ours"
        print(f"seed {seed}: {whose} {failure or 'agrees'}", flush=True)
