"""One model's queue, crash isolation, and the lives of its workers."""
