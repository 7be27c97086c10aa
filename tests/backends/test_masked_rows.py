import pytest

from ..helpers import assert_as_reference
from .masked_rows import FILLERS, MASKED, VISIBLE, X


@pytest.mark.parametrize("filler", FILLERS)
@pytest.mark.parametrize("case", MASKED)
def test_a_row_that_is_masked_whole(context, case, filler):
    assert_as_reference(context, lambda *given: MASKED[case](*given, filler), X, VISIBLE)
