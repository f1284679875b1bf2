"""The messages between the front and its workers, and their channels. No torch."""
