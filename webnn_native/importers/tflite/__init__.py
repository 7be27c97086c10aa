"""Reads TFLite files. It needs no runtime."""
