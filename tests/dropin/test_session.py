"""`InferenceSession`, side by side with ONNX Runtime's own."""

import pickle
import queue

import numpy as np
import onnx
import pytest

import webnn_native as webnn
from webnn_native import InferenceSession

from ..helpers import in_new_process, noise

CPU = ["CPUExecutionProvider"]
FEED = {"x": noise(3, 4), "i": np.array([2, -1])}
Y = FEED["x"] + np.float32([1, 2, 3, 4])


def parse(text):
    return onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> g {text}')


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


@pytest.mark.parametrize(
    "text",
    [
        "(float[?, 4] x) => (float[?, 4] y) { y = Neg(x) }",
        "(float[?, ?] x) => (y) { y = Concat<axis=0>(x, x) }",
        "(float[-1, 4] x) => (y) { y = Transpose(x) }",
        "(float[N, 4] x) => (float[1, 4] y) { y = Neg(x) }",
        "(float[N, 4] x) => (float[A, B] y, x, float[A, B] y) { y = Neg(x) }",
    ],
)
def test_loosely_declared_ends_read_alike(ort, text):
    content = parse(text).SerializeToString()
    sessions = [kind(content) for kind in (InferenceSession, ort.InferenceSession)]
    ours, theirs = (list(map(str, (*session.get_inputs(), *session.get_outputs()))) for session in sessions)
    assert ours == theirs
    assert_all_same(*(session.run(None, {"x": FEED["x"]}) for session in sessions))


def test_a_client_cannot_change_the_description(path):
    session = InferenceSession(path, providers=CPU)
    session.get_inputs()[0].shape[0] = 1
    session.get_modelmeta().custom_metadata_map.clear()
    assert session.get_inputs()[0].shape == ["N", 4] and session.get_modelmeta().custom_metadata_map


def test_names_and_feeds_in_unusual_forms(both):
    for names, plain in ((iter("zy"), ["z", "y"]), ({"z": 0}.keys(), ["z"]), ([b"y"], ["y"]), (False, None)):
        assert_all_same(both[0].run(names, FEED | {"absent": None}), both[1].run(plain, FEED))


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
    text = "(float[N] a, float[N] b) => (y) { y = Concat<axis=0>(a, b) }"
    session, a, b = InferenceSession(parse(text).SerializeToString(), None, CPU), noise(2), noise(3)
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
