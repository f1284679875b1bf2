"""The V2 protocol, over REST and gRPC."""
