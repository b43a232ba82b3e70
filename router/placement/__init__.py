"""Which workers get a request. Nothing here does I/O or reads a clock."""
