"""ONNX as a target: the table of lowerings, the model writer, and ONNX Runtime."""
