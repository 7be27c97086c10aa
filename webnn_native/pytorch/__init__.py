"""PyTorch modules, through PyTorch's own ONNX exporter. torch is imported only when one is given."""
