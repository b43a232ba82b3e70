"""Who a request is from, what it may use and what it has used. Nothing here does I/O."""
