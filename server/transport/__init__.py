"""HTTP/1.1, HTTP/2, gRPC's framing and the listeners. It knows no model."""
