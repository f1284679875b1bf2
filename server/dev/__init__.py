"""`v2serve serve`, with `--reload` and `--debug`."""
