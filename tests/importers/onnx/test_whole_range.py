"""The ONNX functions that take several operators, over all of float32."""

import numpy as np
import pytest
from onnx import helper

import webnn_native as webnn

from ...backends.whole_range import numbers
from ...helpers import save_model

_EXACT = {
    **{f"A{name}": getattr(np, f"arc{name}") for name in ("cos", "cosh", "sin", "sinh", "tan", "tanh")},
    "Cosh": np.cosh,
    "Sinh": np.sinh,
    "Selu": lambda x: 1.050701 * np.where(x > 0, x, 1.6732632 * np.expm1(x)),
}


@pytest.mark.parametrize("op", _EXACT)
def test_against_float64(context, tmp_path, op):
    path = save_model(tmp_path / "m.onnx", [helper.make_node(op, ["x"], ["y"])], {"x": ["n"]}, {"y": ["n"]})
    x = numbers("float32", 8)
    with np.errstate(all="ignore"):
        exact = _EXACT[op](x.astype(np.float64)).astype(np.float32)
    defined = ~np.isnan(exact)
    np.testing.assert_allclose(webnn.load(path, context).run({"x": x[defined]})["y"], exact[defined], 2e-5, 1e-35)
