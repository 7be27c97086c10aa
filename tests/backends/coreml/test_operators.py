"""Seeded samples of the two generated checks: the claimed limits, and random graphs."""

import contextlib
import random
import warnings

import pytest

import webnn_native as webnn
from webnn_native.formats.mil.lowerings import LOWERINGS
from webnn_native.formats.mil.table import CORE_ML_TARGET, core_ml_target
from webnn_native.ops import OPERATORS
from webnn_native.passes.legalize.limits import supported_samples

from ...fuzz.checks import check_named, fault_on, listing
from ...fuzz.graphs import random_case
from . import claims


def test_the_table_and_the_lowerings_agree():
    assert (
        core_ml_target(blocks=True, states=True, half=True).kernels.keys() - {"_cached_attention"} == LOWERINGS.keys()
    )


@pytest.mark.usefixtures("core_ml")
@pytest.mark.parametrize("op", OPERATORS)
def test_claims_match_the_reference(op):
    samples = supported_samples(op, CORE_ML_TARGET)
    assert samples
    context = webnn.create_context(backend="coreml", device="cpu", fallback=False)
    for graph in random.Random(op).sample(samples, min(len(samples), 1 if op.startswith(("gru", "lstm")) else 2)):
        claims.check(context, graph)


@pytest.mark.parametrize("op", ["gather", "max", "reshape", "reduce_max", "add", "mul", "neg", "div", "reduce_sum"])
def test_int64_is_claimed_only_where_it_cannot_overflow(op):
    claimed = {graph.nodes[0].data_type for graph in supported_samples(op, CORE_ML_TARGET)}
    assert "int32" in claimed
    assert ("int64" in claimed) == (op in ("gather", "max", "reshape", "reduce_max"))


def fault_of_seed(context, seed):
    case = random_case(random.Random(seed))
    graph, expected = case.with_number(case.size)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", webnn.FallbackWarning)
            fault = fault_on(context, graph, case.feeds(case.size), expected)
    except OverflowError:
        return None
    return fault and f"seed {seed}: {fault}\n{listing(graph)}"


@pytest.mark.usefixtures("core_ml")
@pytest.mark.parametrize(("device", "seeds"), [("cpu", range(30)), ("gpu", range(30, 60))])
def test_random_graphs(device, seeds):
    context = webnn.create_context(backend="coreml", device=device, threads=1)
    assert not [fault for seed in seeds if (fault := fault_of_seed(context, seed))]


@pytest.mark.usefixtures("core_ml")
@pytest.mark.filterwarnings("ignore::webnn_native.FallbackWarning")
@pytest.mark.parametrize("seed", range(12))
def test_random_graphs_with_a_dynamic_dimension(seed):
    with contextlib.suppress(OverflowError):
        check_named(webnn.create_context(backend="coreml", device="cpu"), random_case(random.Random(seed), named=True))
