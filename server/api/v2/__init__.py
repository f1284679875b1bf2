"""The routes of the V2 protocol."""
