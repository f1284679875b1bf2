"""The store, the models being served, admission to them, and their metrics."""
