"""Calling a handler that was written for TorchServe."""
