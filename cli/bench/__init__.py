"""`v2serve bench`."""
