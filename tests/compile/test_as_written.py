"""Models that ONNX Runtime runs whole, and what they have to keep of a translated model's behaviour."""

import _thread
import asyncio
import os
import signal
import sys
import threading

import numpy as np
import onnx
import psutil
import pytest

import webnn_native as webnn
from webnn_native.backends.interrupts import interruptibly
from webnn_native.compile import model as compiled_model

from ..helpers import in_new_process, needs
from ..importers.onnx.models import assert_matches_baseline, assert_same, baseline, floats, save
from ..importers.onnx.test_host import BODIES, PICKED, WEIGHTS

pytestmark = pytest.mark.filterwarnings("ignore::webnn_native.FallbackWarning")

ENDLESS = """g (float[2] x) => (float[2] y) {
    y = Loop(, yes, x) <body = l (int64 i, bool c, float[2] v) => (bool go, float[2] u) {
        go = Identity(c) u = Neg(v) }> }"""


def appending(item):
    return f"""g (int64 n, float[6] x) => (seq(float[]) y, float[6] last) {{ e = SequenceEmpty<dtype=1>()
        y, last = Loop(n, yes, e, x) <body = l (int64 i, bool c, seq(float[]) q, float[6] v)
            => (bool go, seq(float[]) r, float[6] u) {{ go = Identity(c) u = Add(v, x) {item}
            r = SequenceInsert(q, item) }}> }}"""


@pytest.fixture
def context():
    made = needs("onnxruntime", threads=2)
    if not compiled_model.runs_models_as_written(made._candidates.first):
        pytest.skip("this release of ONNX Runtime gets translations only")
    return made


def is_whole(model):
    return any("runs the whole model" in record.reason for record in model.placement)


@pytest.mark.parametrize("name", BODIES)
def test_a_model_with_steps_is_one_session(context, tmp_path, name):
    text = f"g (float[n, 4] x) => (y) {{ sine = Sin(x) {BODIES[name].replace('(x', '(sine')} }}"
    path = save(tmp_path, text, step=np.float32(1.5), **WEIGHTS)
    assert is_whole(assert_matches_baseline(context, path, {"x": floats(3, 4) + 1}, {"x": floats(5, 4) - 0.5}))


def test_one_graph_and_a_lower_precision_are_translated(context, tmp_path):
    model = webnn.load(save(tmp_path, "g (float[n] x) => (y) { y = Relu(x) }"), context)
    model.run({"x": floats(2)})
    rounded = webnn.load(save(tmp_path, PICKED, **WEIGHTS), needs("onnxruntime", precision="int8"))
    rounded.run({"x": floats(2, 4)})
    assert not is_whole(model) and not is_whole(rounded)


def test_inputs_are_converted_and_checked(context, tmp_path):
    model, x = webnn.load(path := save(tmp_path, PICKED, **WEIGHTS), context, dims={"n": 5}), floats(5, 4)
    with pytest.raises(TypeError, match=r"input 'x' must have the shape \[5, 4\]"):
        model.run({"x": floats(3, 4)})
    for given in (x.tolist(), x.astype(">f4"), np.asfortranarray(x), x.astype(np.float64)):
        assert_same(model.run({"x": given}), baseline(path, {"x": x}))
        assert is_whole(model)
    with pytest.raises(TypeError, match=r"input 'x' must have the shape \[5, 4\]"):
        model.run({"x": floats(3, 4)})


def test_a_bad_index_is_an_index_error(context, tmp_path):
    text = "g (float[4] x, int64[n] i) => (y) { a = Gather(x, i) y = NonZero(a) }"
    with pytest.raises(IndexError, match="'i' gives the index 9"):
        webnn.load(save(tmp_path, text), context).run({"x": floats(4), "i": [9]})


def test_outputs_share_no_memory(context, tmp_path):
    text = """g (float[2] x) => (float[2] x, float[2] k, float[2] y, float[2] z, int64[1, m] i) {
        y = Neg(x) z = Identity(y) i = NonZero(x) }"""
    model, feeds = webnn.load(path := save(tmp_path, text, k=floats(2)), context), {"x": np.float32([3, 4])}
    for array in model.run(feeds).values():
        array *= 2
    assert_same(model.run(feeds), baseline(path, {"x": np.float32([3, 4])}))


