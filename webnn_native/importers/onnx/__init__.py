"""The ONNX importer. It lowers each node to the builder; no runtime ever sees the original file."""
