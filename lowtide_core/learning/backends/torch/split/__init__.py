"""Split learning on PyTorch."""
