"""KV transfers between a prefill's rank and a decode's, through staging buffers."""
