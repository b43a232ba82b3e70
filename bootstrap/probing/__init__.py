"""Probes, which ask a listed address what engine it runs and whether that is healthy."""
