"""A context imports only the runtime that runs its graphs."""

import pytest

from webnn_native.autotune.lazy_list import LazyList

from ..helpers import RUNTIME_MODULES, in_new_process, require_installed


@pytest.mark.parametrize(("backend", "runtime"), [("auto", "onnxruntime"), ("tflite", "tflite"), ("openvino",) * 2])
def test_no_other_runtime_is_imported_nor_any_telemetry(backend, runtime):
    require_installed(runtime)
    code = """
        import sys
        import webnn_native as webnn

        context = webnn.create_context(backend=sys.argv[1], device="cpu")
        for size in (2, "n"):
            b = webnn.MLGraphBuilder(context)
            context.compute(b.build({"y": b.relu(b.input("x", [size]))}), {"x": [1, 2]})
        print(*sys.modules)
    """
    watched = {*RUNTIME_MODULES.values(), "coremltools", "openvino_telemetry"}
    assert watched & set(in_new_process(code, backend).split()) == {RUNTIME_MODULES[runtime]}


def test_a_lazy_list_makes_each_item_once_and_only_when_it_is_read():
    made = []
    items = LazyList(made.append(number) or number for number in range(5))
    rest = items[1:]
    assert not made
    assert (items[0], bool(rest), next(iter(rest)), made) == (0, True, 1, [0, 1])
    assert (list(rest), items[-1], len(items), bool(items[5:]), made) == ([1, 2, 3, 4], 4, 5, False, [0, 1, 2, 3, 4])
