"""I/O binding, side by side with ONNX Runtime's own."""

import numpy as np
import onnx
import pytest

import webnn_native as webnn

from .test_session import CPU, FEED, Y, assert_all_same, raised


def with_inputs(binding, feed=FEED):
    for name, array in feed.items():
        binding.bind_cpu_input(name, array)
    return binding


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


def test_the_baseline_class_and_its_subclasses_bind_either_session(ort, both):
    class Subclass(ort.IOBinding):
        def first(self):
            return self.copy_outputs_to_cpu()[0]

    for session in both:
        for binding in (ort.IOBinding(session), session.io_binding(), Subclass(session=session)):
            with_inputs(binding).bind_output("y")
            session.run_with_iobinding(binding)
            assert isinstance(binding, ort.IOBinding)
            assert_all_same(binding.copy_outputs_to_cpu(), [Y])
        assert_all_same([binding.first()], [Y])


def test_values_that_were_asked_for_once_follow_later_runs(both):
    def use(session):
        x, z = FEED["x"].copy(), np.zeros((2, 4), np.float32)
        binding = with_inputs(session.io_binding(), FEED | {"x": x})
        binding.bind_output("y")
        binding.bind_output("z", "cpu", 0, np.float32, z.shape, z.ctypes.data)
        session.run_with_iobinding(binding)
        values = binding.get_outputs()
        x *= 3
        session.run_with_iobinding(binding)
        assert values[1].data_ptr() == z.ctypes.data
        return [value.numpy().copy() for value in values]

    assert_all_same(*map(use, both))


def test_an_output_that_is_bound_again_feeds_the_next_run(path):
    session, values = webnn.InferenceSession(path, providers=CPU), []
    binding = with_inputs(session.io_binding(), FEED | {"x": np.zeros((3, 4), np.float32)})
    for _ in range(3):
        binding.bind_output("y")
        session.run_with_iobinding(binding)
        values += binding.get_outputs()
        binding.bind_ortvalue_input("x", values[-1])
    assert [value.numpy()[0, 1] for value in values] == [2, 4, 6]


def test_a_type_that_numpy_lacks(ort):
    text = '<ir_version: 9, opset_import: ["": 18]> g (bfloat16[2] x) => (bfloat16[2] y) { y = Identity(x) }'
    session = webnn.InferenceSession(onnx.parser.parse_model(text).SerializeToString(), providers=CPU)
    x, y, binding = np.uint16([0x3F80, 0xC020]), np.zeros(2, np.uint16), session.io_binding()
    binding.bind_input("x", "cpu", 0, onnx.TensorProto.BFLOAT16, [2], x.ctypes.data)
    binding.bind_output("y", "cpu", 0, onnx.TensorProto.BFLOAT16, [2], y.ctypes.data)
    session.run_with_iobinding(binding)
    assert_all_same([y], [x])
    assert binding.get_outputs()[0].data_type() == "tensor(bfloat16)"
