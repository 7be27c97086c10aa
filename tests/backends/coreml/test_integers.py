"""Core ML passes int32 through float32. An answer is exact all the same, or comes from the CPU, or is an error."""

import json

import numpy as np
import pytest

import webnn_native as webnn

from .evaluator import Package
from .running import build, on_core_ml, run

pytestmark = pytest.mark.usefixtures("core_ml")

LARGEST = 2**24


@pytest.mark.parametrize("data_type", ["int32", "int64"])
@pytest.mark.parametrize("edge", [-LARGEST - 1, -LARGEST, LARGEST, LARGEST + 1, 2**31 - 1])
def test_exact_or_an_error(edge, data_type):
    one, step = np.array([1], data_type), 1 if edge > 0 else -1
    forms = [
        (lambda b, x: b.abs(x), one * edge, [abs(edge)], OverflowError),
        (lambda b, x: b.concat([x, b.constant([edge], data_type)], 0), one, [1, edge], webnn.NotSupportedError),
        (
            lambda b, x: b.clamp(x, min_value=0, max_value=1) * step + (edge - step),
            one,
            [edge],
            webnn.NotSupportedError,
        ),
    ]
    for make, x, expected, error in forms:
        if abs(edge) <= LARGEST:
            assert run(on_core_ml(), make, x=x).tolist() == expected
            continue
        with pytest.raises(error, match=str(LARGEST)):
            run(on_core_ml(), make, x=x)
        with pytest.warns(webnn.FallbackWarning):
            assert run(on_core_ml(fallback=True), make, x=x).tolist() == expected


def test_only_the_runs_that_pass_a_limit_leave_core_ml(mac):
    context, predictions = on_core_ml(fallback=True), []
    mac.on_prediction = predictions.append
    graph = build(context, lambda b, x: x * x, x=np.array([0]))
    with pytest.warns(webnn.FallbackWarning, match="'x' has the value 4097.*from -4096 to 4096") as given:
        results = [context.compute(graph, {"x": [x]})["y"].item() for x in (4096, 4097, 2**31, -3)]
    assert (results, len(predictions), len(given)) == ([LARGEST, 4097**2, 2**62, 9], 2, 1)
    assert "{'x': 4096}" in graph.placement[0].reason


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda b, x: b.cast(x, "float32"), [2**30, -7]),
        (lambda b, x: b.clamp(x, min_value=-5, max_value=5) * 3, [15, -15]),
        (lambda b, x: b.gather(b.constant([10.0, 20.0]), b.reverse(x)), [10, 20]),
    ],
)
def test_no_limit_where_rounding_cannot_show(make, expected):
    assert run(on_core_ml(), make, x=np.array([2**30 + 1, -7], np.int32)).tolist() == expected


def test_a_constant_output_is_not_rounded():
    assert run(on_core_ml(), lambda b: b.constant([LARGEST], "int64") + 1).tolist() == [LARGEST + 1]


def test_what_was_a_float_may_be_moved_but_not_added_to():
    x = np.array([2.0**30, 3], np.float32)
    assert run(on_core_ml(), lambda b, x: b.reverse(b.cast(x, "int32")), x=x).tolist() == [3, 2**30]
    with pytest.raises(webnn.NotSupportedError, match=r"no exact integers.*: add"):
        run(on_core_ml(), lambda b, x: b.cast(x, "int32") + 1, x=x)


def test_what_the_fallback_reads_is_not_rounded_first():
    def make(b, x):
        return b.max(x, b.constant(LARGEST + 1)) - LARGEST

    with pytest.warns(webnn.FallbackWarning):
        assert run(on_core_ml(fallback=True), make, x=np.array([0], np.int32)).tolist() == [1]


def test_a_long_quantised_product_stays_if_it_becomes_a_float():
    x = np.full((1, 2501), 3, np.int8)

    def product(b, x):
        return b._matmul_integer(x, b.reshape(x, [2501, 1]), b.constant(0, "int8"), b.constant(0, "int8"))

    assert run(on_core_ml(), lambda b, x: b.cast(product(b, x), "float32"), x=x).item() == 2501 * 9
    with pytest.raises(webnn.NotSupportedError, match="no exact integers"):
        run(on_core_ml(), product, x=x)


MASK_ARITHMETIC = {
    "opt": (lambda b, mask: b.cumulative_sum(mask, 1) * mask - 1 + 2, 1024),
    "bloom": (lambda b, mask: b.cast((b.cumulative_sum(mask, 1) - 1) * mask, "float32"), 1024),
    "deberta": (lambda b, mask: b.not_equal(b.transpose(mask) * mask, b.constant(0, "int64")), 4096),
    "lengths": (lambda b, mask: b.reduce_sum(mask, axes=[1]), LARGEST // 4),
}


@pytest.mark.parametrize("name", MASK_ARITHMETIC)
def test_mask_arithmetic_exports_with_its_limit(name, tmp_path):
    (make, limit), context = MASK_ARITHMETIC[name], webnn.create_context(backend="reference")
    b = webnn.MLGraphBuilder(context)
    words = b.gather(b.constant(np.arange(9.0)), b.input("ids", [1, 4], "int64"))
    graph = b.build({"y": make(b, b.input("mask", [1, 4], "int64")), "words": words})
    graph.export(tmp_path / "model.mlpackage")
    package = Package.open(tmp_path / "model.mlpackage")
    assert json.loads(package.metadata["webnn_native.input_limits"])["largest_magnitudes"] == {"mask": limit}
    for mask in ([0, 1, 1, 1], [limit, limit - 1, limit, limit - 1]):
        feeds = {"mask": [mask], "ids": [[1, 2, 3, 2**30]]}
        np.testing.assert_equal(package.evaluate(feeds), context.compute(graph, feeds))


def test_the_size_of_an_integer_that_would_round_to_the_lowest():
    x = np.array([-(2**31) + 1, -3], np.int32)
    with pytest.warns(webnn.FallbackWarning):
        found = run(on_core_ml(fallback=True), lambda b, x: b.cast(b.abs(x), "float32"), x=x)
    assert found.tolist() == [2**31, 3]
