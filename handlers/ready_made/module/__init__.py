"""Any PyTorch module."""
