"""Writing and reading `.mar` files, the model's YAML, and TorchServe's `config.properties`."""
