class ArchiveError(Exception):
    """A user's archive or settings cannot be used. The message names the file and the cause."""