def test_the_placement_follows_the_branch_of_the_last_run(context, tmp_path):
    text = """g (float[n] x, bool c) => (y) { y = If(c) <then_branch = a () => (float[] r) { r = Relu(x) },
        else_branch = b () => (float[] r) { r = Tanh(x) }> }"""
    model = webnn.load(save(tmp_path, text), context)
    for condition, op in ((True, "relu"), (False, "tanh"), (True, "relu")):
        model.run({"x": floats(100), "c": np.array(condition)})
        assert [record.op for record in model.placement if record.backend] == [op] and is_whole(model)


@pytest.mark.parametrize("type", ["int32", "int64"])
def test_no_division_kills_the_process(context, tmp_path, type):
    text = f"g ({type}[n] a, {type}[n] b) => (q, r, i) {{ q = Div(a, b) r = Mod(a, b) i = NonZero(a) }}"
    model, least = webnn.load(save(tmp_path, text), context), np.iinfo(type).min
    results = model.run({"a": [least, 7, -7, 7], "b": [-1, -1, 2, -2]})
    assert (results["q"].tolist(), results["r"].tolist()) == ([least, -7, -3, -3], [0, 0, 1, -1]) and is_whole(model)
    assert model.run({"a": [7, 7], "b": [0, 2]})["q"].tolist() == [0, 3]


HIDDEN_DIVISIONS = {
    "after another domain": "{ u = com.microsoft.ExpandDims(a, zero) v = com.microsoft.ExpandDims(b, zero)"
    "q = Div(u, v) i = NonZero(a) }",
    "in a function": '{ q = local.Ratio(a, b) i = NonZero(a) } <domain: "local", opset_import: ["": 21]>'
    "Ratio (u, v) => (w) { w = Div(u, v) }",
    "beside a constant of its name": "{ i = NonZero(a) top = ReduceMax<keepdims=0>(a) c = Cast<to=9>(top) q = If(c) <"
    "then_branch = t () => (r) { d = Identity(b) r = Div(a, d) },"
    "else_branch = e () => (r) { d = Constant<value = TYPE {2}>() r = Div(a, d) }> }",
    "of a rank from data": "{ i = NonZero(a) row = Slice(i, start, start) axes = Reshape(row, flat) "
    "u = Unsqueeze(a, axes) q = Div(u, b) }",
}


@pytest.mark.parametrize("backend", ["onnxruntime", "reference"])
@pytest.mark.parametrize("type", ["int32", "float"])
@pytest.mark.parametrize("name", HIDDEN_DIVISIONS)
def test_nor_does_one_whose_type_is_hidden(context, tmp_path, name, type, backend):
    text = f"g ({type}[4] a, {type}[4] b) => (q, i) {HIDDEN_DIVISIONS[name].replace('TYPE', type)}"
    path = save(tmp_path, text, zero=np.int32(0), start=np.int64([0]), flat=np.int64([-1]))
    model, least = webnn.load(path, needs(backend)), -(2**31)
    quotients = model.run({"a": [least, 7, -8, 0], "b": [-1, -1, 2, 5]})["q"]
    assert quotients.ravel().tolist() == [least if type == "int32" else -least, -7, -4, 0]
    assert is_whole(model) == (backend == "onnxruntime")


@pytest.mark.parametrize("op", ["MatMulInteger", "ConvInteger"])
@pytest.mark.parametrize("is_fed", [False, True])
def test_integer_sums_are_exact(context, tmp_path, op, is_fed):
    x, w = ((4, 1025), (1025, 16)) if op == "MatMulInteger" else ((1, 1025, 2, 2), (16, 1025, 1, 1))
    fed = f", int8{list(w)} w" if is_fed else ""
    text = f"g (uint8{list(x)} x {fed}) => (y, i) {{ y = {op}(x, w) i = NonZero(x) }}"
    weights = {"w": np.full(w, 127, np.int8)}
    model = webnn.load(save(tmp_path, text, **({} if is_fed else weights)), context)
    assert (model.run({"x": np.full(x, 255, np.uint8), **(weights if is_fed else {})})["y"] == 1025 * 255 * 127).all()


ITEMS = {
    "of one shape": "item = Mul(u, u)",
    "scalars": "item = ReduceSum<keepdims=0>(u)",
    "growing": "end = Unsqueeze(i, start) item = Slice(u, start, end)",
    "of one size": "k = Mod(i, two) shape = Gather(shapes, k) item = Reshape(u, shape)",
}


