"""The routes of Triton's extensions."""
