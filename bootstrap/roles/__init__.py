"""Which role each worker should have: the load on each role, the next change, and advice."""
