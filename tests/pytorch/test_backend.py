import copy
import gc
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import webnn_native as webnn
from webnn_native.pytorch import piece

from .eager import assert_close, assert_like_eager, compiled, convolutional, transformer
from .random_programs import random_program


@pytest.mark.parametrize("make", [transformer, convolutional])
def test_one_export_freezes_the_weights_and_follows_the_batch(make, exports):
    module, x = make()
    fast = compiled(module, dynamic=True, options={"backend": "reference"})
    with torch.inference_mode():
        for batch in (torch.cat([x, -x, x])[:n].clone() for n in (4, 6, 2)):
            assert_close(fast(batch), module(batch))
    (model,) = exports
    assert len(model.inputs) == 1 and {found.backend for found in model.placement} <= {"reference", None}


def test_weights_changed_in_any_way(exports, monkeypatch):
    monkeypatch.setattr(piece, "PROMPT_EXPORTS", 100)
    module, x = nn.Conv2d(3, 64, 3).eval().to(memory_format=torch.channels_last), torch.randn(1, 3, 5, 5)
    view, fast = module.weight.detach().numpy(), compiled(module)
    module.weight.grad = torch.ones_like(module.weight)
    changes = [
        lambda: None,
        lambda: module.weight.data[7, 1, 1, 1].add_(5),
        lambda: np.copyto(view[3:5], view[4:2:-1]),
        torch.optim.SGD([module.weight], lr=0.1).step,
        lambda: module.load_state_dict(nn.Conv2d(3, 64, 3).state_dict()),
        lambda: setattr(module.bias, "data", torch.randn(64)),
    ]
    for change in changes:
        change()
        for _ in range(2):
            assert_close(fast(x), module(x))
    assert len(exports) == len(changes)


def test_weights_that_keep_changing_are_exported_once_they_settle(exports, monkeypatch):
    monkeypatch.setattr(piece, "PROMPT_EXPORTS", 1)
    module, x = nn.Linear(4, 3), torch.randn(2, 4)
    fast = compiled(module)
    for _ in range(2 * piece.CALLS_TO_EARN_EXPORT):
        module.weight.data += 0.1
        assert_close(fast(x), module(x))
    assert len(exports) == 1
    for _ in range(piece.CALLS_TO_EARN_EXPORT):
        assert_close(fast(x), module(x))
    assert len(exports) == 2


def test_each_instance_has_an_export_for_as_long_as_it_lives(exports):
    modules, x = [nn.Linear(4, 3), nn.Linear(4, 3)], torch.randn(2, 4)
    for index in (0, 1, 0, 1):
        assert_close(compiled(modules[index])(x), modules[index](x))
    assert len(exports) == 2
    second = weakref.ref(exports.pop())
    modules.pop()
    gc.collect()
    assert second() is None


