import collections
import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import webnn_native as webnn
from webnn_native import load_torch

from .eager import convolutional, transformer


class Function(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.forward = forward
        self.eval()


@pytest.mark.parametrize("make", [transformer, convolutional])
def test_a_module_with_any_batch(make, capfd):
    module, x = make()
    context = webnn.create_context(device="cpu", fallback=False)
    model = load_torch(module, (x,), context, dynamic_shapes=({0: "batch"},))
    ((name, found),) = model.inputs.items()
    assert found.shape == ("batch", *x.shape[1:])
    for batch in (x[:1], torch.cat([x, -x])):
        y = pickle.loads(pickle.dumps(model)).run({name: batch})["output"]
        np.testing.assert_allclose(y, module(batch).numpy(), atol=1e-4)
    assert capfd.readouterr() == ("", "")


@pytest.mark.filterwarnings("ignore:.*training mode")
def test_what_is_refused():
    with pytest.raises(TypeError, match=r"such as \(x,\)"):
        load_torch(nn.ReLU(), torch.ones(2))
    with pytest.raises(TypeError, match="kwargs must be a dict"):
        load_torch(nn.ReLU(), kwargs=[torch.ones(2)])
    with pytest.raises(webnn.NotSupportedError, match=r"running_mean.*eval\(\)"):
        load_torch(nn.BatchNorm1d(2), (torch.randn(3, 2),))
    with pytest.raises(webnn.NotSupportedError, match="cannot export Linear"):
        load_torch(nn.Linear(3, 2).eval(), (torch.ones(2),))


def test_keyword_inputs():
    module, x = Function(lambda a, b=None, c=None, twice=False: (a - c) * (1 + twice)), torch.ones(2)
    by_name = load_torch(module, {"c": x, "a": x}, dynamic_shapes={"c": {0: "n"}, "a": {0: "n"}})
    assert by_name.inputs["c"].shape == ("n",)
    assert by_name.run({"a": [5, 6, 7], "c": [1, 1, 2]})["output"].tolist() == [4, 5, 5]
    mixed = load_torch(module, (x,), kwargs={"c": x, "twice": True})
    assert mixed.run({"a": [5, 6], "c": [1, 1]})["output"].tolist() == [8, 10]


Pair = collections.namedtuple("Pair", ["mul", "add"])


@pytest.mark.parametrize(
    ("forward", "expected"),
    [
        (lambda x: (x + 1, None, [x, x]), {"output_0": 3, "output_2_0": 2, "output_2_1": 2}),
        (lambda x: Pair(x + 1, x * 4), {"mul": 3, "add": 8}),
        (
            lambda x: {"x": -x, "past": (x * 2,), "top": x.max(0)},
            {"x_output": -2, "past_0": 4, "top_values": 2, "top_indices": 0},
        ),
    ],
)
def test_the_names_of_outputs(forward, expected):
    x = torch.tensor([2.0])
    assert {name: y.item() for name, y in load_torch(Function(forward), (x,)).run({"x": x}).items()} == expected


def test_weights_do_not_pass_through_protobuf(monkeypatch):
    """Which would limit them to 2 GB."""
    from webnn_native.pytorch import onnx_program

    sizes, serialized = [], onnx_program.serialized
    monkeypatch.setattr(onnx_program, "serialized", lambda proto: sizes.append(proto.ByteSize()) or serialized(proto))
    module, x = nn.Linear(512, 512).eval(), torch.randn(1, 512)
    np.testing.assert_allclose(load_torch(module, (x,)).run({"input": x})["output"], module(x), atol=1e-5)
    assert sizes[0] < module.weight.nbytes / 10


def test_what_the_exporter_would_get_wrong():
    def forward(x, far, q, mask):
        return {
            "expm1": x.expm1(),
            "log1p": x.log1p(),
            "nudged": x + 1e-9,
            "ceiling": x / -(-x.shape[0] // 4),
            "logsigmoid": functional.logsigmoid(far),
            "logaddexp": torch.logaddexp(far, far.flip(0)),
            "remainder": far % -0.75,
            "floor_divide": far // 0.1,
            "integers": torch.div(far.long() * 123_456_789 + 1, -7, rounding_mode="floor") % 5,
            "masked": functional.scaled_dot_product_attention(q, q, q, mask),
            "masked_by_floats": functional.scaled_dot_product_attention(q, q, q, mask.float().log()),
        }

    near = torch.logspace(-12, -0.01, 45)
    inputs = {
        "x": torch.cat([near, -near]),
        "far": torch.tensor([-200, -20, 1, 0, 1.5, 20, 200]),
        "q": torch.randn(1, 2, 3, 4),
        "mask": torch.ones(3, 3).tril(-1).bool(),
    }
    model = load_torch(Function(forward), inputs, dynamic_shapes=dict.fromkeys(inputs) | {"x": {0: "n"}})
    results = model.run(inputs)
    for name, expected in forward(**inputs).items():
        np.testing.assert_allclose(results[name], expected, rtol=1e-5, atol=1e-6 * ("mask" in name), err_msg=name)


def test_an_example_whose_dynamic_batch_is_one():
    attention = nn.MultiheadAttention(4, 2, batch_first=True).eval()
    module = Function(lambda x: attention(x, x, x)[0].mean(1).squeeze())
    module.attention = attention
    model = load_torch(module, (torch.randn(1, 3, 4),), dynamic_shapes=({0: "batch"},))
    for x in (torch.randn(1, 3, 4), torch.randn(5, 3, 4)):
        np.testing.assert_allclose(model.run({"x": x})["output"].squeeze(), module(x), atol=1e-5)


@pytest.mark.parametrize(
    ("is_special", "example", "size", "limit"),
    [(lambda n: n == 1, 1, 1, {"min": 2}), (lambda n: n > 6, 3, 7, {"max": 6})],
)
def test_a_path_that_depends_on_a_dynamic_size(is_special, example, size, limit):
    module = Function(lambda x: x + 1 if is_special(x.shape[0]) else x * 2)
    with pytest.raises(webnn.NotSupportedError, match=f"another path when axis 0 of 'x' has the size {size} "):
        load_torch(module, (torch.randn(example, 2),), dynamic_shapes=({0: "n"},))
    model = load_torch(module, (torch.randn(3, 2),), dynamic_shapes=({0: torch.export.Dim("n", **limit)},))
    assert model.run({"x": np.full((4, 2), 3)})["output"].tolist() == [[6, 6]] * 4
    with pytest.raises(TypeError, match="PyTorch traced axis 0 of x for sizes"):
        model.run({"x": np.ones((size, 2))})


@pytest.mark.filterwarnings("ignore::webnn_native.FallbackWarning", "ignore:# ONNX model has different")
@pytest.mark.parametrize("has_host_step", [False, True])
def test_a_path_for_sizes_too_large_to_try(has_host_step, tmp_path):
    def forward(scale, x):
        y = x + 1 if x.shape[0] > 5000 else x * scale
        return y.sum(), y.nonzero() if has_host_step else y > 0

    model = load_torch(Function(forward), (2, torch.randn(3)), dynamic_shapes=(None, {0: "n"}))
    model.save(tmp_path / "m.onnx")
    for each in (model, webnn.load(tmp_path / "m.onnx")):
        assert [each.run({"x": np.full(count, 3)})["output_0"] for count in (1, 5000)] == [6, 30000]
        with pytest.raises(TypeError, match="for sizes up to 5000"):
            each.run({"x": np.ones(5001)})


def test_a_least_size_of_two_still_takes_one():
    dimension = torch.export.Dim("n", min=2, max=8)
    model = load_torch(Function(lambda x: x * 2), (torch.randn(3),), dynamic_shapes=({0: dimension},))
    assert model.run({"x": [3]})["output"].tolist() == [6]


def test_attention_with_a_learned_bias_while_gradients_are_on():
    def forward(x):
        heads = module.project(x).view(2, 4, 2, 3).transpose(1, 2)
        attended = functional.scaled_dot_product_attention(heads, heads, heads, module.bias * 2)
        return attended.transpose(1, 2).contiguous().view(2, 4, 6)

    module, x = Function(forward), torch.randn(2, 4, 6)
    module.project, module.bias = nn.Linear(6, 6), nn.Parameter(torch.randn(1, 2, 4, 4))
    with torch.enable_grad():
        model = load_torch(module, (x,))
    np.testing.assert_allclose(model.run({"x": x})["output"], module(x), atol=1e-5)
