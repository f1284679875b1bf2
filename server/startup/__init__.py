"""What the server does once as it starts: choose its addresses, set up its process, and print its banner."""
