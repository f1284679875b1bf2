"""`v2serve manifest`: its options, and the documents that it prints."""
