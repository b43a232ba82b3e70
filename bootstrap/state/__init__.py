"""The table of workers and every decision about them. Nothing here does I/O or reads a clock."""