def test_a_module_that_changes_its_own_state(exports):
    class Running(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = nn.BatchNorm1d(3)
            self.register_buffer("total", torch.zeros(3))

        def forward(self, x):
            return self.total.add_(self.norm(x).tanh().sum(0)) * 2

    ours, theirs = Running(), Running()
    fast = compiled(ours)
    for x in torch.randn(3, 4, 3):
        assert_close(fast(x), theirs(x))
        assert_close(ours.state_dict(), theirs.state_dict())
    assert len(exports) == 1


def test_views_and_strides_across_a_graph_break():
    def function(x):
        out = (x * 2).t().tanh()
        boxes = out[:2]
        if x.abs().sum() > 0:
            boxes.mul_(2)
        return out.t().view(-1), boxes, x[0]

    assert_like_eager(function, lambda: [torch.randn(2, 3)])


def test_inputs_that_overlap_only_in_a_later_call():
    def through_numpy():
        array = np.ones(5, np.float32)
        return torch.from_numpy(array[1:]), torch.from_numpy(array[:2])

    makers = lambda: (torch.ones(4), torch.ones(2)), lambda: (x := torch.ones(4), x[:2]), through_numpy
    assert_like_eager(lambda a, b: (a.add_(1), b * 2)[1], *makers)


def test_writes_to_views_with_dynamic_shapes():
    def overlapping():
        x = torch.randn(5, 4)
        return x[1:], x.t()

    assert_like_eager(lambda a, b: a.relu_().sum() + b, overlapping, dynamic=True)
    assert_like_eager(lambda a, b: (a.data.sub_(2), b * 2)[1], overlapping, dynamic=True)
    assert_like_eager(lambda x: x[..., -1].add_(1), lambda: [torch.randn(6, 4)[1:]], dynamic=True)


def test_a_write_keeps_the_strides():
    assert_like_eager(lambda x: (torch.add(x, 1, out=x.t() * 2), (x.t() * 2).tril_()), lambda: [torch.randn(3, 3)])


def test_sizes_and_numbers_that_vary(exports):
    def function(x, count, factor):
        half = x[:, : -(-x.shape[1] // 2)]
        return half.sum(1) / -(-x.shape[1] // 4) * factor + count // -3

    makers = [lambda n=n: (torch.randn(2, n), n - 11, n / 7) for n in (9, 10, 13, 14, 7)]
    assert_like_eager(function, *makers, mode="reduce-overhead", options=None)
    assert len(exports) == 2


def test_a_size_that_no_input_of_a_piece_has(exports):
    def function(x):
        return x.flatten().cumsum(0).view(x.shape).sum(1)

    assert_like_eager(function, *(lambda n=n: [torch.randn(n, n + 2)] for n in (3, 4, 7)), dynamic=True)
    assert len(exports) == 1


@pytest.mark.parametrize(
    ("function", "pieces"),
    [
        (lambda x: (torch.randn_like(x * 2), torch.rand(3) + x), 1),
        (lambda x: (torch.rand(3), x * 2)[1], 0),
        (lambda x: functional.dropout(x * 2) + x.clone().normal_(), 0),
    ],
)
def test_random_numbers_come_from_the_seed(function, pieces, exports):
    assert_like_eager(function, *[lambda: [torch.randn(3)]] * 2)
    assert min(len(exports), 1) == pieces


def test_writes_through_views_that_have_no_inverse():
    assert_like_eager(lambda x: (y := x * 2, y.unfold(0, 2, 2).add_(1)), lambda: [torch.randn(5)])
    assert_like_eager(lambda x: (y := x * 2, y.expand(2, 5)[0].add_(1)), lambda: [torch.randn(5)])


def test_one_operator_that_writes_twice_to_a_tensor():
    assert_like_eager(lambda x: (torch._foreach_mul_([x, x[1:]], 0.5), x + 1)[1], lambda: [torch.randn(3)])


def test_a_write_through_a_view_of_a_parameter():
    assert_like_eager(lambda weight: weight.T.mul_(2).sum(0).sign(), lambda: [nn.Parameter(torch.randn(3, 2))])


def test_a_result_has_the_strides_of_the_real_kernel(exports):
    norm = nn.BatchNorm1d(4).eval()
    assert_like_eager(lambda x: norm(x.t()).relu(), *[lambda: [torch.randn(4, 6)]] * 2)
    assert exports


def test_an_empty_cache_does_not_split_the_graph(exports):
    assert_like_eager(lambda past, x: torch.cat([past, x * 2], 1).tanh(), lambda: (torch.empty(0), torch.randn(2, 3)))
    assert len(exports) == 1


def test_global_pooling_in_channels_last_is_no_hazard(exports):
    def function(x):
        return functional.adaptive_avg_pool2d((x * 2).relu_(), 1).add_(1)

    assert_like_eager(function, lambda: [torch.randn(2, 3, 4, 4).contiguous(memory_format=torch.channels_last)])
    assert exports


def test_types_that_stay_eager(exports):
    def function(x):
        return x.double() / 3, x.bfloat16() * 3, (x.half() * 1e3).float(), x.long() // -2, torch.fft.fft(x)

    assert_like_eager(function, lambda: [torch.randn(4) * 100])
    assert not exports


def test_an_index_out_of_range_is_an_error():
    fast = compiled(nn.Sequential(nn.Embedding(5, 4), nn.Tanh()))
    for index in (-1, 5):
        with pytest.raises(IndexError):
            fast(torch.tensor([index]))


def test_nan_spreads_as_in_eager_mode():
    makers = [lambda value=value: [torch.tensor([[1, value]])] for value in (2.0, np.nan, np.inf, -1.0)]
    assert_like_eager(lambda x: (x.amax(1), x.sqrt().exp()), *makers, options={"backend": "tflite"})


def test_gradients_come_from_pytorch(exports):
    ours, x = nn.Linear(4, 3), torch.randn(2, 4)
    theirs = copy.deepcopy(ours)
    with torch.enable_grad(), pytest.warns(webnn.FallbackWarning, match="no_grad"):
        for module in (compiled(ours), theirs):
            module(x).square().sum().backward()
    assert_close(ours.weight.grad, theirs.weight.grad)
    assert not exports


def test_an_export_that_is_wrong_is_not_used(monkeypatch):
    from webnn_native.pytorch.translations import TRANSLATIONS, op

    monkeypatch.setitem(TRANSLATIONS, torch.ops.aten.tanh.default, lambda self: op.Sigmoid(self))
    with pytest.warns(webnn.FallbackWarning, match="does not give PyTorch's result"):
        assert_like_eager(lambda x: x.tanh(), lambda: [torch.randn(3)])
    with pytest.raises(webnn.NotSupportedError, match="does not give PyTorch's result"):
        compiled(lambda x: x.tanh(), options={"fallback": False})(torch.randn(3))


@pytest.mark.parametrize("seed", [0, 2, 3, 1003, 20019])  # Dynamo gets 1 wrong with any backend.
def test_random_programs(seed):
    function, source, makers = random_program(seed)
    print(source)
    assert_like_eager(function, *makers)
