"""An option that changes ONNX Runtime's answer changes ours alike, or is refused."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

import webnn_native as webnn
from webnn_native import InferenceSession

from ..helpers import noise
from .test_session import CPU, FEED, Y, assert_all_same, parse, raised

X, W, OTHER = noise(3, 64).reshape(3, 64)
ADD = "(float[N] x) => (float[N] y) { y = Add(x, w) }"
BRANCHES = """(float[N] x) => (float[N] y) { s = Size(x) c = Cast<to=9>(s)
    y = If<then_branch = a () => (float[N] p) { p = Add(x, w) }, else_branch = b () => (float[N] q) { q = Neg(x) }>(c) }
"""


@pytest.fixture
def options(ort):
    return ort.SessionOptions()


def saved(folder, holder="initializer"):
    """A model that adds the weight `w`."""
    model, weight = parse(BRANCHES if holder == "subgraph" else ADD), onnx.numpy_helper.from_array(W, "w")
    if holder == "constant":
        model.graph.node.insert(0, onnx.helper.make_node("Constant", [], ["w"], value=weight))
    else:
        (model.graph.node[2].attribute[0].g if holder == "subgraph" else model.graph).initializer.append(weight)
    onnx.save(model, folder / "m.onnx", save_as_external_data=holder == "file", location="w.bin", size_threshold=0)
    return folder / "m.onnx"


def assert_left_to_baseline(model, options, wanted):
    with pytest.warns(webnn.FallbackWarning, match="own engine"):
        session = InferenceSession(model, options, CPU)
    assert_all_same(session.run(None, {"x": X}), [wanted])
    assert isinstance(session, InferenceSession) and session.model is None
    with pytest.raises(webnn.NotSupportedError):
        InferenceSession(model, options, context=webnn.create_context(device="cpu", fallback=False))


@pytest.mark.parametrize("holder", ["initializer", "constant", "subgraph"])
def test_a_shared_initializer(ort, options, tmp_path, holder):
    path, value = saved(tmp_path, holder), ort.OrtValue.ortvalue_from_numpy(OTHER)
    for _ in range(2):  # Finding out leaves the options as they were.
        assert InferenceSession(path, options, CPU).model is not None
    options.add_initializer("w", value)
    assert_left_to_baseline(path, options, X + OTHER)


@pytest.mark.parametrize("way", ["initializer", "w.bin", "./w.bin"])
def test_external_weights_from_memory(ort, options, tmp_path, way):
    value, content = ort.OrtValue.ortvalue_from_numpy(OTHER), OTHER.tobytes()
    if way == "initializer":
        options.add_external_initializers(["w"], [value])
    elif not hasattr(options, "add_external_initializers_from_files_in_memory"):
        pytest.skip("this release cannot take files from memory")
    else:
        options.add_external_initializers_from_files_in_memory([way], [content], [len(content)])
    path = saved(tmp_path, "file")
    assert InferenceSession(path, ort.SessionOptions(), CPU).model is not None
    assert_left_to_baseline(path, options, ort.InferenceSession(path, options, CPU).run(None, {"x": X})[0])


def test_an_entry_that_changes_the_arithmetic(options, tmp_path):
    options.add_session_config_entry("optimization.enable_gelu_approximation", "1")
    assert_left_to_baseline(saved(tmp_path), options, X + W)


def test_bytes_with_the_folder_of_their_data(options, tmp_path):
    content = saved(tmp_path, "file").read_bytes()
    with pytest.raises(webnn.OperationError, match=r"w\.bin"):
        InferenceSession(content, options, CPU)
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(tmp_path))
    session = InferenceSession(content, options, CPU)
    assert_all_same(session.run(None, {"x": X}), [X + W])
    assert session.model is not None
    with pytest.raises(webnn.OperationError, match="outside the model's folder"):
        InferenceSession(content.replace(b"w.bin", b"../wb"), options, CPU)


@pytest.mark.parametrize("way", ["name", "denotation", "question mark"])
def test_free_dimension_overrides(ort, options, way):
    model = parse("(float[N, M] x) => (y) { y = Neg(x) }")
    dim = model.graph.input[0].type.tensor_type.shape.dim[0]
    if way == "denotation":
        dim.ClearField("dim_param")
        dim.denotation = "DATA_BATCH"
        options.add_free_dimension_override_by_denotation("DATA_BATCH", 3)
    else:
        dim.dim_param = "N" if way == "name" else "?"
        options.add_free_dimension_override_by_name(dim.dim_param, 3)
    options.add_free_dimension_override_by_name("of another model", 7)
    sessions = [kind(model.SerializeToString(), options, CPU) for kind in (InferenceSession, ort.InferenceSession)]
    for session in sessions:
        assert [arg.shape for arg in (*session.get_inputs(), *session.get_outputs())] == [[3, "M"]] * 2
        assert_all_same(session.run(None, {"x": FEED["x"]}), [-FEED["x"]])
    ours, theirs = (raised(lambda session=session: session.run(None, {"x": noise(2, 4)})) for session in sessions)
    assert isinstance(ours, type(theirs)) and sessions[0].model is not None


def test_an_exporter_sees_which_sizes_baseline_cannot_infer(ort, options):
    text = """(float[N, 4] x) => (float[N, "lost"] y, float[N, "found"] z) <int64[1] one = {1}> {
        s = Shape(x) t = Div(s, one) y = Reshape(x, t) z = Neg(x) }"""
    content, options.graph_optimization_level = parse(text).SerializeToString(), ort.GraphOptimizationLevel(0)
    for kind in (InferenceSession, ort.InferenceSession):
        assert [arg.shape for arg in kind(content, options, CPU).get_outputs()] == [["N", "lost"], ["N", 4]]
    assert InferenceSession(content, providers=CPU).get_outputs()[0].shape == ["N", 4]


def test_the_optimised_model_is_written_and_may_be_in_baselines_own_format(options, tmp_path):
    options.optimized_model_filepath = str(tmp_path / "m.ort")
    assert InferenceSession(saved(tmp_path), options, CPU).model is not None
    assert_left_to_baseline(tmp_path / "m.ort", None, X + W)


def test_a_profile(options, path, monkeypatch):
    monkeypatch.chdir(path.parent)
    options.enable_profiling = True
    (session := InferenceSession(path, options, CPU)).run(None, FEED)
    file = Path(session.end_profiling()).absolute()
    assert [event["name"] for event in json.loads(file.read_text())].count("model_run") == 1
    assert options.enable_profiling and set(path.parent.iterdir()) == {path, file}


def test_an_initializer_is_fed_directly_or_by_a_lora_adapter(ort, path):
    model = onnx.load(path)
    model.graph.input.append(onnx.helper.make_tensor_value_info("w", onnx.TensorProto.FLOAT, [4]))
    session, options = InferenceSession(model.SerializeToString(), providers=CPU), ort.RunOptions()
    assert_all_same(session.run(["y"], FEED, options), [Y])
    assert [(arg.name, arg.shape) for arg in session.get_overridable_initializers()] == [("w", [4])]
    assert_all_same(session.run(["y"], FEED | {"w": np.zeros(4, np.float32)}), [FEED["x"]])
    stored, adapter, zeros = ort.AdapterFormat(), ort.LoraAdapter(), np.zeros(4, np.float32)
    stored.set_parameters({"w": ort.OrtValue.ortvalue_from_numpy(zeros)})
    stored.export_adapter(file := str(path.with_suffix(".onnx_adapter")))
    adapter.Load(file)
    options.add_active_adapter(adapter)
    with pytest.warns(webnn.FallbackWarning, match="LoRA"):
        assert_all_same(session.run(["y"], FEED, options), [FEED["x"]])
    assert_all_same(session.run(["y"], FEED), [Y])
