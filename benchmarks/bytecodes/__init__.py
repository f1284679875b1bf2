"""Counts the Python bytecodes that one request runs in a real server. Unlike a time, the count is the same anywhere."""
