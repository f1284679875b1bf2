"""What runs a model: a queue and its workers, or TorchServe."""
