"""Random valid graphs give the reference's answer. `--hypothesis-profile long` runs 5,000 of each kind."""

import random

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import webnn_native as webnn

from ..export.baselines import require_format
from . import checks
from .graphs import random_case

pytestmark = pytest.mark.filterwarnings("ignore::webnn_native.FallbackWarning")

# A seed stands for a graph. The checks cut a failing graph down themselves, far faster than shrinking a seed could.
seeds = given(seed=st.integers(0, 2**32))
sharing_the_backend = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


@pytest.fixture
def forgiving(backend):
    with webnn.create_context(backend=backend, device="cpu", threads=1) as context:
        yield context


@pytest.fixture
def with_a_table(forgiving):
    if forgiving._candidates.first.target is None:
        pytest.skip("the reference has no passes")
    return forgiving


@sharing_the_backend
@seeds
def test_backends_agree(forgiving, seed):
    checks.check(forgiving, random_case(random.Random(seed)))


@sharing_the_backend
@seeds
def test_a_name_gives_what_its_number_gives(forgiving, seed):
    checks.check_named(forgiving, random_case(random.Random(seed), named=True))


@sharing_the_backend
@seeds
def test_with_the_passes_off(with_a_table, seed):
    checks.check_without_passes(with_a_table, random_case(random.Random(seed)))


@sharing_the_backend
@seeds
def test_with_kernels_missing(with_a_table, seed):
    checks.check_with_kernels_missing(with_a_table, random_case(random.Random(seed)))


@pytest.mark.parametrize("suffix", [".onnx", ".tflite"])
@sharing_the_backend
@seeds
def test_exported_files(tmp_path, suffix, seed):
    require_format(suffix)
    checks.check_exported(random_case(random.Random(seed), named=True), tmp_path / f"m{suffix}")
