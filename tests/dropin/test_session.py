"""`InferenceSession`, side by side with ONNX Runtime's own."""

import pickle
import queue

import numpy as np
import onnx
import pytest

import webnn_native as webnn
from webnn_native import InferenceSession

from ..helpers import in_new_process, noise, require_installed

CPU = ["CPUExecutionProvider"]
FEED = {"x": noise(3, 4), "i": np.array([2, -1])}
Y = FEED["x"] + np.float32([1, 2, 3, 4])


@pytest.fixture
def both(ort, path):
    return InferenceSession(path, providers=CPU), ort.InferenceSession(path, providers=CPU)


def assert_all_same(ours, theirs):
    assert type(ours) is list and len(ours) == len(theirs)
    for a, b in zip(ours, theirs):
        np.testing.assert_array_equal(a, b, strict=True)


def raised(action):
    with pytest.raises(Exception) as caught:
        action()
    return caught.value


def test_it_describes_a_model_alike(both):
    def described(session):
        meta = session.get_modelmeta()
        return (
            [(arg.name, arg.type, arg.shape) for arg in (*session.get_inputs(), *session.get_outputs())],
            {name: getattr(meta, name) for name in dir(both[1].get_modelmeta()) if not name.startswith("_")},
            session.get_providers(),
            session.get_provider_options(),
            session.get_overridable_initializers(),
            session.get_session_options().intra_op_num_threads,
            session.end_profiling(),
        )

    assert described(both[0]) == described(both[1])


@pytest.mark.parametrize("names", [None, [], ["z"], ("positive", "y", "y")])
def test_it_answers_alike(ort, both, names):
    as_lists = {name: array.tolist() for name, array in FEED.items()}
    as_values = {name: ort.OrtValue.ortvalue_from_numpy(array) for name, array in FEED.items()}
    for feed in (FEED, as_lists, as_values, FEED | {"x": noise(4, 3).T}):
        assert_all_same(*(session.run(names, feed) for session in both))
    values = [[value.numpy() for value in session.run_with_ort_values(names, as_values)] for session in both]
    assert_all_same(*values)


@pytest.mark.parametrize(
    ("names", "feed"),
    [
        (None, {"x": FEED["x"]}),
        (None, FEED | {"other": FEED["x"]}),
        (None, FEED | {"x": noise(3, 5)}),
        (None, FEED | {"x": noise(4)}),
        (None, FEED | {"x": FEED["x"].astype(np.float64)}),
        (None, FEED | {"i": np.int32([0])}),
        (None, FEED | {"i": np.array([3])}),
        (["other"], FEED),
    ],
)
def test_a_bad_run_raises_what_clients_catch(both, names, feed):
    ours, theirs = (raised(lambda session=session: session.run(names, feed)) for session in both)
    assert isinstance(ours, type(theirs)) and type(pickle.loads(pickle.dumps(ours))) is type(ours)


def test_a_bad_model_raises_what_clients_catch(ort, path):
    for model in (path.with_name("missing.onnx"), b"not a model", path.read_bytes().replace(b"Add", b"Odd"), 7):
        ours, theirs = (raised(lambda k=k, m=model: k(m)) for k in (InferenceSession, ort.InferenceSession))
        assert isinstance(ours, type(theirs)) and isinstance(ours, webnn.WebNNError | TypeError)


def test_one_name_for_axes_of_two_sizes():
    text = '<ir_version: 9, opset_import: ["": 18]> g (float[N] a, float[N] b) => (y) { y = Concat<axis=0>(a, b) }'
    session, a, b = InferenceSession(onnx.parser.parse_model(text).SerializeToString(), None, CPU), noise(2), noise(3)
    for second in (a, b, a):
        assert_all_same(session.run(None, {"a": a, "b": second}), [np.concatenate([a, second])])


def test_a_terminated_run(ort, both):
    (options := ort.RunOptions()).terminate = True
    ours, theirs = (raised(lambda session=session: session.run(None, FEED, options)) for session in both)
    assert isinstance(ours, type(theirs))


def test_run_async(path):
    session, calls = InferenceSession(path.read_bytes(), providers=CPU), queue.Queue()
    session.run_async(["y"], FEED, lambda *arguments: calls.put(arguments), "mine")
    outputs, *rest = calls.get(timeout=60)
    assert_all_same(outputs, [Y])
    assert rest == ["mine", ""]
    session.run_async(["y"], FEED | {"x": noise(2)}, lambda *arguments: calls.put(arguments), None)
    outputs, _, error = calls.get(timeout=60)
    assert outputs == [] and "shape" in error


