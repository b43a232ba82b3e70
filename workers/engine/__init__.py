"""The decider: sequences, pages and plans. Nothing here does I/O or reads a clock."""
