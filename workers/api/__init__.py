"""A worker's OpenAI edge: requests in, text out."""
