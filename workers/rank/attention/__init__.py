"""Attention over the paged KV cache, in plain torch and in a faster form for CPUs."""
