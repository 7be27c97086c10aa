"""Small `.tflite` files, written with LiteRT's own schema classes, and LiteRT's answers to them."""

import numpy as np
import pytest

import webnn_native as webnn

flatbuffers = pytest.importorskip("flatbuffers")
schema = pytest.importorskip("ai_edge_litert.schema_py_generated")


def make(table, **fields):
    made = getattr(schema, f"{table}T")()
    assert set(fields) <= set(vars(made))
    made.__dict__.update(fields)
    return made


def ints(*values):
    return np.array(values, np.int32)


def scales(scale, zero_point=0, axis=0):
    scale = np.float32(scale).reshape(-1)
    zeros = np.full(scale.size, zero_point, np.int64)
    return make("QuantizationParameters", scale=scale, zeroPoint=zeros, quantizedDimension=axis)


class Writer:
    """Tensors are their indices in the subgraph that is being written."""

    def __init__(self):
        self.model = make("Model", version=3, subgraphs=[], buffers=[make("Buffer")], operatorCodes=[])
        self.feeds = {}
        self.begin()

    def begin(self):
        self.graph = make("SubGraph", tensors=[], inputs=[], outputs=[], operators=[])
        self.model.subgraphs.append(self.graph)

    def tensor(self, type="float32", shape=(), **fields):
        fields.setdefault("name", f"t{len(self.graph.tensors)}")
        code = getattr(schema.TensorType, str(type).upper())
        self.graph.tensors.append(make("Tensor", type=code, shape=list(shape), **fields))
        return len(self.graph.tensors) - 1

    def input(self, array, dynamic=(), **fields):
        signature = [-1 if axis in dynamic else size for axis, size in enumerate(array.shape)]
        self.graph.inputs.append(index := self.tensor(array.dtype, array.shape, shapeSignature=signature, **fields))
        if self.graph is self.model.subgraphs[0]:
            self.feeds[self.graph.tensors[index].name] = array
        return index

    def constant(self, array, **fields):
        self.model.buffers.append(make("Buffer", data=np.frombuffer(array.tobytes(), np.uint8)))
        return self.tensor(**{"type": array.dtype, "shape": array.shape, **fields}, buffer=len(self.model.buffers) - 1)

    def op(self, code, *inputs, out="float32", table=None, custom=None, **options):
        """An input is a tensor, or an array for a constant. `out` is a type, a tensor or a list of those."""
        number = getattr(schema.BuiltinOperator, code)
        version = 2 if code == "BROADCAST_TO" else 1
        self.model.operatorCodes.append(
            make(
                "OperatorCode",
                builtinCode=number,
                deprecatedBuiltinCode=min(number, 127),
                customCode=custom,
                version=version,
            )
        )
        read = [x if isinstance(x, int) else self.constant(x) for x in inputs]
        outputs = [self.tensor(y) if isinstance(y, str) else y for y in (out if isinstance(out, list) else [out])]
        operator = make("Operator", opcodeIndex=len(self.model.operatorCodes) - 1, inputs=read, outputs=outputs)
        if table:
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, f"{table}Options")
            operator.builtinOptions = make(f"{table}Options", **options)
        self.graph.operators.append(operator)
        self.graph.outputs = outputs
        return outputs[0] if outputs else None

    def content(self):
        builder = flatbuffers.Builder()
        builder.Finish(self.model.Pack(builder), file_identifier=b"TFL3")
        return bytes(builder.Output())


def on_reference(content, **options):
    return webnn.load(content, webnn.create_context(backend="reference"), **options)


def baseline_runs(content, runs):
    """The outputs of each run of one interpreter."""
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    plain = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    interpreter = Interpreter(model_content=content, experimental_op_resolver_type=plain)
    for feeds in runs:
        inputs = {found["index"]: feeds[found["name"]] for found in interpreter.get_input_details()}
        for index, array in inputs.items():
            interpreter.resize_tensor_input(index, array.shape)
        interpreter.allocate_tensors()
        for index, array in inputs.items():
            interpreter.set_tensor(index, array)
        interpreter.invoke()
        yield {found["name"]: interpreter.get_tensor(found["index"]) for found in interpreter.get_output_details()}


def baseline(content, feeds):
    return next(baseline_runs(content, [feeds]))


def assert_as_baseline(writer, feeds=None, atol=1e-5, context=None):
    """`feeds` may be a list, for one run after another."""
    content, runs = writer.content(), feeds if isinstance(feeds, list) else [feeds or writer.feeds]
    model = on_reference(content) if context is None else webnn.load(content, context)
    for results, expected in zip(map(model.run, runs), baseline_runs(content, runs)):
        assert list(results) == list(expected)
        for name, array in results.items():
            assert (array.dtype, array.shape) == (expected[name].dtype, expected[name].shape)
            np.testing.assert_allclose(array.astype(float), expected[name].astype(float), 1e-4, atol)
    return model
