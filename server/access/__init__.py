"""The secrets that let a caller in: API keys, and TorchServe's tokens."""
