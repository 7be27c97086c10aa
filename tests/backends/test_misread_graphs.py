import pytest

from ..helpers import assert_as_reference, needs
from .misread_graphs import MISREAD


@pytest.mark.filterwarnings("ignore::webnn_native.FallbackWarning")
@pytest.mark.parametrize("case", MISREAD)
def test_agrees_with_the_reference(backend, case):
    x, write = MISREAD[case]
    assert_as_reference(needs(backend), write, x)
