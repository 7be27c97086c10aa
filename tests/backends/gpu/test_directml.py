import itertools
import sys

import numpy as np
import pytest

import webnn_native as webnn
from webnn_native.backends.onnxruntime.directml import Adapter, choose_adapter
from webnn_native.backends.onnxruntime.directml_table import DIRECTML_TABLE
from webnn_native.formats.onnx.model import write_model
from webnn_native.ops import OPERATORS
from webnn_native.ops.samples import sample_graphs, second_types

from ..misread_graphs import MISREAD
from .graphs import assert_as_reference, noise

_INTEGRATED, _DISCRETE = Adapter(0, "Intel(R) UHD Graphics 630", 1), Adapter(1, "NVIDIA GeForce RTX 4090", 0)
_SOFTWARE = Adapter(2, "Microsoft Basic Render Driver", 2)
_LAPTOP = [_INTEGRATED, _DISCRETE, _SOFTWARE]


@pytest.mark.parametrize(
    ("power", "wanted", "chosen"),
    [
        ("default", None, _INTEGRATED),
        ("high-performance", None, _DISCRETE),
        ("low-power", None, _INTEGRATED),
        ("low-power", 1, _DISCRETE),
        ("default", "1", _DISCRETE),
        ("default", "nvidia", _DISCRETE),
        ("default", 4090, _DISCRETE),
    ],
)
def test_choice_of_adapter(power, wanted, chosen, monkeypatch):
    monkeypatch.setenv("WEBNN_NATIVE_ALLOW_SOFTWARE_GPU", "1")
    assert choose_adapter(_LAPTOP, power, wanted) == chosen


@pytest.mark.parametrize(
    ("adapters", "wanted", "error", "message"),
    [
        ([], None, webnn.NotSupportedError, "install your GPU's driver"),
        (_LAPTOP, 3, webnn.NotSupportedError, r"no adapter 3.*1 \(NVIDIA"),
        (_LAPTOP, 2, webnn.NotSupportedError, "is a software one"),
        (_LAPTOP, 1.5, TypeError, "a number or a part of a name"),
    ],
)
def test_adapter_that_cannot_be_had(adapters, wanted, error, message, monkeypatch):
    monkeypatch.delenv("WEBNN_NATIVE_ALLOW_SOFTWARE_GPU", raising=False)
    with pytest.raises(error, match=message):
        choose_adapter(adapters, "default", wanted)


@pytest.mark.skipif(sys.platform == "win32", reason="this is Windows")
def test_it_says_that_it_needs_windows():
    with pytest.raises(webnn.NotSupportedError, match="needs Windows"):
        webnn.create_context(backend="directml")


def test_the_adapter_option_reaches_the_runtime(directml):
    context = webnn.create_context(backend=directml, backend_options={"adapter": 0}, fallback=False)
    assert_as_reference(context, lambda b, x: b.tanh(x), x=noise(5))
    with pytest.raises(webnn.NotSupportedError, match=r"there are: 0 \("):
        webnn.create_context(backend=directml, backend_options={"adapter": "no such card"})


def _version_at_21(kernel):
    import onnx

    return (
        onnx.defs.get_schema(kernel.op_name, 21).since_version
        if not kernel.domain and onnx.defs.has(kernel.op_name, 21)
        else kernel.version_range[0]
    )


def test_every_kernel_of_the_table_is_in_the_wheels_registry(directml):
    import onnx
    from onnxruntime.capi._pybind_state import get_all_opkernel_def

    registry = {}
    for kernel in get_all_opkernel_def():
        # A kernel serves only the version of the operator that it starts at, whatever the end of its range says.
        if kernel.provider == "DmlExecutionProvider" and kernel.version_range[0] == _version_at_21(kernel):
            registry.setdefault(kernel.op_name, set()).update(*kernel.type_constraints.values())
    needed = set()
    for op in DIRECTML_TABLE.keys() & OPERATORS:
        support = DIRECTML_TABLE[op]
        for key in itertools.product(support.types, second_types(op)[:1], (3,) if op in ("gru", "lstm") else (2, 4)):
            for graph in [graph for graph in sample_graphs(op, *key) if support.covers(graph.nodes[0])][:1]:
                model = onnx.shape_inference.infer_shapes(write_model(graph, lambda weight: ("unread", 0)).proto).graph
                types = {v.name: v.type.tensor_type.elem_type for v in (*model.input, *model.value_info)}
                for node in model.node:
                    if first := types.get(node.input[node.op_type == "Where"]):
                        needed.add((node.op_type, f"tensor({onnx.TensorProto.DataType.Name(first).lower()})"))
    assert len(needed) > 300
    assert not {(op, data_type) for op, data_type in needed if data_type not in registry.get(op, ())}


