from types import SimpleNamespace

import pytest

from webnn_native.compile.shape_cache import MAX_BYTES_KEPT, MAX_KEPT, ShapeCache


@pytest.mark.parametrize(("size", "count"), [(1, MAX_KEPT), (MAX_BYTES_KEPT // 5, 5), (MAX_BYTES_KEPT, 3)])
def test_executables_are_kept_by_the_memory_that_they_hold(size, count):
    cache = ShapeCache()
    for key in range(100):
        cache.keep(key, SimpleNamespace(held_bytes=size))
    assert [key for key in range(100) if cache.find(key)] == list(range(100 - count, 100))


def test_a_shape_is_compiled_once():
    cache, compiled = ShapeCache(), []
    for key in (1, 2, 1, 2):
        cache.get(lambda key=key: key, lambda key=key: compiled.append(key) or SimpleNamespace(held_bytes=0))
    assert compiled == [1, 2]
