"""What both sides of the worker's socket need, and that is not V2."""
