"""A worker's process: its socket around an engine, its feeders, and how it is forked."""
