"""TorchServe's inference API, and KServe's V1."""
