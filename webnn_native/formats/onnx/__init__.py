"""Writes `.onnx`."""
