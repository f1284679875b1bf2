"""One module for each wire format, and their shared parts."""
