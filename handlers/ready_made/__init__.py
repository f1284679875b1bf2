"""One module for each ready-made kind, and their shared parts."""
