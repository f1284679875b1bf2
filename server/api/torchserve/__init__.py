"""The routes of TorchServe's APIs, and KServe's V1."""
