"""Sampling, which turns the last hidden states into tokens and logprobs."""