def test_io_binding_reads_and_writes_the_clients_memory(ort, both):
    def use(session):
        x, y, positive = FEED["x"].copy(), np.zeros((3, 4), np.float32), np.zeros((3, 4), bool)
        binding = session.io_binding()
        binding.bind_input("x", "cpu", 0, onnx.TensorProto.FLOAT, x.shape, x.ctypes.data)
        binding.bind_cpu_input("i", FEED["i"])
        binding.bind_output("z")
        binding.bind_output("y", "cpu", 0, np.float32, y.shape, y.ctypes.data)
        binding.bind_ortvalue_output("positive", ort.OrtValue.ortvalue_from_numpy(positive))
        x *= -2
        session.run_with_iobinding(binding)
        assert all(isinstance(value, ort.OrtValue) for value in binding.get_outputs())
        results = [y, positive, *binding.copy_outputs_to_cpu(), *(v.numpy().copy() for v in binding.get_outputs())]
        binding.bind_output("y", "cpu", 0, np.float32, [2, 4], y.ctypes.data)
        return results, raised(lambda: session.run_with_iobinding(binding))

    (ours, our_error), (theirs, their_error) = map(use, both)
    assert_all_same(ours, theirs)
    assert isinstance(our_error, type(their_error))
    with pytest.raises(webnn.NotSupportedError, match="cuda"):
        both[0].io_binding().bind_output("y", "cuda")


def test_providers_and_threads_choose_the_context(ort, path):
    require_installed("tflite")
    (options := ort.SessionOptions()).intra_op_num_threads = 3
    with pytest.warns(webnn.FallbackWarning, match="CUDAExecutionProvider is not available.*as on Xnnpack"):
        session = InferenceSession(path, options, [("CUDAExecutionProvider", {}), "XnnpackExecutionProvider"])
    first = session.model._context._candidates.first
    assert (first.name, first.settings.threads) == ("tflite", 3)
    assert session.get_providers() == ["XnnpackExecutionProvider", *CPU]
    session.set_providers(["AzureExecutionProvider", *CPU], [{}, {}])
    assert session.model._context._candidates.first.name == "onnxruntime" and session.get_providers() == CPU
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    with pytest.raises(webnn.NotSupportedError, match="CUDA"):
        InferenceSession(path, options, ["CUDAExecutionProvider"])
    for providers in ("CPUExecutionProvider", [3]):
        with pytest.raises(ValueError, match="provider"):
            InferenceSession(path, providers=providers)


@pytest.mark.parametrize("external", [False, True])
def test_options_that_replace_a_weight_are_refused(ort, path, external):
    options, value = ort.SessionOptions(), ort.OrtValue.ortvalue_from_numpy(np.zeros(4, np.float32))
    for _ in range(2):  # Finding out leaves the options as they were.
        InferenceSession(path, options, CPU)
    options.add_external_initializers(["w"], [value]) if external else options.add_initializer("w", value)
    with pytest.raises(webnn.NotSupportedError, match=r"\['w'\]"):
        InferenceSession(path, options, CPU)


def test_an_initializer_may_be_fed_but_not_through_a_lora_adapter(ort, path):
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
    with pytest.raises(webnn.NotSupportedError, match="LoRA"):
        session.run(["y"], FEED, options)


def test_options_that_write_files_are_warned_of(ort, path, monkeypatch):
    monkeypatch.chdir(path.parent)
    (options := ort.SessionOptions()).enable_profiling = True
    with pytest.warns(UserWarning, match="enable_profiling"):
        InferenceSession(path, options, CPU)
    assert options.enable_profiling and list(path.parent.iterdir()) == [path]


def test_without_onnx_runtime(path):
    code = """
        import sys
        sys.modules["onnxruntime"] = None
        import numpy as np, webnn_native as webnn

        session = webnn.InferenceSession(sys.argv[1], providers=["CPUExecutionProvider"])
        binding = session.io_binding()
        binding.bind_cpu_input("x", np.ones((1, 4), np.float32))
        binding.bind_cpu_input("i", np.array([0]))
        binding.bind_output("y")
        session.run_with_iobinding(binding)
        print(binding.get_outputs()[0].numpy())
        for action in (lambda: session.run(["other"], {}), webnn.patch_onnxruntime):
            try:
                action()
            except (TypeError, webnn.NotSupportedError) as error:
                print(type(error).__name__)
    """
    assert in_new_process(code, path) == "[[2. 3. 4. 5.]]\nTypeError\nNotSupportedError\n"
