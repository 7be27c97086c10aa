"""Writes `.tflite`."""
