"""An OpenVINO backend for webnn-native. Once this package is installed, `create_context(backend="openvino")` works."""

import sys

# Importing OpenVINO reports usage to Intel, unless this module is missing. Listing the backends must not do that.
sys.modules.setdefault("openvino_telemetry", None)

import openvino  # noqa: E402

# OpenVINO computes int64 in 32 bits, so that type is left to the CPU backends.
FLOAT = {"data_types": ["float32"]}
NARROW = {"data_types": ["float32", "int32", "uint8"]}

ON_FLOATS = """
    abs add average_pool2d batch_normalization ceil conv2d conv_transpose2d cos div elu erf exp floor gelu gemm
    hard_sigmoid instance_normalization layer_normalization leaky_relu log matmul max max_pool2d min mul neg pow prelu
    reduce_max reduce_mean reduce_min reduce_sum relu resample2d sin softmax sqrt sub tanh
"""
ON_NARROW_TYPES = """
    cast clamp concat equal expand gather greater greater_or_equal identity lesser lesser_or_equal logical_and
    logical_not logical_or pad reshape slice split tile transpose where
"""


class OpenVino:
    format = "onnx"
    option_names = ("config",)  # A dict of OpenVINO's own properties.

    def __init__(self):
        self._core = openvino.Core()

    def devices(self):
        present = {name.partition(".")[0].lower() for name in self._core.available_devices}
        return [device for device in ("cpu", "gpu", "npu") if device in present]

    def support_limits(self, device):
        roles = ("input", "inputs", "a", "true_value", "indices")
        return {op: dict.fromkeys(roles, FLOAT) for op in ON_FLOATS.split()} | {
            op: dict.fromkeys((*roles, "output"), NARROW) for op in ON_NARROW_TYPES.split()
        }

    def compile(self, path, *, device, precision, threads, options, **_):
        # Left alone, OpenVINO picks bfloat16 or float16 wherever the processor has them.
        config = {"EXECUTION_MODE_HINT": "ACCURACY" if precision == "exact" else "PERFORMANCE"}
        if device == "cpu":
            config |= {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads or 0}
        compiled = self._core.compile_model(path, device.upper(), config | options.get("config", {}))
        request = compiled.create_infer_request()

        def run(inputs):
            results = request.infer(inputs, share_outputs=True)
            return {name: results[port] for port in compiled.outputs for name in port.names}

        return run
