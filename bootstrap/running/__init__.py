"""A running registry: the table with its clock, its state file, its feed and its log."""
