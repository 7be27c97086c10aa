import numpy as np
import pytest

from ..helpers import assert_as_reference, lowered_ops, needs, noise, run
from .whole_range import BINARY, UNARY, faults


@pytest.mark.parametrize("data_type", ["float32", "float16"])
@pytest.mark.parametrize("name", [*UNARY, *BINARY])
def test_against_float64(context, name, data_type):
    assert not faults(context, name, data_type)[:5].tolist()


@pytest.mark.parametrize("op", ["reduce_sum", "reduce_mean", "reduce_l1", "reduce_l2", "reduce_sum_square"])
@pytest.mark.parametrize(("shape", "axes"), [([300_007], [0]), ([100_000, 3], [0]), ([2, 400, 400], [1, 2])])
def test_a_long_sum_does_not_drift(context, op, shape, axes):
    x = np.full(shape, 0.1, np.float32)
    count, term = np.prod([shape[axis] for axis in axes]), float(x.flat[0])
    exact = {"reduce_mean": term, "reduce_l2": term * count**0.5, "reduce_sum_square": term * term * count}
    result = run(context, lambda b, x: getattr(b, op)(x, axes=axes), x)
    np.testing.assert_allclose(result, exact.get(op, term * count), rtol=5e-5)


def test_batch_normalization_far_from_zero(context):
    def write(b, x):
        return b.batch_normalization(x, *(b.constant(np.full(8, number, np.float32)) for number in (1e5, 0.7)))

    assert_as_reference(context, write, noise(2, 8, 4, 4) + np.float32(1e5))


def test_layer_normalization_far_from_zero(context):
    # The last bit of each input is 0.001.
    assert_as_reference(context, lambda b, x: b.layer_normalization(x), noise(8, 64) + np.float32(1e4), atol=4e-3)


def test_the_old_layer_normalization_of_onnx_runtime_gets_centred_values(monkeypatch):
    monkeypatch.setattr(pytest.importorskip("onnxruntime"), "__version__", "1.24.4")
    assert_as_reference(needs("onnxruntime"), lambda b, x: b.layer_normalization(x), noise(8, 64) + np.float32(1e4))


def test_activations_behind_a_product_keep_their_kernels():
    def write(b, x):
        gate = x @ noise(8, 8)
        return b.elu(gate) + gate * b.sigmoid(gate)

    graph = assert_as_reference(needs("onnxruntime"), write, noise(4, 8))
    assert sorted(lowered_ops(graph)) == ["_swish", "add", "elu", "matmul"]
