"""Finding a handler, loading it, warming it up and checking that it may be batched."""
