"""A backend for tract, an ONNX runtime in Rust. Once it is installed, `create_context(backend="tract")` works."""

import tract

FLOAT = {"data_types": ["float32"]}
NARROW = {"data_types": ["float32", "int32"]}

# Claim only what `webnn-native parity --backend tract` passes. The rest is rewritten into these, or falls back.
ON_FLOATS = """
    abs add ceil conv2d cos div erf exp floor gemm leaky_relu log matmul max max_pool2d min mul neg reduce_max
    reduce_mean reduce_min reduce_sum relu sin softmax sqrt sub tanh
"""
ON_NARROW_TYPES = "cast clamp concat expand gather identity reshape slice split transpose"


class Tract:
    format = "onnx"

    def devices(self):
        return ["cpu"]

    def support_limits(self, device):
        roles = ("input", "inputs", "a", "indices")
        return {op: dict.fromkeys(roles, FLOAT) for op in ON_FLOATS.split()} | {
            op: dict.fromkeys((*roles, "output"), NARROW) for op in ON_NARROW_TYPES.split()
        }

    def compile(self, path, **_):
        """tract runs on one thread and in the file's own types, so no setting matters."""
        model = tract.onnx().load(path)
        input_names = [model.input_name(index) for index in range(model.input_count())]
        runnable = model.into_model().into_runnable()

        def run(inputs):
            results = runnable.run([inputs[name] for name in input_names])
            return {f"output{index}": result.to_numpy() for index, result in enumerate(results)}

        return run
