"""Structured output: what form an answer must take, and the token masks that enforce it."""
