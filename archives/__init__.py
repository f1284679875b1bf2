"""Writing and reading `.mar` files, the model's YAML, and the table of TorchServe's settings."""
