import pytest

from webnn_native.formats.mil.library import why_unusable

from .simulation import ON_A_MAC, Mac, simulated


@pytest.fixture
def coremltools():
    if reason := why_unusable():
        pytest.skip(reason)


@pytest.fixture
def mac(coremltools):
    """The simulated Mac, for tests that steer it or look inside."""
    with simulated(Mac()) as made:
        yield made


@pytest.fixture
def core_ml(coremltools, request):
    """Makes the `coreml` backend available: the real one on a Mac."""
    if not ON_A_MAC:
        request.getfixturevalue("mac")
