"""A stand-in for ONNX Runtime's `InferenceSession`, so that programs written for it run on any backend."""
