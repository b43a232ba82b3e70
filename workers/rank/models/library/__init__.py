"""Runs transformers' own model classes over our paged state, on packed batches."""
