"""Signatures, dynamic shapes, control flow, and files that are damaged."""

import contextlib
import pickle
import re

import numpy as np
import pytest

import webnn_native as webnn
from webnn_native.importers.tflite import control_flow
from webnn_native.importers.tflite import schema as ours

from ...helpers import floats, noise
from .models import Writer, assert_as_baseline, ints, make, on_reference, schema
from .test_operators import CASES, written
from .test_weights import blockwise_network, quantized_network, sparse_network


def test_the_tables_are_those_of_the_schema():
    assert all(getattr(schema.BuiltinOperator, name) == number for number, name in ours.OPERATORS.items())
    assert all(getattr(schema.TensorType, name.upper()) == number for number, name in ours.TYPES.items())
    tables = {number: name for name, number in vars(schema.BuiltinOptions).items()}
    for number, fields in ours.OPTIONS.items():
        theirs = iter(name.lower() for name in vars(make(tables[number])))
        for name in re.findall(r"(\w+):", fields):
            assert any(name.replace("_", "") in other for other in theirs), (tables[number], name)


def flattening():
    """What converters write for a flatten after a dynamic batch."""
    w = Writer()
    x = w.input(noise(1, 3, 4), dynamic=[0], name="x")
    shape = w.op("SHAPE", x, out="int32", table="Shape", outType=2)
    batch = w.op("STRIDED_SLICE", shape, ints(0), ints(1), ints(1), out="int32", table="StridedSlice", shrinkAxisMask=1)
    flat = w.op("RESHAPE", x, w.op("PACK", batch, np.int32(-1), out="int32", table="Pack", valuesCount=2))
    w.op("TANH", flat, out=w.tensor(name="y"))
    return w


@pytest.mark.parametrize("batch", [1, 5])
def test_a_dynamic_batch_stays_a_name(context, batch):
    model = assert_as_baseline(flattening(), {"x": noise(batch, 3, 4)}, context=context)
    assert (model.inputs["x"].shape, model.outputs["y"].shape) == (("batch", 3, 4), ("batch", 12))


def test_it_converts_with_fixed_dimensions_and_pickles(tmp_path):
    model, feeds = on_reference(flattening().content(), dims={"batch": 2}), {"x": noise(2, 3, 4)}
    model.build().export(tmp_path / "m.onnx")
    for again in (on_reference(tmp_path / "m.onnx"), pickle.loads(pickle.dumps(model))):
        np.testing.assert_allclose(again.run(feeds)["y"], np.tanh(feeds["x"]).reshape(2, 12), 1e-6)


def test_signatures_name_the_ends_and_can_be_chosen():
    w, signatures = Writer(), []
    for index, (key, code) in enumerate([("negate", "NEG"), ("serving_default", "ABS")]):
        if index:
            w.begin()
        x = w.input(floats([1, -2]))
        y = w.op(code, w.op("FLOOR", x, out=w.tensor(name=f"inner{index}")))
        ends = [make("TensorMap", name="a", tensorIndex=x)], [make("TensorMap", name="b", tensorIndex=y)]
        signatures.append(make("SignatureDef", signatureKey=key, subgraphIndex=index, inputs=ends[0], outputs=ends[1]))
    w.model.signatureDefs = signatures
    for outputs, expected in ((None, {"b": [1, 3]}), (["negate"], {"b": [-1, 3]}), (["inner0"], {"inner0": [1, -3]})):
        results = on_reference(w.content(), outputs=outputs).run({"a": [1.5, -2.5]})
        assert {name: array.tolist() for name, array in results.items()} == expected
    with pytest.raises(TypeError, match=r"no values named \['c'\].*negate"):
        on_reference(w.content(), outputs=["c"])


def test_an_index_out_of_range_is_an_error():
    w = Writer()
    w.op("GATHER", noise(10, 2), w.input(ints(3), name="ids"), table="Gather")
    with pytest.raises(IndexError, match=r"ids.*99"):
        on_reference(w.content()).run({"ids": [99]})


def test_metadata_is_the_entries_that_are_text():
    w = flattening()
    for name, data in (("alphabet", "äb\0\0".encode()), ("binary", b"\x1c\0\0\0M001\xff")):
        w.model.buffers.append(make("Buffer", data=np.frombuffer(data, np.uint8)))
        w.model.metadata = [*(w.model.metadata or ()), make("Metadata", name=name, buffer=len(w.model.buffers) - 1)]
    assert on_reference(w.content()).metadata == {"alphabet": "äb"}


