import onnx
import pytest

from webnn_native import InferenceSession

_MODEL = """
<ir_version: 9, opset_import: ["": 18], producer_name: "maker", domain: "org", model_version: 300, doc_string: "é",
 metadata_props: ["alphabet": "a b c"]>
named (float[N, 4] x, int64[M] i) => (float[N, 4] y, float[M, 4] z, bool[N, 4] positive)
<float[4] w = {1, 2, 3, 4}, float zero = {0}> { y = Add(x, w) z = Gather(x, i) positive = Greater(x, zero) }
"""


@pytest.fixture
def path(tmp_path):
    onnx.save(onnx.parser.parse_model(_MODEL), tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


@pytest.fixture
def ort():
    return pytest.importorskip("onnxruntime")


@pytest.fixture
def both(ort, path):
    return [kind(path, providers=["CPUExecutionProvider"]) for kind in (InferenceSession, ort.InferenceSession)]
