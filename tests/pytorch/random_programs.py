"""Seeded random functions with views, writes, random numbers, sizes and graph breaks."""

import random

import torch

# `a` and `b` are earlier tensors. A line that eager PyTorch refuses for them is dropped.
_VIEWS = [
    "{a}.transpose(0, -1)", "{a}[1:]", "{a}[..., ::2]", "{a}[0]", "{a}[..., -1]", "{a}[None]", "{a}.view(-1)",
    "{a}.reshape(-1)", "{a}.contiguous()", "{a}.flatten(-2)", "{a}.diagonal()", "{a}.chunk(2, -1)[1]", "{a}.detach()",
    "{a}[: -(-{b}.shape[0] // 2)]", "{a}.unbind()[-1]", "{a}.squeeze()", "{a}.unfold(0, 2, 2)", "{a}.float()",
    "{a}.movedim(-1, 0)", "{a}.data", "{a}.as_strided((2,), (1,))", "{a}[None].expand(2, *{a}.shape)",
]  # fmt: skip
_VALUES = [
    "{a} + {b}", "{a} * {b}", "{a} * 2", "{a} * 1", "{a}.clone()", "{a}.tanh()", "{a}.relu()", "{a}.sum(0)",
    "{a} @ {b}.transpose(0, -1)", "{a}.softmax(-1)", "torch.cat([{a}, {b}])", "{a}.cumsum(-1)", "{a}.sort().values",
    "{a} / -(-{b}.shape[-1] // 4)", "{a} + (1 - {b}.shape[0]) % 3", "{a} * {b}.shape[0] ** -0.5", "{a}.flip(0)",
    "torch.maximum({a}, {b})", "{a}.tanh().expm1()", "{a}.abs().log1p()", "torch.zeros_like({a})", "{a}.roll(1, 0)",
    "{a} + torch.randn_like({a})", "torch.rand({a}.shape)", "torch.nn.functional.dropout({a})", "{a}.double().float()",
    "{a}[torch.tensor([1, 0])]", "{a}.mean(-1, keepdim=True)", "{a} * scale", "{a} - count", "{a}.repeat(2, 1)",
]  # fmt: skip
_STATEMENTS = [
    "{a}.add_(1)", "{a}.mul_(-0.5)", "{a}.copy_({b}.clone())", "{a}[0] = 3", "{a}[..., 1:] *= 2", "{a}.relu_()",
    "{a}.add_({b} * 2)", "{a}.clamp_(-1, 1)", "{a}.uniform_()", "{a}.normal_()", "{a}[-1].zero_()", "{a}.t_()",
    "{a}.unsqueeze_(0)", "torch.add({b}, 1, out={a}) if {a}.shape == {b}.shape else None", "{a}.data.sub_(2)",
    "{a}[torch.tensor([0])] += 1", "{a}.mul_(scale)", "{a}.bernoulli_(0.5)", "{a}.tril_()",
    "{a}.masked_fill_({b} > 0, 2)", "{a}.cumsum_(0)",
]  # fmt: skip
_BREAKS = ["torch._dynamo.graph_break()", "if {a}.sum() > 0.123: {b}.add_(1)"]


def _inputs(rows, kind, scale):
    def make():
        x, y = torch.randn(rows + 1, 4), torch.randn(rows, 4)
        pairs = {
            "separate": (x[1:].clone(), y),
            "transposed": (torch.randn(4, rows).t(), y),
            "sliced": (x[1:], y),
            "overlapping": (x[1:], x[:-1]),
            "same": (y, y),
        }
        return *pairs[kind], scale, rows - 4

    return make


def _function(lines, names):
    source = "\n    ".join(["def function(v0, v1, scale, count):", *lines, f"return {', '.join(names)},"])
    namespace = {"torch": torch}
    exec(source, namespace)
    return namespace["function"], source


def random_program(seed):
    """A function, its source, and makers of inputs for it."""
    chance = random.Random(seed)
    kinds = ["separate", "separate", "transposed", "sliced", "overlapping", "same"]
    makers = [_inputs(rows, chance.choice(kinds), chance.choice([0.5, 1.5])) for rows in (3, 3, 5, 6)]
    lines, names = [], ["v0", "v1"]
    while len(lines) < 10:
        (group,) = chance.choices([_VIEWS, _VALUES, _STATEMENTS, _BREAKS], [3, 4, 3, 0.7])
        line = chance.choice(group).format(a=chance.choice(names[-4:]), b=chance.choice(names))
        made = [f"v{len(names)}"] if group in (_VIEWS, _VALUES) else []
        line = f"{made[0]} = {line}" if made else line
        try:
            for make in makers:
                _function([*lines, line], names)[0](*make())
        except (RuntimeError, IndexError):
            continue
        lines, names = [*lines, line], names + made
    return *_function(lines, chance.sample(names, min(4, len(names)))), makers
