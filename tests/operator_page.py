"""Writes docs/operators.md from the backends' tables: `python -m tests.operator_page`."""

from pathlib import Path

from webnn_native.backends.litert.backend import CPU_TARGET as TFLITE_TARGET
from webnn_native.backends.litert.gpu_table import GPU_TARGET
from webnn_native.backends.onnxruntime.cpu_table import CPU_TARGET as ONNX_TARGET
from webnn_native.backends.onnxruntime.directml_table import DIRECTML_TARGET
from webnn_native.backends.onnxruntime.webgpu_table import webgpu_target
from webnn_native.backends.openvino.table import TARGET as OPENVINO_TARGET
from webnn_native.formats.coreai.table import CORE_AI_TARGET
from webnn_native.formats.mil.table import CORE_ML_TARGET
from webnn_native.ops import OPERATORS
from webnn_native.passes.legalize.limits import support_limits

PAGE = Path(__file__).parent.parent / "docs" / "operators.md"

_TARGETS = {
    "ONNX Runtime": ONNX_TARGET,
    "TFLite": TFLITE_TARGET,
    "OpenVINO": OPENVINO_TARGET,
    "Core AI": CORE_AI_TARGET,
    "Core ML": CORE_ML_TARGET,
    "DirectML": DIRECTML_TARGET,
    "WebGPU": webgpu_target(True),
    "TFLite GPU": GPU_TARGET,
}
_HEAD = """# Operator support

What each backend runs without fallback, natively or rewritten, as `op_support_limits()` gives it for the operand that
the operator computes on. A backend's cell says how it falls short of the reference, which runs all that WebNN allows.
More may run than is listed: a type is claimed only if it works at every listed rank, with the most awkward options, and
with no constant operand. A dash means that no type does. Those graphs still run with `fallback=True`.

`python -m tests.operator_page` writes this page from the backends' tables.

"""


def _types(names):
    return " ".join(name.replace("float", "f").replace("uint", "u").replace("int", "i") for name in names)


def _ranks(limits):
    return "rank " + " to ".join(map(str, dict.fromkeys(limits["rank_range"].values())))


def _cell(own, allowed):
    if not own["data_types"]:
        return "-"
    lacking = [name for name in allowed["data_types"] if name not in own["data_types"]]
    types = f"no {_types(lacking)}" if len(lacking) < len(own["data_types"]) else _types(own["data_types"])
    parts = [types] * bool(lacking) + [_ranks(own)] * (own["rank_range"] != allowed["rank_range"])
    return ", ".join(parts) or "all"


def page():
    everything, *limits = map(support_limits, (None, *_TARGETS.values()))
    rows = [("Operator", "Reference", *_TARGETS), ("---",) * (2 + len(_TARGETS))]
    for op in OPERATORS:
        role = "true_value" if op == "where" else next(iter(everything[op]))
        allowed = everything[op][role]
        cells = (_cell(found[op][role], allowed) for found in limits)
        rows.append((f"`{op}`", f"{_types(allowed['data_types'])}, {_ranks(allowed)}", *cells))
    return _HEAD + "".join(f"| {' | '.join(row)} |\n" for row in rows)


if __name__ == "__main__":
    PAGE.write_text(page())
