"""The backend that runs models in a real TorchServe."""
