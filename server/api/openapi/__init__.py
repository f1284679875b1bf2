"""`/openapi.json`, which describes the routes of the loaded models."""
