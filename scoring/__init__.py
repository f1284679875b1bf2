"""`v2serve score`: a table through a model, with no server, on this machine or on Ray."""
