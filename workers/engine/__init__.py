"""Scheduling: sequences, KV pages, batches and rank health. It does no I/O and reads no clock."""
