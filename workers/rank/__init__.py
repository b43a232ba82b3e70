"""A rank: the process that holds one share of the model and executes plans."""
