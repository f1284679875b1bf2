"""What runs in a worker, and the messages between it and the front."""
