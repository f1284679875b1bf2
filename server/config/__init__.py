"""Finds the server's config.properties, and documents its settings."""
