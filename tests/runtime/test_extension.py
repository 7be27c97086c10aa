import gc
import mmap
import weakref

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from webnn_native import _native


@pytest.mark.parametrize("size", [0, 1, 63, 4097, 1 << 22])
def test_allocations_are_aligned_zeros(size):
    array = np.asarray(_native.allocate(size))
    assert (array.size, array.ctypes.data % 64, array.any(), array.flags.writeable) == (size, 0, False, True)


def test_an_allocation_that_cannot_be_had():
    with pytest.raises(MemoryError):
        _native.allocate(1 << 62)


def test_borrowing_shares_and_holds_the_memory():
    source = np.arange(10, dtype=np.uint8)
    view, owner = np.asarray(_native.borrow(source)), weakref.ref(source)
    assert np.shares_memory(view, source) and not view.flags.writeable
    del source
    gc.collect()
    assert owner() is not None and view.tolist() == list(range(10))
    del view
    assert owner() is None


def test_a_borrowed_owner_cannot_be_resized():
    source = bytearray(8)
    view = _native.borrow(source)
    with pytest.raises(BufferError):
        source.extend(bytes(1000))
    assert len(memoryview(view)) == 8


def test_only_contiguous_memory_is_borrowed():
    with pytest.raises(TypeError, match="contiguous"):
        _native.borrow(np.arange(8)[::2])


@pytest.mark.parametrize("offset", [0, 1, mmap.ALLOCATIONGRANULARITY - 1, mmap.ALLOCATIONGRANULARITY + 3])
def test_mapping_at_any_offset(tmp_path, offset):
    data = np.random.default_rng(0).bytes(offset + 100)
    (path := tmp_path / "wägung 重み.bin").write_bytes(data)
    assert bytes(_native.map_file(path, offset, 100)) == data[offset:]


def test_mapping_what_is_not_there(tmp_path):
    (tmp_path / "short").write_bytes(bytes(10))
    for offset, size in ((0, 11), (10, 1), (2**63, 2**63)):
        with pytest.raises(ValueError):
            _native.map_file(tmp_path / "short", offset, size)
    with pytest.raises(FileNotFoundError):
        _native.map_file(tmp_path / "missing", 0, 1)
    with pytest.raises((OSError, ValueError)):
        _native.map_file(tmp_path, 0, 1)


@given(
    size=st.sampled_from([0, 1, 7, 4095, 4096, 4097, 12289]),
    spoilers=st.lists(
        st.tuples(st.integers(0, 20000), st.sampled_from([2**31, -(2**31) - 1, 2**32, 2**63 - 1, -(2**63)])), max_size=3
    ),
)
def test_narrowing_reports_the_first_value_that_does_not_fit(size, spoilers):
    source = np.resize(np.array([-(2**31), 2**31 - 1, 0, -1, 12345], np.int64), size)
    spoiled = [(index % size, value) for index, value in spoilers] if size else []
    for index, value in spoiled:
        source[index] = value
    target, back = np.empty(size, np.int32), np.empty(size, np.int64)
    assert _native.narrow(source, target) == min((index for index, _ in spoiled), default=None)
    if not spoiled:
        _native.widen(target, back)
        np.testing.assert_array_equal(back, source)


def test_conversion_checks_its_arrays():
    source = np.arange(8, dtype=np.int64)
    misaligned = np.zeros(65, np.uint8)[1:].view(np.int64)
    for arguments in ((source, np.empty(7, np.int32)), (source, source.view(np.int32)[:8])):
        with pytest.raises(ValueError):
            _native.narrow(*arguments)
    for arguments in ((source, np.empty(8, np.int64)), (source[::2], np.empty(4, np.int32))):
        with pytest.raises(TypeError):
            _native.narrow(*arguments)
    with pytest.raises((TypeError, ValueError)):
        _native.narrow(misaligned, np.empty(8, np.int32))


def test_only_arrays_that_a_runtime_can_read_as_they_are_match_a_form():
    x = np.zeros((2, 3), np.float32)
    forms = (("x", x.dtype, x.shape),)
    assert _native.are_like({"x": x.copy()}, forms)
    unaligned = np.zeros(25, np.uint8)[1:].view(np.float32).reshape(2, 3)
    others = [x.tolist(), x.astype(">f4"), x.astype(np.int32), x[:1], x[None], x.T.copy().T, np.ma.array(x), unaligned]
    for inputs in [None, [x], {}, {"y": x}, {"x": x, "y": x}, *({"x": other} for other in others)]:
        assert not _native.are_like(inputs, forms)