@pytest.mark.parametrize("axis", range(4))
def test_a_scale_for_each_channel(directml, axis):
    shape = [size if index == axis else 1 for index, size in enumerate((3, 3, 3, 3))]

    def write(b, x):
        return b.dequantize_linear(x, b.constant(noise(*shape)), b.constant(np.full(shape, 3, np.int8)))

    context = webnn.create_context(backend=directml, fallback=False)
    assert_as_reference(context, write, x=(noise(3, 3, 3, 3) * 30).astype(np.int8))


def test_bounds_and_fillers_beyond_a_float(directml):
    def write(b, x):
        return b.pad(b.clamp(x, max_value=2**40 + 1), [1], [1], value=2**30 + 1)

    context = webnn.create_context(backend=directml, fallback=False)
    x = np.array([2**41, -(2**41), 2**31, 5], np.int64)
    if "int64" in context.op_support_limits()["add"]["a"]["data_types"]:
        assert_as_reference(context, write, x=x)
    else:  # This adapter gets int64 wrong.
        with pytest.raises((webnn.NotSupportedError, OverflowError), match="fit int32"):
            assert_as_reference(context, write, x=x)


@pytest.mark.parametrize("x", [np.array([[300, -500, 60000]], np.float16), noise(3, 1)], ids=["float16", "of one"])
def test_normalisations_that_its_kernel_gets_wrong(directml, x):
    def write(b, x):
        image = b.reshape(x, [1, x.shape[0], 1, x.shape[1]])
        both = b.layer_normalization(image, axes=[3]) + b.instance_normalization(image)
        return b.round_even(b.cast(both, "float32") * 10)

    assert_as_reference(webnn.create_context(backend=directml, fallback=False), write, x=x)


def test_an_operator_that_is_fused_with_its_quantisation(directml):
    def write(b, x):
        def parameters(scale):
            return b.constant(np.full((1, 1), scale, np.float32)), b.constant(np.zeros((1, 1), np.uint8))

        parts = [b.dequantize_linear(part, *parameters(0.25)) for part in (x, b.constant(np.ones((3, 3), np.uint8)))]
        return b.dequantize_linear(b.quantize_linear(b.relu(b.concat(parts, 1)), *parameters(0.125)), *parameters(1))

    context = webnn.create_context(backend=directml, fallback=False)
    assert_as_reference(context, write, x=np.arange(15, dtype=np.uint8).reshape(3, 5))


def test_a_choice_between_a_dequantised_value_and_a_scalar(directml):
    def write(b, x, other):
        floats = b.dequantize_linear(x, b.constant(np.full(1, 0.5, np.float32)), b.constant(np.ones(1, np.int8)))
        return b.where(b.constant(np.array([1, 0, 0], np.uint8)), other, floats)

    context = webnn.create_context(backend=directml, fallback=False)
    assert_as_reference(context, write, x=np.arange(3, dtype=np.int8), other=np.array(7, np.float32))


@pytest.mark.parametrize(
    "case",
    [
        "filter with scales on its last axis",
        "dilated average of bytes",
        "zero to the power of zero",
        "each to its own power",
    ],
)
def test_graphs_that_its_optimisers_misread(directml, case):
    x, write = MISREAD[case]
    assert_as_reference(webnn.create_context(backend=directml, fallback=False), write, x=x)