@pytest.mark.parametrize("item", ITEMS)
@pytest.mark.parametrize("backend", ["onnxruntime", "reference"])
def test_a_loop_that_appends(context, tmp_path, item, backend):
    path = save(tmp_path, appending(ITEMS[item]), yes=True, start=[0], two=2, shapes=[[2, 3], [3, 2]])
    model = webnn.load(path, needs(backend))
    for count in (1, 4, 0, 3):
        feeds = {"n": np.array(count), "x": floats(6)}
        found, expected = model.run(feeds), baseline(path, feeds)
        assert type(found["y"]) is list and len(found["y"]) == count
        assert_same(*({**dict(enumerate(results["y"])), "last": results["last"]} for results in (found, expected)))
    if backend == "onnxruntime":
        is_stacked = model._live()[1]._as_written._whole._first is not None
        assert is_whole(model) and is_stacked == (item in ("of one shape", "scalars"))


@pytest.mark.usefixtures("interruptible")
def test_an_endless_loop_yields_to_ctrl_c(context, tmp_path):
    model = webnn.load(save(tmp_path, ENDLESS, yes=True), context)
    for seconds in (0.1, 1):
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(seconds, _thread.interrupt_main).start()
            model.run({"x": floats(2)})
    assert model._live()[1]._as_written is not None


@pytest.mark.skipif(sys.platform == "win32", reason="its event loops have no signal handlers")
def test_an_event_loop_still_gets_its_signals():
    async def main():
        handled = asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, handled.set)
        interruptibly(lambda: os.kill(os.getpid(), signal.SIGUSR1), pytest.fail)
        return await asyncio.wait_for(handled.wait(), 60)

    assert asyncio.run(main())


@pytest.mark.parametrize("backend", ["onnxruntime", "tflite"])
def test_threads_do_not_grow_with_the_steps(tmp_path, backend):
    steps = " ".join(f"p{i} = Greater(x{i}, t) c{i} = Compress(x{i}, p{i}) x{i + 1} = Neg(c{i})" for i in range(12))
    path, context = (
        save(tmp_path, f"g (float[n] x0) => (x12) {{ {steps} }}", t=np.float32(-9)),
        needs(backend, threads=4),
    )
    before, model = psutil.Process().num_threads(), webnn.load(path, context)
    assert_same(model.run({"x0": floats(5)}), {"x12": floats(5)})
    assert psutil.Process().num_threads() - before <= 4


def test_fastest_times_the_whole_against_the_pieces(context, tmp_path, monkeypatch):
    monkeypatch.setattr(compiled_model, "_LEAST_SECONDS_IN_PIECES", 0)
    model = assert_matches_baseline(needs("fastest"), save(tmp_path, PICKED, **WEIGHTS), {"x": floats(5, 4)})
    assert any("fastest: whole" in record.reason and "in pieces" in record.reason for record in model.placement)


def test_a_warm_start_does_without_onnx(context, tmp_path):
    path = save(tmp_path, PICKED, **(WEIGHTS | {"w": np.ones((4, 2), np.float32)}))
    code = """
        import sys, warnings, webnn_native as webnn
        warnings.simplefilter("ignore")
        model = webnn.load(sys.argv[1], webnn.create_context(backend="onnxruntime", cache_dir=sys.argv[2]))
        y = model.run({"x": [[1, 2, 3, 4]]})["y"]
        print(y.tolist(), "whole" in model.placement[0].reason, "onnx" in sys.modules)
    """
    printed = [in_new_process(code, str(path), str(tmp_path / "cache")) for _ in range(2)]
    assert printed == ["[[10.0, 10.0]] True True\n", "[[10.0, 10.0]] True False\n"]


def test_a_function_reads_its_data_from_the_models_folder(context, tmp_path):
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 20, "local": 1]>
        g (float[4] x) => (float[4] y, int64[1, n] i) { y = local.Shifted(x) i = NonZero(x) }
        <domain: "local", opset_import: ["": 20]> Shifted (a) => (b) {
            k = Constant<value=float {0}>() b = Add(a, k) }""")
    tensor = model.functions[0].node[0].attribute[0].t
    tensor.CopyFrom(onnx.TensorProto(data_type=tensor.FLOAT, dims=[4], data_location=tensor.EXTERNAL))
    tensor.external_data.add(key="location", value="k.bin")
    (tmp_path / "k.bin").write_bytes(floats(4).tobytes())
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    loaded = webnn.load(tmp_path / "m.onnx", context)
    assert_same({"y": loaded.run({"x": np.ones(4)})["y"]}, {"y": floats(4) + 1})
    assert is_whole(loaded)
