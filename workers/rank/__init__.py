"""One rank of a worker: the only code that imports torch."""