def counted_loop(step=1):
    w = Writer()
    outputs = [w.tensor("int32"), w.tensor(shape=[3])]
    w.op("WHILE", np.int32(0), w.input(noise(3)), out=outputs, table="While", condSubgraphIndex=1, bodySubgraphIndex=2)
    w.begin()
    count, _ = w.input(np.int32(0)), w.input(noise(3))
    w.op("LESS", count, np.int32(4), out="bool")
    w.begin()
    count, x = w.input(np.int32(0)), w.input(noise(3))
    w.graph.outputs = [w.op("ADD", count, np.int32(step), out="int32", table="Add"), w.op("COS", x)]
    return w


def test_a_counted_loop_is_unrolled():
    assert_as_baseline(counted_loop())


def test_an_endless_loop_is_not_unrolled(monkeypatch):
    monkeypatch.setattr(control_flow, "MAX_UNROLLED_OPERATORS", 100)
    with pytest.raises(webnn.NotSupportedError, match="WHILE that unrolls to over 100"):
        on_reference(counted_loop(step=0).content()).build()


@pytest.mark.parametrize("condition", [False, True])
def test_a_branch_on_an_input(condition):
    w = Writer()
    w.op("IF", w.input(np.array([condition])), w.input(noise(3)), table="If", thenSubgraphIndex=1, elseSubgraphIndex=2)
    for code in ("NEG", "EXP"):
        w.begin()
        w.op(code, w.input(noise(3)))
    assert_as_baseline(w)


def test_a_composite_is_its_decomposition():
    w = Writer()
    w.op("STABLEHLO_COMPOSITE", w.input(noise(3)))
    w.graph.operators[0].builtinOptions2Type = schema.BuiltinOptions2.StableHLOCompositeOptions
    options = {"name": "mine", "decompositionSubgraphIndex": 1, "compositeAttributes": [0]}
    w.graph.operators[0].builtinOptions2 = make("StableHLOCompositeOptions", **options)
    w.begin()
    w.op("NEG", w.input(noise(3)))
    assert_as_baseline(w)


def test_all_that_is_in_the_way_is_named_at_once():
    w = Writer()
    w.op("RFFT2D", w.op("CUSTOM", w.input(noise(3)), custom="Mine"), out=["float32", "int16"])
    with pytest.raises(webnn.NotSupportedError, match=r"output of int16.*'Mine'.*RFFT2D"):
        on_reference(w.content())


def test_tables_that_share_their_children_are_refused():
    class Shared:
        def __init__(self, table):
            self.table, self.position = table, None

        def Pack(self, builder):
            self.position = self.position or self.table.Pack(builder)
            return self.position

    w = flattening()
    w.graph.tensors += [Shared(make("Tensor"))] * 1000
    w.model.subgraphs = [Shared(w.graph)] * 1000
    with pytest.raises(webnn.OperationError, match="over and over"):
        on_reference(w.content())


def test_a_file_that_is_cut_short():
    content = quantized_network().content()
    for length in range(8, len(content) - 16, 61):
        with pytest.raises(webnn.OperationError, match="cannot read"):
            on_reference(content[:length])


def damaged_files(count, seed=0):
    """Small numbers in aligned words reach much further than random bytes, which mostly break an offset."""
    random = np.random.default_rng(seed)
    networks = [flattening(), counted_loop(), quantized_network(), sparse_network(), blockwise_network()[0]]
    contents = [w.content() for w in networks] * 10 + [written(*case).content() for case in CASES]
    for _ in range(count):
        words = np.frombuffer(contents[random.integers(len(contents))], np.int32).copy()
        small = np.flatnonzero(np.abs(words) < 8)
        for _ in range(random.integers(1, 3)):
            if random.random() < 0.7:
                words[random.choice(small)] = random.choice([-(2**31), -2, -1, 0, 1, 2, 3, 5, 70000, 2**31 - 1])
            else:
                words.view(np.uint8)[random.integers(8, words.nbytes)] = random.integers(256)
        yield words.tobytes()


def test_a_damaged_file_loads_or_gets_one_of_our_errors(monkeypatch):
    monkeypatch.setattr(control_flow, "MAX_UNROLLED_OPERATORS", 100)
    loaded = 0
    for content in damaged_files(1500):
        with contextlib.suppress(webnn.OperationError, webnn.NotSupportedError):
            loaded += bool(on_reference(content))
    assert 100 < loaded < 1000
