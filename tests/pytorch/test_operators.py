import torch
from torch.nn import functional as f

from webnn_native.pytorch import operators, partition

from .eager import assert_close, assert_like_eager, compiled


def every_operator(x, y, w, mask):
    aten, row, matrix = torch.ops.aten, w.flatten()[:4], x[0, 0]
    unary = "abs ceil cos erf exp expm1 floor neg reciprocal relu sigmoid sin tanh tril triu mean sum"
    return [
        *(getattr(torch, name)(x) for name in unary.split()),
        *(getattr(torch, name)(x.abs()) for name in ["log", "log1p", "rsqrt", "sqrt"]),
        *(getattr(f, name)(x * 3) for name in ["gelu", "hardsigmoid", "hardswish", "leaky_relu", "relu6", "silu"]),
        *(getattr(torch, name)(x, other) for name in ["eq", "ge", "gt", "le", "lt", "ne"] for other in (y, 0.5)),
        *(getattr(aten, name).Scalar(x, 3) for name in ["add", "div", "mul", "rsub"]),
        *(x.add(y, alpha=2), x.sub(y, alpha=-3), x * y, x / y, x**2, x**3, x.maximum(y), x.minimum(y)),
        *(x.clamp(-1, 0.5), x.clamp_min(0), x.clamp_max(0), f.softplus(x, 2, 1), f.gelu(x, approximate="tanh")),
        *(x.softmax(1), x.log_softmax(-1), aten._safe_softmax(x, -1), x.norm(dim=-1), x.norm(1, dim=(0, 2))),
        *(x.amax(1), x.amin((0, -1), keepdim=True), x.mean((2, 3)), x.sum(-2), f.prelu(x, row)),
        *(matrix @ matrix.t(), x[0] @ y[0].mT, torch.addmm(row, x[0, 0, :4], w.view(6, -1)[:, :4], beta=2, alpha=3)),
        torch.baddbmm(x[0], x[1], y[0], beta=0.5),
        *(
            f.conv2d(x, w, row, 2, 1, groups=2),
            f.conv_transpose2d(x, w, None, 2, 1, 1),
            f.conv1d(x[0], w.view(4, 6, 3)),
        ),
        *(f.avg_pool2d(x, 3, 2, 1, count_include_pad=False), f.max_pool2d(x, 3, 2, 1, ceil_mode=True)),
        *(f.batch_norm(x, row, row.abs(), row), f.group_norm(x, 2, row, row), f.layer_norm(x, (6, 6))),
        f.scaled_dot_product_attention(x, y, y, mask),
        f.scaled_dot_product_attention(x, y[:, :2], y[:, 2:], is_causal=True, scale=0.3, enable_gqa=True),
        *(x.where(mask, y), x.masked_fill(mask, -1), mask & mask.t(), mask | mask.t(), ~mask, mask.float()),
        *(mask.logical_and(mask.t()), mask.logical_or(mask.t()), mask.logical_not(), x.bool()),
        *(torch.cat([x, y], 1), torch.stack([x, y], -1), x.clone(), f.pad(x, (1, -2, 0, 1), value=2), x.flip(1, 3)),
        *(x.repeat(1, 2, 1, 1), x.roll((1, -2), (1, 3)), aten.copy(x, matrix), x.select_scatter(y[0], 0, -1)),
        *(x.slice_scatter(y[..., :2], 3, 1, -1, 2), torch.full_like(x, 2), torch.ones_like(x), torch.zeros_like(x)),
        *(x.new_full((2,), 3), x.new_ones(2), x.new_zeros(2)),
    ]


def test_every_operator_that_webnn_is_given(monkeypatch, exports):
    given, extract = set(), partition._extract
    monkeypatch.setattr(partition, "_extract", lambda *a: given.update(node.target for node in a[0]) or extract(*a))
    mask = torch.ones(6, 6).tril(-1).bool()  # Its first row is masked whole.
    assert_like_eager(every_operator, lambda: (*torch.randn(2, 2, 4, 6, 6), torch.randn(4, 2, 3, 3), mask))
    assert len(exports) == 1
    assert not operators.EXACT - given


def test_precision_near_zero():
    def function(x):
        return x.expm1(), x.log1p(), f.elu(x), x + 1e-9, x.sinh(), x.atanh()

    x = torch.tensor([1e-9, -3e-8, 1e-4, -0.2, 0.3])
    assert_close([y / x for y in compiled(function)(x)], [y / x for y in function(x)])
