"""Readers of other formats: ONNX models, and safetensors weights."""
