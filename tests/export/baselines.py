"""Runs an exported file in its format's own runtime. For Core ML, that is the tests' evaluator."""

import asyncio

import onnx
import pytest

from webnn_native.formats.mil.library import why_unusable

from ..backends.coreml.evaluator import Package

SUFFIXES = (".onnx", ".tflite", ".mlpackage", ".aimodel")


def require_format(suffix):
    if suffix == ".mlpackage" and (reason := why_unusable()):
        pytest.skip(reason)
    pytest.importorskip({".tflite": "ai_edge_litert", ".aimodel": "coreai"}.get(suffix, "onnx"))


def baseline(path, feeds, **session_options):
    if path.suffix == ".onnx":
        onnx.checker.check_model(path, full_check=True)
        runtime = pytest.importorskip("onnxruntime")
        session = runtime.InferenceSession(path, providers=["CPUExecutionProvider"], **session_options)
        return dict(zip([found.name for found in session.get_outputs()], session.run(None, feeds)))
    if path.suffix == ".mlpackage":
        return Package.open(path).evaluate(feeds)
    if path.suffix == ".aimodel":
        return asyncio.run(_on_core_ai(path, feeds))
    interpreter = pytest.importorskip("ai_edge_litert.interpreter").Interpreter(model_content=path.read_bytes())
    return interpreter.get_signature_runner()(**feeds)


async def _on_core_ai(path, feeds):
    from coreai.authoring import AIModelAsset
    from coreai.runtime import NDArray

    async with AIModelAsset.load(path).executable() as model:
        results = await model.load_function("main")({name: NDArray(array) for name, array in feeds.items()})
        return {name: result.numpy().copy() for name, result in results.items()}
