"""The scheduler decides when each request is sent, and in what order. It does no I/O."""
