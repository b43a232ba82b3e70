"""Attempts, each of which is one try at a request, and recovery when one fails."""
