"""Splits a model's output into reasoning, text and tool calls, in the model's own format."""
